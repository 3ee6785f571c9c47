"""Copies of the fp32 master weights in the compute dtype, which are cast once for each update."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def matrices(model: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Yield the weights that only enter matrix products: those of linear layers and of experts."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            of_linear = isinstance(module, nn.Linear | Conv1D) and weight.ndim == 2
            of_experts = hasattr(module, "num_experts") and weight.ndim == 3
            if of_linear or of_experts:
                yield module, name, weight


def gradient_of(weight: Tensor) -> Tensor:
    """Return a weight's gradient, which starts from zeros if it has none."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


class WorkingWeights:
    """Puts copies in the place of a model's trained matrices while it computes.

    Autocast would cast each matrix again in every micro-batch. Each copy's gradient is added to
    its master's as soon as it exists, so gradients are summed in fp32.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self.places = [
            (module, name, master)
            for module, name, master in matrices(model)
            if master.requires_grad and master.dtype != dtype
        ]
        # A dense gradient would be a new tensor of the whole table in every micro-batch. On a GPU
        # that costs little, and the sparse sum is not repeatable.
        tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        self.embeddings = [e for e in tables if e.weight.requires_grad and e.weight.is_cpu]
        self.copies: dict[Tensor, nn.Parameter] = {}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Let the model compute with the copies, which are made now if there are none."""
        self.copies = self.copies or {master: self._copy(master) for *_, master in self.places}
        for module, name, master in self.places:
            setattr(module, name, self.copies[master])
        for embedding in self.embeddings if torch.is_grad_enabled() else ():
            gradient_of(embedding.weight)  # so that the sparse ones are added into a dense one
            embedding.sparse = True
        try:
            yield
        finally:
            for module, name, master in self.places:
                setattr(module, name, master)
            for embedding in self.embeddings:
                embedding.sparse = False

    def master_of(self, weight: Tensor) -> Tensor:
        """Return the master of a copy, and any other weight as it is."""
        return next((master for master, copy in self.copies.items() if copy is weight), weight)

    def discard(self) -> None:
        """Free the copies. They must be discarded whenever the masters change."""
        self.copies = {}

    def _copy(self, master: Tensor) -> nn.Parameter:
        def pass_on(copy: Tensor) -> None:
            assert copy.grad is not None
            if master.grad is None:
                master.grad = copy.grad.to(master.dtype)
            else:
                master.grad += copy.grad
            copy.grad = None

        copy = nn.Parameter(master.detach().to(self.dtype))
        copy.register_post_accumulate_grad_hook(pass_on)
        return copy

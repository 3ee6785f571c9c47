"""Two ways to keep less for the backward pass. Neither changes the gradient."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


@contextmanager
def recomputing_layers(model: nn.Module) -> Iterator[None]:
    """Activation checkpointing. transformers' own needs train mode, which brings dropout back."""
    layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def recomputing_products() -> saved_tensors_hooks:
    """Keep no elementwise result whose inputs are kept anyway.

    The norms' and gates' outputs are two fifths of a layer's activations, and remaking one is a
    single pass over memory.
    """
    return saved_tensors_hooks(_recipe, lambda remake: remake())


def _recipe(tensor: Tensor) -> Callable[[], Tensor]:
    node: Any = tensor.grad_fn
    shape = tensor.shape
    if node and node.name() == "ViewBackward0":  # a linear layer flattens its input
        node = node.next_functions[0][0]
    if node and node.name() == "SiluBackward0":
        return lambda: nn.functional.silu(node._saved_self).reshape(shape)
    # A product keeps both factors only if both need a gradient.
    if node and node.name() == "MulBackward0" and all(edge for edge, _ in node.next_functions):
        return lambda: (node._saved_self * node._saved_other).reshape(shape)
    kept = tensor.detach()
    return lambda: kept

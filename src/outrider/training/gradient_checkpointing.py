"""Two ways to store fewer activations for the backward pass. Neither changes the gradient."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from outrider.models.compiler import layers_running
from outrider.models.policy import Policy


@contextmanager
def saving_memory(policy: Policy, checkpointing: bool) -> Iterator[None]:
    """Run the layers with gradient checkpointing, or else keep fewer of their activations.

    The checkpointing in transformers needs train mode, which would switch dropout on.
    """

    def forward_of(layer: nn.Module) -> Callable[..., Any]:
        forward = policy.compiler.layer_forward(layer)
        return partial(checkpoint, forward, use_reentrant=False) if checkpointing else forward

    # A compiled layer makes its own choice of what to compute again.
    by_hooks = not (checkpointing or policy.compiler.enabled)
    with layers_running(policy.model, forward_of):  # noqa: SIM117
        with _recomputing_elementwise() if by_hooks else nullcontext():
            yield


def _recomputing_elementwise() -> saved_tensors_hooks:
    """Recompute, in the backward pass, the elementwise results whose inputs are saved anyway.

    The outputs of norms and gates are two fifths of a layer's activations, and recomputing one
    takes a single pass over memory.
    """
    return saved_tensors_hooks(_pack, lambda unpack: unpack())


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    """Return a function that gives the tensor back, by recomputing it where that is possible."""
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

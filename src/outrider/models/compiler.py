"""`torch.compile` for the token-wise parts of a model, in a way that keeps runs repeatable.

Code is compiled only during a warm-up on inputs of a fixed size, and for any number of tokens.
Inductor shapes its kernels by the first size that it sees, so compiling on a step's real input
would make a resumed run round differently. A call that no warm-up has covered runs eagerly.
"""

import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from types import MethodType
from typing import Any, cast

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from outrider import console
from outrider.errors import first_line

logger = logging.getLogger(__name__)

MOST_GRAPHS = 256
"""The limit of graphs for one function, which all models of a process share."""
FLOPS = {True: 1e14, False: 3e11}
DECODING_STEP_SECONDS = 5e-3
WORTH_SECONDS = {True: 300, False: 900}
"""How long a run must be, by a low estimate, to win back a minute or two of compiling. That saves
about 6% on a CPU, and should save more on a GPU. These are keyed by whether the device is a GPU."""


def compiling_pays(flops: float, decoding_steps: float, gpu: bool) -> bool:
    """Return whether a run with this much work will probably win back the time of compiling."""
    return flops / FLOPS[gpu] + decoding_steps * DECODING_STEP_SECONDS > WORTH_SECONDS[gpu]


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers of a model's text decoder, in order."""
    decoder = model.get_decoder()  # type: ignore[operator]
    return [each for each in decoder.modules() if isinstance(each, GradientCheckpointingLayer)]


class Compiler:
    """Runs functions compiled if it is enabled, and else as they are."""

    def __init__(self) -> None:
        self.enabled = self._warming_up = False
        self._warm: set[Hashable] = set()

    def warm_up(self, name: Hashable, work: Callable[[], object]) -> None:
        """Compile whatever `work` calls through `fused`, unless work of this name is compiled.

        If that fails, as it does on a machine without a C++ compiler, all code runs eagerly.
        """
        if not self.enabled or name in self._warm:
            return
        from torch._dynamo import config
        from torch.fx.experimental._config import patch  # type: ignore[attr-defined]

        limits = {"recompile_limit": MOST_GRAPHS, "accumulated_recompile_limit": MOST_GRAPHS}
        self._warming_up = True
        try:
            with (
                config.patch(limits | {"specialize_float": True, "nested_graph_breaks": True}),
                patch(use_duck_shape=False),
                warnings.catch_warnings(action="ignore"),
                console.activity("compiling"),
            ):
                work()
            self._warm.add(name)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # one that is not the compiler's comes again in eager code
            self.enabled = False
            logger.warning(f"Going on without torch.compile, which failed: {first_line(error)}")
        finally:
            self._warming_up = False

    @contextmanager
    def only_if(self, worth_it: bool) -> Iterator[None]:
        """Run eagerly for the time of the context, unless `worth_it`."""
        enabled, self.enabled = self.enabled, self.enabled and worth_it
        try:
            yield
        finally:
            self.enabled = enabled

    def fused[F: Callable[..., Any]](self, function: F) -> F:
        """Return `function` in a form that runs its compiled code, if there is any."""

        def call(*arguments: Any, **options: Any) -> Any:
            if not self.enabled:
                return function(*arguments, **options)
            with torch.compiler.set_stance("default" if self._warming_up else "eager_on_recompile"):
                return _compiled(function)(*arguments, **options)

        return cast(F, call)

    def layer_forward(self, layer: nn.Module) -> Callable[..., Any]:
        """Return a layer's `forward`, fused. The weights are inputs, so layers share one graph."""
        return MethodType(self.fused(type(layer).forward), layer)


def opaque[F: Callable[..., Any]](output_like: Callable[..., torch.Tensor]) -> Callable[[F], F]:
    """Make compiled code call a function as it is, without a break in its graph or a gradient.

    `output_like` takes the function's arguments, and returns an empty tensor like its result.
    `torch.library.custom_op` does the same, at several times the cost of each call.
    """

    def register(function: F) -> F:
        name = function.__name__.lstrip("_")
        schema = torch.library.infer_schema(function, mutates_args=())
        torch.library.define(f"outrider::{name}", schema)
        torch.library.impl(f"outrider::{name}", "default", function)
        torch.library.register_fake(f"outrider::{name}", output_like)
        operator = getattr(torch.ops.outrider, name).default

        def call(*arguments: Any) -> Any:
            return (operator if torch.compiler.is_compiling() else function)(*arguments)

        return cast(F, call)

    return register


@contextmanager
def layers_running(
    model: nn.Module, forward_of: Callable[[nn.Module], Callable[..., Any]]
) -> Iterator[None]:
    """Replace the `forward` of each decoder layer for the time of the context."""
    layers = decoder_layers(model)
    for layer in layers:
        layer.forward = forward_of(layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Without "deterministic", Inductor would choose GPU kernels by timing them.
    # "force_pointwise_cat" lets it fuse a rotary embedding into one kernel.
    options: dict[str, Any] = {"deterministic": True, "force_pointwise_cat": True}
    options["triton.mix_order_reduction"] = False  # it would tie a graph to a range of sizes
    return torch.compile(function, dynamic=True, options=options)

"""The hooks by which a hybrid's convolution and linear attention reach the `TokenMixer`.

`transformers` has no interface for these, as it has for attention. Its hybrids call two functions
of their own Python module, so those are wrapped. A call without a mixer is passed on unchanged.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.activations import ACT2FN

from outrider.models.attention import DeltaRule, TokenMixer

CONVOLUTION = "causal_conv1d_forward"
CHUNKED_RULE, STEPWISE_RULE = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
LARGEST_CHUNK = 64

_hooked: set[str] = set()


def hook_linear_attention(model: nn.Module) -> None:
    """Wrap the functions with which this model's layers mix tokens outside of attention."""
    for name in {type(module).__module__ for module in model.modules()} - _hooked:
        _hooked.add(name)
        scope = vars(sys.modules[name])
        if CONVOLUTION in scope:
            scope[CONVOLUTION] = _convolution_hook(scope[CONVOLUTION])
        if CHUNKED_RULE in scope and STEPWISE_RULE in scope:
            scope[CHUNKED_RULE] = _delta_rule_hook(scope[CHUNKED_RULE], scope[STEPWISE_RULE])


def convolved(windows_TKC: Tensor, weight_CK: Tensor) -> Tensor:
    """Return the convolution's output from each token's last K inputs, oldest first."""
    return (windows_TKC * weight_CK.T.contiguous()).sum(1).to(windows_TKC.dtype)


def _convolution_hook(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(
        conv: nn.Conv1d, x_1CT: Tensor, *arguments: Any, mixer: Any = None, **options: Any
    ) -> Tensor:
        if mixer is None:
            return original(conv, x_1CT, *arguments, **options)
        output_TC = mixer.convolve(x_1CT[0].T, conv.weight[:, 0])
        if conv.bias is not None:
            output_TC = output_TC + conv.bias
        if activation := options.get("activation"):
            output_TC = ACT2FN[activation](output_TC)
        return output_TC.T[None].to(x_1CT.dtype)

    return forward


def _delta_rule_hook(chunked: Callable[..., Any], stepwise: Callable[..., Any]) -> Any:
    rules = {
        unit: DeltaRule(partial(_apply, chunked, unit), partial(_apply, stepwise, unit), unit)
        for unit in (False, True)
    }

    def forward(*arguments: Tensor, mixer: TokenMixer | None = None, **options: Any) -> Any:
        if mixer is None:
            return chunked(*arguments, **options)
        inputs = [x[0] for x in (*arguments, options["g"], options["beta"])]
        rule = rules[options.get("use_qk_l2norm_in_kernel", False)]
        return mixer.delta_rule(rule, inputs)[None], None

    return forward


def _apply(
    form: Callable[..., Any], normalise: bool, inputs: list[Tensor], state: Tensor | None
) -> tuple[Tensor, Tensor]:
    query, key, value, decay, strength = inputs
    # The input is padded to whole chunks, so they are made equal and no longer than needed.
    length = query.shape[1]
    chunks = -(-length // LARGEST_CHUNK)
    return form(
        query, key, value, g=decay, beta=strength, initial_state=state, output_final_state=True,
        use_qk_l2norm_in_kernel=normalise, chunk_size=-(-length // chunks),
    )  # fmt: skip

"""The hook by which Outrider supplies its own attention to a `transformers` model.

The fast path runs the model on a single row of tokens from many sequences. Most of a model treats
tokens one by one, so only the operations that mix tokens must know which token may see which. The
caller passes those as a `TokenMixer`, which `transformers` hands down to every layer.

Shapes: T tokens, H query heads, G key-value heads, D head size, C channels, K kernel size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

IMPLEMENTATION = "outrider"


class Layer(NamedTuple):
    """The attention settings of one decoder layer. `window` is its sliding window, if any."""

    scale: float
    window: int | None
    softcap: float | None


class DeltaRule(NamedTuple):
    """A layer's two forms of the gated delta rule. Each maps (inputs, state) to (output, state).

    The inputs are the queries, keys, values, log-decays and write strengths of a batch.
    """

    chunked: Callable[[list[Tensor], Tensor | None], tuple[Tensor, Tensor]]
    stepwise: Callable[[list[Tensor], Tensor | None], tuple[Tensor, Tensor]]
    normalised: bool
    """Whether both forms first scale the queries and keys to unit length."""


class TokenMixer(Protocol):
    """The operations of a forward pass in which a token sees the tokens before it."""

    def attend(self, layer: Layer, query_THD: Tensor, key_TGD: Tensor, value_TGD: Tensor) -> Tensor:
        """Return the output of causal attention, as (T, H, D)."""

    def convolve(self, x_TC: Tensor, weight_CK: Tensor) -> Tensor:
        """Return the causal depthwise convolution of a hybrid's layer, as (T, C)."""

    def delta_rule(self, rule: DeltaRule, inputs: list[Tensor]) -> Tensor:
        """Return the output of a hybrid's linear attention. Each input has a row per token."""


def hidden_states(
    model: PreTrainedModel, tokens_T: Tensor, positions_T: Tensor, mixer: TokenMixer
) -> Tensor:
    """Run the model without its output layer on one row of tokens. Return (T, hidden size)."""
    output = model.base_model(
        input_ids=tokens_T[None], position_ids=positions_T[None], use_cache=False, mixer=mixer
    )
    return output.last_hidden_state[0]


def soft_cap(values: Tensor, cap: float | None) -> Tensor:
    """Squash values into (−cap, cap) with tanh, as Gemma 2 does. With no cap, return them as is."""
    return cap * (values / cap).tanh() if cap else values


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    mixer: TokenMixer,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The function that a model's attention modules call, with `transformers`' signature.

    `outrider_window` is set on each module by the check in fast_path.py.
    """
    size, value_size = query.shape[-1], value.shape[-1]
    layer = Layer(scaling or size**-0.5, module.outrider_window, softcap)
    if value_size < size:  # as in DeepSeek's latent attention
        value = nn.functional.pad(value, (0, size - value_size))
    # Under autocast the rotary embedding returns fp32 queries and keys beside bf16 values.
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    output = mixer.attend(layer, query.contiguous(), key.contiguous(), value.contiguous())
    return output[None, :, :, :value_size], None


AttentionInterface.register(IMPLEMENTATION, attention_forward)

"""The hook by which Outrider supplies its own attention to a `transformers` model.

The fast path runs the model on a single row of tokens from many sequences. Everything but attention
treats tokens one by one, so only attention must know which token may see which. The caller passes
that as an `attend` function, which `transformers` hands down to every layer.

Shapes: T tokens, H query heads, G key-value heads, D head size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

IMPLEMENTATION = "outrider"


class Layer(NamedTuple):
    """The attention settings of one decoder layer. `window` is its sliding window, if any."""

    number: int
    scale: float
    window: int | None
    softcap: float | None


Attend = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]
"""(layer, query_THD, key_TGD, value_TGD) -> output_THD"""


def hidden_states(
    model: PreTrainedModel, tokens_T: Tensor, positions_T: Tensor, attend: Attend
) -> Tensor:
    """Run the model without its output layer on one row of tokens. Return (T, hidden size)."""
    output = model.base_model(
        input_ids=tokens_T[None], position_ids=positions_T[None], use_cache=False, attend=attend
    )
    return output.last_hidden_state[0]


def soft_cap(values: Tensor, cap: float | None) -> Tensor:
    """Squash values into (−cap, cap) with tanh, as Gemma 2 does. With no cap, return them as is."""
    return cap * (values / cap).tanh() if cap else values


def logit_cap(model: PreTrainedModel) -> float | None:
    """Return the model's soft cap on its final logits, if it has one."""
    return getattr(model.config, "final_logit_softcapping", None)


def _forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attend: Attend,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer = Layer(module.layer_idx, scaling, sliding_window, softcap)  # type: ignore[arg-type]
    # Under autocast the rotary embedding returns fp32 queries and keys beside bf16 values.
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return attend(layer, query, key, value)[None], None


AttentionInterface.register(IMPLEMENTATION, _forward)

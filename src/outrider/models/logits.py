"""Work on logits that the sampler and the learner share, and must do alike."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.models.attention import soft_cap

USUAL_NUCLEUS = 256
"""A CPU first looks for the nucleus among this many tokens, since a full sort is slow there."""
CPU_BLOCK_NUMBERS = 1 << 21


class Head(NamedTuple):
    """What a model does to the output of its LM head: a factor, and then a soft cap."""

    scale: float = 1.0
    cap: float | None = None

    def tempered(self, raw: Tensor, temperature: float) -> Tensor:
        """Return the logits for this output of the LM head, at a temperature, in at least fp32."""
        logits = raw.to(torch.promote_types(raw.dtype, torch.float32))
        logits = soft_cap(logits if self.scale == 1 else logits * self.scale, self.cap)
        return logits if temperature == 1 else logits / temperature


def row_blocks(logits: Tensor) -> Iterator[slice]:
    """Split the rows so that a block's fp32 copies stay in a CPU's cache. A GPU takes them all."""
    count = -(-logits.numel() // CPU_BLOCK_NUMBERS) if logits.is_cpu else 1
    rows = -(-len(logits) // count)
    return (slice(start, start + rows) for start in range(0, len(logits), rows))


def kept_tokens(logits_BV: Tensor, top_p: float, top_k: int) -> Tensor | None:
    """Return which tokens remain after top-k and then top-p, or None if neither is set.

    That is the order of transformers and vLLM. The logits must include the temperature.
    """
    if top_p == 1 and not top_k:
        return None
    size = logits_BV.shape[1]
    if top_k or not logits_BV.is_cpu:
        values, tokens = logits_BV.topk(min(top_k or size, size))
        return _nucleus(values.softmax(-1), tokens, top_p, logits_BV)
    probs_BV = logits_BV.softmax(-1)
    probs, tokens = probs_BV.topk(min(USUAL_NUCLEUS, size))
    kept_BV = _nucleus(probs, tokens, top_p, logits_BV)
    if (wide_B := probs.sum(-1) < top_p).any():
        wide = probs_BV[wide_B]
        kept_BV[wide_B] = _nucleus(*wide.sort(descending=True), top_p, wide)
    return kept_BV


def _nucleus(sorted_probs: Tensor, tokens: Tensor, top_p: float, like_BV: Tensor) -> Tensor:
    inside = sorted_probs.cumsum(-1) - sorted_probs < (top_p if top_p < 1 else torch.inf)
    return torch.zeros_like(like_BV, dtype=torch.bool).scatter_(1, tokens, inside)

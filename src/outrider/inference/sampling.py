"""Sampling tokens from logits, with randomness that does not depend on the rest of the batch."""

import math

import numpy as np
import torch
from torch import Tensor

from outrider.config.sampling import SamplingParams
from outrider.errors import Diverged
from outrider.types import Floats, Ints

LARGEST_BLOCK = 128


def uniforms(seeds: Ints, positions: Ints) -> Floats:
    """Return the number in [0, 1) at each position of the matching seed's SplitMix64 stream."""
    x = seeds.astype(np.uint64) + (positions.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return ((x ^ (x >> 31)) >> 11) / 2.0**53


def sample_tokens(
    logits_BV: Tensor,
    rows_N: Ints,
    uniforms_N: Floats,
    params: SamplingParams,
) -> tuple[Ints, Floats, Floats]:
    """Sample N tokens from (B, vocabulary) logits, and return them with log-probs and entropies.

    Token i is sampled from row `rows_N[i]` with the random number `uniforms_N[i]`. Log-probs and
    entropies are those after temperature, top-k and top-p. The CDF is inverted in two levels, first
    to a block of the vocabulary and then to a token in it, which avoids a cumulative sum over the
    whole vocabulary.
    """
    temperature, top_p, top_k = params.temperature, params.top_p, params.top_k
    rows = torch.as_tensor(rows_N, device=logits_BV.device)
    logits_BV = logits_BV.float()
    if temperature not in (0, 1):
        logits_BV = logits_BV / temperature
    logprobs_BV = _filter_logits(logits_BV, top_p, top_k if temperature else 1).log_softmax(-1)
    probs_BV = logprobs_BV.exp()
    size = min(LARGEST_BLOCK, math.isqrt(probs_BV.shape[1]))
    padding = -probs_BV.shape[1] % size
    padded = torch.nn.functional.pad(probs_BV, (0, padding)) if padding else probs_BV
    blocks = padded.unflatten(1, (-1, size))
    block, rest = _invert_cdf(blocks.sum(-1)[rows], torch.as_tensor(uniforms_N, device=rows.device))
    within, _ = _invert_cdf(blocks[rows, block], rest)
    tokens = (block * size + within).clamp(max=probs_BV.shape[1] - 1)
    logprobs = logprobs_BV[rows, tokens].cpu().numpy()
    if not np.isfinite(logprobs).all():
        raise Diverged("The model's logits are not finite, so its weights have diverged.")
    entropies = -probs_BV.mul_(logprobs_BV).nansum(-1)[rows]
    return tokens.cpu().numpy(), logprobs, entropies.cpu().numpy()


def _filter_logits(logits_BV: Tensor, top_p: float, top_k: int) -> Tensor:
    """Apply top-k, and then top-p to what remains, in the order of transformers and vLLM."""
    if top_p == 1 and not top_k:
        return logits_BV
    values, tokens = logits_BV.topk(min(top_k or logits_BV.shape[1], logits_BV.shape[1]))
    if top_p < 1:
        probs = values.softmax(-1)
        values = values.masked_fill(probs.cumsum(-1) - probs >= top_p, -torch.inf)
    return torch.full_like(logits_BV, -torch.inf).scatter_(1, tokens, values)


def _invert_cdf(masses_NK: Tensor, uniforms_N: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bin that each uniform falls in, and its offset in that bin as a new uniform."""
    edges = torch.nn.functional.pad(masses_NK.double().cumsum(-1), (1, 0))
    points = uniforms_N[:, None].clamp(max=1 - 1e-15) * edges[:, -1:]
    upper = torch.searchsorted(edges, points, right=True).clamp(1, masses_NK.shape[1])
    low, high = edges.gather(1, upper - 1), edges.gather(1, upper)
    return upper[:, 0] - 1, ((points - low) / (high - low))[:, 0]

"""Sampling tokens from logits, with randomness that does not depend on the rest of the batch."""

import math

import numpy as np
import torch
from torch import Tensor

from outrider.config.sampling import SamplingParams
from outrider.errors import Diverged
from outrider.models.compiler import Compiler
from outrider.models.logits import Head, kept_tokens, row_blocks
from outrider.types import Floats, Ints

LARGEST_BLOCK = 128


def uniforms(seeds: Ints, positions: Ints) -> Floats:
    """Return the number in [0, 1) at each position of the matching seed's SplitMix64 stream."""
    x = seeds.astype(np.uint64) + (positions.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return ((x ^ (x >> 31)) >> 11) / 2.0**53


def sample_tokens(
    logits_BV: Tensor, rows_N: Ints, uniforms_N: Floats, params: SamplingParams
) -> tuple[Ints, Floats, Floats]:
    """`draw` for a model's finished logits, with its other inputs and its results on the host."""
    rows, randoms = (torch.as_tensor(x, device=logits_BV.device) for x in (rows_N, uniforms_N))
    return on_host(draw(logits_BV, rows, randoms, params, Head(), Compiler()))


def on_host(drawn_3N: Tensor) -> tuple[Ints, Floats, Floats]:
    """Return the tokens, log-probs and entropies that `draw` gave, with one transfer."""
    tokens, logprobs, entropies = drawn_3N.cpu().numpy()
    if not np.isfinite(logprobs).all():
        raise Diverged("The model's logits are not finite, so its weights have diverged.")
    return tokens.astype(np.int64), logprobs.astype(np.float32), entropies.astype(np.float32)


def draw(
    raw_BV: Tensor,
    rows_N: Tensor,
    uniforms_N: Tensor,
    params: SamplingParams,
    head: Head,
    compiler: Compiler,
) -> Tensor:
    """Sample N tokens from the LM head's output, and stack them with log-probs and entropies.

    Token i is sampled from row `rows_N[i]` with the random number `uniforms_N[i]`. Log-probs and
    entropies are those after temperature, top-k and top-p. The CDF is inverted in two levels, first
    to a block of the vocabulary and then to a token in it, which avoids a cumulative sum over the
    whole vocabulary. Nothing here waits for the device, so a CUDA graph can hold it.
    """
    temperature, top_k = params.temperature or 1, params.top_k if params.temperature else 1
    vocabulary = raw_BV.shape[1]
    size = min(LARGEST_BLOCK, math.isqrt(vocabulary))
    if params.top_p < 1 or top_k or vocabulary % size:
        logits_BV = head.tempered(raw_BV, temperature)
        if (kept_BV := kept_tokens(logits_BV, params.top_p, top_k)) is not None:
            logits_BV = logits_BV.where(kept_BV, -torch.inf)
        raw_BV = torch.nn.functional.pad(logits_BV, (0, -vocabulary % size), value=-torch.inf)
        head, temperature = Head(), 1
    raw_BKS = raw_BV.unflatten(1, (-1, size))
    fused = compiler.fused(_block_masses)
    parts = [fused(raw_BKS[rows], head, temperature) for rows in row_blocks(raw_BKS)]
    highest_B, masses_BK, moment_B = map(torch.cat, zip(*parts, strict=True))
    block, rest = _invert_cdf(masses_BK[rows_N], uniforms_N)
    shifted_NS = head.tempered(raw_BKS[rows_N, block], temperature) - highest_B[rows_N, None]
    within, _ = _invert_cdf(shifted_NS.exp(), rest)
    tokens = (block * size + within).clamp(max=vocabulary - 1)
    total_N = masses_BK.sum(-1)[rows_N]
    logprobs = shifted_NS.gather(1, within[:, None])[:, 0] - total_N.log()
    entropies = total_N.log() - moment_B[rows_N] / total_N
    return torch.stack([each.double() for each in (tokens, logprobs, entropies)])


def _block_masses(raw_BKS: Tensor, head: Head, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """With x = logit − the row's largest, return that, each block's Σ eˣ and each row's Σ x·eˣ."""
    logits_BKS = head.tempered(raw_BKS, temperature)
    highest_B = logits_BKS.amax((1, 2))
    shifted_BKS = logits_BKS - highest_B[:, None, None]
    weights_BKS = shifted_BKS.exp()
    return highest_B, weights_BKS.sum(-1), shifted_BKS.mul_(weights_BKS).nansum(-1).sum(-1)


def _invert_cdf(masses_NK: Tensor, uniforms_N: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bin that each uniform falls in, and its offset in that bin as a new uniform."""
    edges = torch.nn.functional.pad(masses_NK.double().cumsum(-1), (1, 0))
    points = uniforms_N[:, None].clamp(max=1 - 1e-15) * edges[:, -1:]
    upper = torch.searchsorted(edges, points, right=True).clamp(1, masses_NK.shape[1])
    low, high = edges.gather(1, upper - 1), edges.gather(1, upper)
    return upper[:, 0] - 1, ((points - low) / (high - low))[:, 0]

"""The loss of each token."""

from typing import NamedTuple

import torch
from torch import Tensor

from outrider.config import LossConfig

LARGEST_LOG_RATIO = 20.0
"""Log-ratios are clamped here before exp, which overflows fp32 at 88."""


class Tokens(NamedTuple):
    """One entry per token, in no particular order."""

    logprobs: Tensor
    old_logprobs: Tensor
    """Under the weights that sampled the step."""
    advantages: Tensor
    entropies: Tensor | None
    reference_logprobs: Tensor | None


def token_losses(tokens: Tokens, config: LossConfig) -> Tensor:
    ratio = _clamped(tokens.logprobs - tokens.old_logprobs).exp()
    clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    losses = -torch.minimum(ratio * tokens.advantages, clipped * tokens.advantages)
    if tokens.reference_logprobs is not None:
        log_ratio = _clamped(tokens.reference_logprobs - tokens.logprobs)
        losses = losses + config.kl * (log_ratio.exp() - log_ratio - 1)  # Schulman's k3
    if tokens.entropies is not None:
        losses = losses - config.entropy * tokens.entropies
    return losses


def _clamped(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO)

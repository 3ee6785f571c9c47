"""Per-token policy losses. ρ is the ratio of a token's current probability to its old one."""

from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import PositiveFloat

from outrider.algorithms.part import Part, Tokens
from outrider.config.training import LossConfig

if TYPE_CHECKING:
    from torch import Tensor

    Loss = Tensor | tuple[Tensor, dict[str, Tensor]]

LARGEST_LOG_RATIO = 20.0
"""Log-ratios are clamped here before exp, which overflows fp32 at 88."""


class Ppo(Part):
    """PPO's clipped loss, −min(ρ·A, clip(ρ)·A)."""

    loss_needs_advantage: ClassVar[bool] = True

    def loss(self, tokens: Tokens, config: LossConfig) -> "Loss":
        return _clipped(tokens.logprobs - tokens.old_logprobs, tokens.advantages, config)


class Gspo(Ppo):
    """GSPO: PPO with one ratio per sequence, the geometric mean of its tokens' ratios."""

    defaults: ClassVar[dict[str, Any]] = {
        "loss": {"average": "sequence", "clip_low": 3e-4, "clip_high": 4e-4}
    }

    def loss(self, tokens: Tokens, config: LossConfig) -> "Loss":
        # This has the value of the sequence's log-ratio and the gradient of the token's, so that a
        # mean over tokens gives GSPO's gradient.
        log_ratio = tokens.sequence_log_ratios() + (tokens.logprobs - tokens.logprobs.detach())
        return _clipped(log_ratio, tokens.advantages, config)


class Cispo(Ppo):
    """CISPO: cap the importance weight, so that no token loses its gradient."""

    cap: PositiveFloat = 5.0
    """The largest importance weight."""

    defaults: ClassVar[dict[str, Any]] = {"loss": {"average": "token"}}

    def loss(self, tokens: Tokens, config: LossConfig) -> "Loss":
        ratio = clamped(tokens.logprobs.detach() - tokens.old_logprobs).exp()
        losses = -ratio.clamp(max=self.cap) * tokens.advantages * tokens.logprobs
        return losses, {"clip_fraction": ratio > self.cap}


def _clipped(log_ratio: "Tensor", advantages: "Tensor", config: LossConfig) -> "Loss":
    ratio = clamped(log_ratio).exp()
    clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    plain, bounded = ratio * advantages, clipped * advantages
    return -plain.minimum(bounded), {"clip_fraction": bounded < plain}


def clamped(log_ratio: "Tensor") -> "Tensor":
    """Clamp a log-ratio so that its exponential cannot overflow."""
    return log_ratio.clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO)

"""The loss of a micro-batch. docs/methods.md has its formula."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from outrider.algorithms.losses import clamped
from outrider.algorithms.part import Part, Tokens
from outrider.config.training import LossConfig
from outrider.errors import InputError
from outrider.models.hardware import Hardware
from outrider.training.micro_batches import MicroBatch
from outrider.types import Floats, TrainingSample

Logprobs = dict[TrainingSample, Floats]


@dataclass
class FixedLogprobs:
    """The old and the reference log-probs of a step's samples, which its updates do not change."""

    old: Logprobs = field(default_factory=dict)
    reference: Logprobs = field(default_factory=dict)


@dataclass
class MicroBatchLoss:
    """Called with some of a micro-batch's tokens, it returns their share of the step's loss."""

    batch: MicroBatch
    objective: Part
    config: LossConfig
    hardware: Hardware
    normaliser: float
    fixed: FixedLogprobs
    current_logprobs: Callable[[], Floats]
    """Returns the current log-probs of all the micro-batch's tokens, without gradient."""

    def __post_init__(self) -> None:
        samples = self.batch.samples
        self.advantages = self._column(s.advantage for s in samples)
        self.weights = self._column(
            s.weight / self.normaliser * s.completion.written for s in samples
        )
        # In the columns below, NaN marks the samples that have no such log-probs.
        olds = (
            self.fixed.old.get(s, np.nan) if s.old_logprobs is None else s.old_logprobs
            for s in samples
        )
        self.old = self._column(olds)
        self.reference = self._column(self.fixed.reference.get(s, np.nan) for s in samples)
        self.sampled = self._column(
            s.completion.logprobs if s.sampled_under is None else np.nan for s in samples
        )
        self.terms: list[Tensor] = []
        """What each call has returned."""
        self.sums: list[dict[str, Tensor]] = []
        """Each call's sums of the objective's metrics, and its count of `tokens`."""

    def __call__(self, indices: Tensor, logprobs: Tensor, entropies: Tensor | None) -> Tensor:
        """Return the weighted loss of the tokens at these indices of the micro-batch."""
        config, old = self.config, _or_current(self.old[indices], logprobs)
        tokens = Tokens(
            logprobs, old, self.advantages[indices], lambda: self._sequence_log_ratios[indices]
        )
        result = self.objective.loss(tokens, config)
        losses, metrics = result if isinstance(result, tuple) else (result, {})
        if any(each.shape != logprobs.shape for each in (losses, *metrics.values())):
            raise InputError(f"{type(self.objective).__name__} must give one loss per token.")
        metrics = {k if k == "clip_fraction" else f"loss/{k}": v for k, v in metrics.items()}

        if config.sampler_cap:  # truncated importance sampling
            ratio = (old - self.sampled[indices]).exp().nan_to_num(nan=1)
            losses = losses * ratio.clamp(max=config.sampler_cap)
        if self.fixed.reference:
            log_ratio = clamped(_or_current(self.reference[indices], logprobs) - logprobs)
            metrics["kl"] = log_ratio.exp() - log_ratio - 1  # Schulman's k3
            losses = losses + config.kl * metrics["kl"]
        if entropies is not None:
            losses = losses - config.entropy * entropies
        total = (losses * self.weights[indices]).sum()

        trained = self.weights[indices] != 0
        self.terms.append(total.detach())
        self.sums.append(
            {k: (v.detach() * trained).sum() for k, v in metrics.items()}
            | {"tokens": trained.sum()}
        )
        return total

    def totals(self) -> Counter[str]:
        """The micro-batch's `loss`, its count of `tokens`, and the sums of its metrics."""
        sums = {name: float(sum(each[name] for each in self.sums)) for name in self.sums[0]}
        return Counter(sums | {"loss": float(torch.stack(self.terms).sum())})

    @cached_property
    def _sequence_log_ratios(self) -> Tensor:
        if self.old.isnan().all():
            return torch.zeros_like(self.advantages)
        current = torch.as_tensor(self.current_logprobs(), device=self.hardware.device)
        ratios = self.batch.split((current - _or_current(self.old, current)).cpu().numpy())
        return self._column(float(each[s.completion.written].mean()) for s, each in ratios.items())

    def _column(self, values: Iterable[float | Floats]) -> Tensor:
        """One value for each token, from a scalar or an array for each sample."""
        flat, start = np.empty(len(self.batch.rows)), 0
        for sample, value in zip(self.batch.samples, values, strict=True):
            end = start + len(sample.completion.tokens)
            flat[start:end], start = value, end
        return torch.as_tensor(flat, dtype=self.hardware.master, device=self.hardware.device)


def _or_current(known: Tensor, current: Tensor) -> Tensor:
    """Fill the gaps in `known` with the current log-probs, which equal them before any update."""
    return current.detach().where(known.isnan(), known)

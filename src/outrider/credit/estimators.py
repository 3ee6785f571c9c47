"""Advantage estimators. r is a rollout's reward and m the mean of its group."""

from math import comb, sqrt
from typing import Any, ClassVar

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from outrider.config import Share, TrainConfig
from outrider.errors import InputError
from outrider.part import Part
from outrider.types import Floats, Group, Metrics

EPSILON = 1e-6


def centred(rewards: Floats) -> Floats:
    # The mean of equal floats can differ from them in the last bit, and scaling would blow that up.
    return rewards - rewards.mean() if np.ptp(rewards) else np.zeros(len(rewards))


def relative(rewards: Floats) -> Floats:
    return centred(rewards) / ((rewards - rewards.min()).mean() + EPSILON)


class Grpo(Part):
    """A = (r − m) / std."""

    def advantages(self, group: Group) -> Floats:
        spread = group.rewards.std(ddof=1) if len(group) > 1 else 0
        return centred(group.rewards) / (spread + EPSILON)


class DrGrpo(Part):
    """A = r − m, with no bias from the std or from a response's length."""

    defaults: ClassVar[dict[str, Any]] = {"loss": {"average": "max-length"}}

    def advantages(self, group: Group) -> Floats:
        return centred(group.rewards)


class Rloo(Part):
    """A = r less the mean of the group's other rollouts."""

    def advantages(self, group: Group) -> Floats:
        return centred(group.rewards) * len(group) / max(len(group) - 1, 1)


class Reinforce(Part):
    """A = 2r − 1, which is ±1 for rewards of 1 and 0, less its moving average."""

    decay: Share = 0.9
    """The share of the moving average that each step keeps."""

    _baseline: float = 0.0

    def advantages(self, group: Group) -> Floats:
        return 2 * group.rewards - 1 - self._baseline

    def finish_step(self, groups: list[Group]) -> Metrics:
        if groups:
            mean = float(np.mean([2 * group.rewards.mean() - 1 for group in groups]))
            self._baseline = self.decay * self._baseline + (1 - self.decay) * mean
        return self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {"baseline": self._baseline}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._baseline = state["baseline"]


class WReinforce(Part):
    """A = +λ if correct and −1 if wrong."""

    positive: NonNegativeFloat = 0.1
    """The advantage of a correct rollout; 0 trains on wrong ones only."""

    def advantages(self, group: Group) -> Floats:
        return np.where(group.correct, self.positive, -1.0)


class MaxRl(Part):
    """A = (r − m) / m, by verdict."""

    def advantages(self, group: Group) -> Floats:
        return relative(group.correct.astype(float))


class GradedMaxRl(Part):
    """A = (r − m) / (m − the lowest r), which is MaxRL's for rewards of 1 and 0."""

    def advantages(self, group: Group) -> Floats:
        return relative(group.rewards)


class PassAtK(Part):
    """A rollout's mean standardised pass@k over all the sets of k that hold it, by verdict."""

    k: PositiveInt = 4
    """The k of the pass@k that is trained."""

    def prepare(self, config: TrainConfig) -> None:
        if config.group_size <= self.k:  # at n = k there is one set, and no advantage
            raise InputError(
                f"--group-size {config.group_size} must exceed --pass-at-k.k {self.k}."
            )

    def advantages(self, group: Group) -> Floats:
        n, wrong, k = len(group), len(group) - group.successes, self.k
        if not group.mixed or n < k:
            return np.zeros(n)
        miss = comb(wrong, k) / comb(n, k)
        miss_given_one_wrong = comb(wrong - 1, k - 1) / comb(n - 1, k - 1)
        spread = sqrt(miss * (1 - miss)) + EPSILON
        return np.where(group.correct, miss, miss - miss_given_one_wrong) / spread

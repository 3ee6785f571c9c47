"""Advantage estimators. r is a rollout's reward and m the mean of its group."""

from math import comb, sqrt
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat

from outrider.algorithms.part import Part
from outrider.config.fields import Count, Share
from outrider.config.training import TrainConfig
from outrider.errors import InputError
from outrider.types import Floats, Group, Metrics, is_binary

EPSILON = 1e-6
BY_TOKEN = {"loss": {"average": "token"}}
"""Average the loss over tokens. A mean per sequence would shrink the penalty on each token of a
long wrong response, and so reward rambling."""


def centred(rewards: Floats) -> Floats:
    """Return the rewards minus their mean, and exactly 0 if they are all equal."""
    # The mean of equal floats can differ from them in the last bit, and scaling would blow that up.
    return rewards - rewards.mean() if np.ptp(rewards) else np.zeros(len(rewards))


def relative(rewards: Floats) -> Floats:
    """Return the centred rewards over their mean above the minimum: MaxRL's (r − m) / m."""
    return centred(rewards) / ((rewards - rewards.min()).mean() + EPSILON)


def graded_maxrl(rewards: Floats, correct: NDArray[np.bool_]) -> Floats:
    """MaxRL's advantages for rewards of any size: A = w·(r − b).

    A rollout's weight w and baseline b depend on the other rollouts of its group alone. The
    expected update to a problem is therefore a positive multiple of the gradient of its mean
    reward. With j of the others correct, w = n/(j + 1), and b mixes their mean correct and mean
    wrong reward in the shares 1/w and 1 − 1/w. With none correct, w = n − 1 and b is their mean.
    """
    n = len(rewards)
    if not np.ptp(rewards):
        return np.zeros(n)
    rewards = rewards - rewards.min()  # so that large rewards which nearly tie lose no digits
    others_right = correct.sum() - correct
    others_wrong = n - 1 - others_right
    mean_right = (rewards[correct].sum() - rewards * correct) / np.maximum(others_right, 1)
    mean_wrong = (rewards[~correct].sum() - rewards * ~correct) / np.maximum(others_wrong, 1)
    share = np.where(others_right > 0, (others_right + 1) / n, 0)
    weights = np.where(others_right > 0, n / (others_right + 1), n - 1)
    return weights * (rewards - share * mean_right - (1 - share) * mean_wrong)


class Grpo(Part):
    """GRPO: the advantage is (reward − the group's mean) / the group's std."""

    def advantages(self, group: Group) -> Floats:
        std = group.rewards.std(ddof=1) if len(group) > 1 else 0
        return centred(group.rewards) / (std + EPSILON)


class DrGrpo(Part):
    """Dr. GRPO: the reward minus the group's mean, with no bias from std or length."""

    defaults: ClassVar[dict[str, Any]] = {"loss": {"average": "max-length"}}

    def advantages(self, group: Group) -> Floats:
        return centred(group.rewards)


class Rloo(Part):
    """RLOO: the reward minus the mean of the group's other rollouts."""

    def advantages(self, group: Group) -> Floats:
        return centred(group.rewards) * len(group) / max(len(group) - 1, 1)


class Reinforce(Part):
    """REINFORCE: 2 × reward − 1, minus its moving average."""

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
    """Weighted REINFORCE: a small positive advantage if correct, and −1 if wrong."""

    positive: NonNegativeFloat = 0.1
    """The advantage of a correct rollout; 0 trains on wrong ones only."""

    defaults: ClassVar[dict[str, Any]] = BY_TOKEN
    needs_verdicts: ClassVar[bool] = True

    def advantages(self, group: Group) -> Floats:
        return np.where(group.correct, self.positive, -1.0)


class MaxRl(Part):
    """MaxRL: (correct − accuracy) / accuracy, which favours hard problems."""

    defaults: ClassVar[dict[str, Any]] = BY_TOKEN
    needs_verdicts: ClassVar[bool] = True

    def advantages(self, group: Group) -> Floats:
        return relative(group.correct.astype(float))


class GradedMaxRl(Part):
    """MaxRL, extended to rewards other than 0 and 1."""

    defaults: ClassVar[dict[str, Any]] = BY_TOKEN

    _seen: frozenset[float] = frozenset()
    """The run's distinct rewards, collected until they prove not to be binary. This is decided per
    run: a special rule for groups that happen to hold only 0 and 1 would favour the responses that
    earn those rewards."""

    def advantages(self, group: Group) -> Floats:
        rewards = group.rewards
        if is_binary(self._seen):
            self._seen |= set(np.unique(rewards)[:3].tolist())
        if is_binary(self._seen):
            return relative(rewards)
        return graded_maxrl(rewards, group.correct) if group.has_verdicts else centred(rewards)

    def state_dict(self) -> dict[str, Any]:
        return {"seen": sorted(self._seen)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen = frozenset(state.get("seen", ()))


class PassAtK(Part):
    """Train pass@k: a rollout gets the mean advantage of the sets of k that hold it."""

    k: Count = 4
    """The k of the pass@k that is trained."""

    needs_verdicts: ClassVar[bool] = True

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
        std = sqrt(miss * (1 - miss)) + EPSILON
        return np.where(group.correct, miss, miss - miss_given_one_wrong) / std

"""Advantage estimators. Their formulas are in `outrider.functional`."""

from typing import Any, ClassVar

import numpy as np
from pydantic import NonNegativeFloat

from outrider import functional
from outrider.algorithms.part import Part
from outrider.config.fields import Count, Share
from outrider.config.training import TrainConfig
from outrider.errors import InputError
from outrider.types import Floats, Group, Metrics, is_binary

BY_TOKEN = {"loss": {"average": "token"}}
"""Average the loss over tokens. A mean per sequence would shrink the penalty on each token of a
long wrong response, and so reward rambling."""


class Grpo(Part):
    """GRPO: the advantage is (reward − the group's mean) / the group's std."""

    def advantages(self, group: Group) -> Floats:
        return functional.grpo_advantages(group.rewards)


class DrGrpo(Part):
    """Dr. GRPO: the reward minus the group's mean, with no bias from std or length."""

    defaults: ClassVar[dict[str, Any]] = {"loss": {"average": "max-length"}}

    def advantages(self, group: Group) -> Floats:
        return functional.dr_grpo_advantages(group.rewards)


class Rloo(Part):
    """RLOO: the reward minus the mean of the group's other rollouts."""

    def advantages(self, group: Group) -> Floats:
        return functional.rloo_advantages(group.rewards)


class Reinforce(Part):
    """REINFORCE: 2 × reward − 1, minus its moving average."""

    decay: Share = 0.9
    """The share of the moving average that each step keeps."""

    _baseline: float = 0.0

    def advantages(self, group: Group) -> Floats:
        return functional.reinforce_advantages(group.rewards, self._baseline)

    def finish_step(self, groups: list[Group]) -> Metrics:
        rewards = (group.rewards for group in groups)
        self._baseline = functional.reinforce_baseline(self._baseline, rewards, self.decay)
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
        return functional.w_reinforce_advantages(group.correct, self.positive)


class MaxRl(Part):
    """MaxRL: (correct − accuracy) / accuracy, which favours hard problems."""

    defaults: ClassVar[dict[str, Any]] = BY_TOKEN
    needs_verdicts: ClassVar[bool] = True

    def advantages(self, group: Group) -> Floats:
        return functional.maxrl_advantages(group.correct)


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
            return functional.binary_maxrl_advantages(rewards)
        if group.has_verdicts:
            return functional.graded_maxrl_advantages(rewards, group.correct)
        return functional.dr_grpo_advantages(rewards)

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
        return functional.pass_at_k_advantages(group.correct, self.k)

"""BBG: Bayesian Boundary Gating.

From "Understanding Diversity Collapse in RLVR via the Lens of Overtraining". An update on a problem
that k tries already solve only sharpens the policy, so each problem is weighted by how much its
pass@k can still gain.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from pydantic import NonNegativeFloat

from outrider.algorithms.estimators import BY_TOKEN, WReinforce
from outrider.algorithms.part import Part
from outrider.config.fields import Count, Share
from outrider.config.training import TrainConfig
from outrider.errors import InputError
from outrider.report.methods import Panels
from outrider.types import Floats, Group


def boundary_utility(correct: int, n: int, k: int = 16) -> float:
    """Return the expected slope of pass@k, E[k(1−p)^(k−1)], under p ~ Beta(c+1, n−c+1)."""
    return k * math.prod((n - correct + j) / (n + 1 + j) for j in range(1, k))


def gate_weights(
    correct: Sequence[int], sizes: Sequence[int], k: int = 16, threshold: float = 0.01
) -> Floats:
    """Return each problem's loss weight: 0 if gated, else its utility, scaled to a mean of 1."""
    utilities = np.array([boundary_utility(c, n, k) for c, n in zip(correct, sizes, strict=True)])
    # The threshold is a share of the utilities' sum over all success counts, which is n + 1.
    utilities[utilities < threshold * (np.asarray(sizes) + 1)] = 0
    return utilities / utilities.mean() if utilities.any() else utilities


class Bbg(Part):
    """BBG: train only on the problems whose pass@k can still rise."""

    k: Count = 16
    """The k of the pass@k to protect."""
    threshold: Share = 0.01
    """A problem gets a weight of 0 if its utility, the expected slope of its pass@k, is below this
    share of the sum over all numbers of successes."""
    positive: NonNegativeFloat = 0.3
    """A correct rollout's advantage in the W-REINFORCE base, if no estimator is named."""

    defaults: ClassVar[dict[str, Any]] = BY_TOKEN
    needs_verdicts: ClassVar[bool] = True
    trains_unmixed: ClassVar[bool] = True
    panels: ClassVar[Panels] = {"BBG: gated problems": ("groups", {"gated_groups": "gated"})}
    _group_size: int = 0

    def prepare(self, config: TrainConfig) -> None:
        if config.uses("dapo"):
            raise InputError(
                "dapo and bbg do not combine: dapo discards the all-wrong groups that bbg trains."
            )
        if not gate_weights([0], [config.group_size], self.k, self.threshold).any():
            raise InputError(f"--bbg.threshold {self.threshold} would gate every problem.")
        self._group_size = config.group_size

    def estimator(self) -> Part:
        return WReinforce(positive=self.positive)

    def weigh(self, groups: list[Group]) -> Floats:
        sizes = [len(group) for group in groups]
        weights = gate_weights([g.successes for g in groups], sizes, self.k, self.threshold)
        # Extra rollouts sharpen the posterior. They must not also multiply a group's weight.
        return weights * np.minimum(1, self._group_size / np.array(sizes))

"""EDAS: Error Diversity Advantage Shaping (arXiv 2605.17333).

A wrong rollout is punished more the more of its group made the same mistake.
"""

import math
from collections.abc import Hashable, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeFloat

from outrider.algorithms.part import Part
from outrider.config.training import TrainConfig
from outrider.report.methods import Panels
from outrider.types import Floats, Group, Metrics, surprisals


def shape_advantages(
    advantages: ArrayLike,
    correct: ArrayLike,
    error_classes: Sequence[Hashable],
    alpha: float = 0.4,
    beta: float = 0.2,
    kappa: float = 2.0,
) -> Floats:
    """Return one group's advantages after EDAS. Correct rollouts' error classes are ignored."""
    shaped = np.array(advantages, dtype=float)
    wrong = np.flatnonzero(np.logical_not(correct))
    if len(wrong) <= 1:
        return shaped
    scale = np.abs(shaped[wrong]).mean()
    surprisal = surprisals([error_classes[i] for i in wrong.tolist()])
    if surprisal.any():
        delta = alpha * scale * (surprisal - surprisal.mean()) / math.log(len(wrong))
    else:
        delta = np.full(len(wrong), -beta * scale)
    limit = np.abs(shaped[wrong]) / kappa
    shaped[wrong] += delta.clip(-limit, limit)
    return shaped


class Edas(Part):
    """EDAS: penalise common errors more, and rare ones less."""

    alpha: NonNegativeFloat = 0.4
    """The strength of the shaping among different errors."""
    beta: NonNegativeFloat | None = None
    """The extra punishment when all errors are the same; by default 0.3 with dapo, else 0.2."""
    kappa: float = Field(default=2.0, gt=1)
    """Limits the shaping: an advantage A changes by at most |A| / kappa."""

    needs_verdicts: ClassVar[bool] = True
    panels: ClassVar[Panels] = {
        "EDAS: groups stuck on one error": ("share", {"stuck_on_one_error": "stuck"})
    }

    _saw_errors: bool = False
    _saw_classes: bool = False

    def prepare(self, config: TrainConfig) -> None:
        if self.beta is None:
            self.beta = 0.3 if config.uses("dapo") else 0.2

    def shape(self, group: Group, advantages: Floats) -> Floats:
        if not group.error_classes:  # without error classes, diversity cannot be measured
            return advantages
        assert self.beta is not None
        classes = [rollout.verdict.error_class for rollout in group.rollouts]
        return shape_advantages(
            advantages, group.correct, classes, self.alpha, self.beta, self.kappa
        )

    def finish_step(self, groups: list[Group]) -> Metrics:
        """Note whether any wrong rollout has had an error class."""
        self._saw_errors |= any(not group.successes for group in groups)
        self._saw_classes |= any(group.error_classes for group in groups)
        return {}

    def warning(self) -> str | None:
        """Warn if there have been all-wrong groups, but no rollout has had an error class."""
        if self._saw_classes or not self._saw_errors:
            return None
        return (
            "edas has nothing to shape, as no wrong rollout has an error class. "
            "Return `error_class` from --reward."
        )

"""EDAS: Error Diversity Advantage Shaping (arXiv 2605.17333).

A wrong rollout is punished more the more of its group made the same mistake.
"""

from typing import ClassVar

from pydantic import Field, NonNegativeFloat

from outrider.algorithms.part import Part
from outrider.config.training import TrainConfig
from outrider.functional import edas_branch, shape_advantages
from outrider.report.methods import Panels
from outrider.types import Floats, Group, Metrics

BRANCHES = {
    "few_errors": "at most one error: unchanged",
    "same_error": "one repeated error: penalised",
    "diverse_errors": "different errors: reweighted",
    "no_classes": "no error classes: unchanged",
}
"""The cases of EDAS, by their names in the metrics."""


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
        "EDAS: groups stuck on one error": ("share", {"stuck_on_one_error": "stuck"}),
        "EDAS: groups in each branch": ("share", {f"edas/{k}": v for k, v in BRANCHES.items()}),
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
        """Return the share of groups in each branch, and note whether errors have had classes."""
        self._saw_errors |= any(not group.successes for group in groups)
        self._saw_classes |= any(group.error_classes for group in groups)
        taken = list(map(_branch, groups))
        return {name: taken.count(name) / len(taken) if taken else None for name in BRANCHES}

    def warning(self) -> str | None:
        """Warn if there have been all-wrong groups, but no rollout has had an error class."""
        if self._saw_classes or not self._saw_errors:
            return None
        return (
            "edas has nothing to shape, as no wrong rollout has an error class. "
            "Return `error_class` from --reward."
        )


def _branch(group: Group) -> str:
    if len(group) - group.successes > 1 and not group.error_classes:
        return "no_classes"
    return edas_branch(group.error_classes)

"""DARS: Difficulty Adaptive Rollout Sampling (arXiv 2508.13755).

A group's total |A| is N·S(a), which peaks at accuracy a = 1/2. DARS gives harder problems more
rollouts, until their total reaches a target.
"""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

from outrider.credit.estimators import DrGrpo, Grpo
from outrider.errors import InputError
from outrider.part import Part, Step
from outrider.types import Group, Request

Schedule = Literal["et", "hw"]


def extra_rollouts(correct: int, n: int, schedule: Schedule, cap: int, std: bool = False) -> int:
    """How many rollouts to add to a problem of which `correct` in `n` were right."""
    a = (correct or 0.5) / n
    if a >= 0.5:
        return 0
    per_rollout, peak = (2 * math.sqrt(a * (1 - a)), n) if std else (2 * a * (1 - a), n / 2)
    target = peak if schedule == "et" else 2 * (1 - a) * peak
    # Exact whole numbers are common, and float noise must not round them up.
    return max(0, min(math.ceil(round(target / per_rollout - n, 9)), cap - n))


class Dars(Part):
    """More rollouts for harder problems."""

    schedule: Schedule = "hw"
    """Equal treatment of all hard problems, or weighted by hardness."""
    cap: PositiveInt | None = None
    """The most rollouts for a problem; by default 32 for et and 64 for hw."""
    std: bool = False
    """Divide advantages by the group's standard deviation, and allocate for that."""

    # A mean per group would undo the extra rollouts.
    defaults: ClassVar[dict[str, Any]] = {"loss": {"average": "max-length"}}

    @model_validator(mode="after")
    def _settle(self) -> Self:
        self.cap = self.cap or {"et": 32, "hw": 64}[self.schedule]
        return self

    def check(self, group_size: int) -> None:
        if self.cap and self.cap < group_size:
            raise InputError(f"--dars.cap {self.cap} is below --group-size {group_size}.")

    def explore(self, step: Step) -> list[Group]:
        def more(group: Group) -> int:
            assert self.cap
            if not group.rollouts:
                return 0
            cap = self.cap - len(group.unscored)
            return extra_rollouts(group.successes, len(group), self.schedule, cap, self.std)

        groups = step.rollouts.sample([Request(p, step.group_size) for p in step.problems], more)
        return [group for group in groups if group.mixed]

    def estimator(self) -> Part:
        return Grpo() if self.std else DrGrpo()

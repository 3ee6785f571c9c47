"""DARS: Difficulty Adaptive Rollout Sampling (arXiv 2508.13755).

A group's total |A| is N·S(a), which peaks at accuracy a = 1/2. DARS gives harder problems more
rollouts, until their total reaches a target.
"""

from typing import Any, ClassVar

from pydantic import PrivateAttr

from outrider.algorithms.estimators import DrGrpo, Grpo
from outrider.algorithms.part import Part, Step
from outrider.config.fields import Count
from outrider.config.training import TrainConfig
from outrider.errors import InputError
from outrider.functional.allocation import Schedule, extra_rollouts
from outrider.report.methods import COVERAGE, UNSOLVED_PROBLEMS, Panels
from outrider.types import Group, Metrics, Request


class Dars(Part):
    """DARS: sample more rollouts for harder problems."""

    schedule: Schedule = "hw"
    """How rollouts are added: hw (hardness weighted) favours the hardest problems, et (equal
    treatment) gives hard problems equal weight, and fixed gives every problem the cap."""
    cap: Count | None = None
    """The most rollouts for a problem; by default 64 for hw, else 32."""
    final_cap: Count | None = None
    """The cap moves evenly to this by the last step, to turn from pass@k to pass@1."""
    std: bool | None = None
    """Allocate for advantages that are divided by the std; by default, only with grpo."""

    # Averaging within each group would cancel the extra weight that more rollouts give it.
    defaults: ClassVar[dict[str, Any]] = {"loss": {"average": "max-length"}}
    needs_verdicts: ClassVar[bool] = True
    helps_with: ClassVar[tuple[str, ...]] = (UNSOLVED_PROBLEMS, COVERAGE)
    drops_unmixed: ClassVar[bool] = True
    panels: ClassVar[Panels] = {
        "DARS: depth": ("rollouts per problem", {"rollouts_per_prompt": "mean"}),
        "DARS: all-wrong problems that the second round rescues": (
            "share",
            {"dars/rescued": "rescued"},
        ),
    }

    _retried: list[Group] = PrivateAttr(default_factory=list)
    """The step's groups that were all wrong after the first round, and got a second."""

    def prepare(self, config: TrainConfig) -> None:
        self.cap = self.cap or (64 if self.schedule == "hw" else 32)
        self.std = config.uses("grpo") if self.std is None else self.std
        for name, cap in ("cap", self.cap), ("final-cap", self.final_cap):
            if cap and cap < config.group_size:
                raise InputError(f"--dars.{name} {cap} is below --group-size {config.group_size}.")

    def most_rollouts(self, group_size: int) -> float:
        return max(self.cap or 0, self.final_cap or 0)

    def explore(self, step: Step) -> list[Group]:
        assert self.cap
        cap = round(self.cap + step.progress * ((self.final_cap or self.cap) - self.cap))

        def more(group: Group) -> int:
            if not group.rollouts:
                return 0
            usable = cap - len(group.unscored)
            extra = extra_rollouts(
                group.successes, len(group), self.schedule, usable, bool(self.std)
            )
            if extra and not group.successes:
                self._retried.append(group)
            return extra

        return step.rollouts.sample([Request(p, step.group_size) for p in step.problems], more)

    def estimator(self) -> Part:
        return Grpo() if self.std else DrGrpo()

    def finish_step(self, groups: list[Group]) -> Metrics:
        """Return how many all-wrong groups got a second round, and the share that it solved."""
        retried, self._retried = self._retried, []
        solved = sum(group.successes > 0 for group in retried)
        return {"retried": len(retried), "rescued": solved / len(retried) if retried else None}

"""DAPO: dynamic sampling, a higher upper clip, and a soft length penalty."""

import math
from typing import Annotated, Any, ClassVar

from pydantic import Field

from outrider.algorithms.part import Part, Step
from outrider.config.fields import Share
from outrider.config.training import TrainConfig
from outrider.functional import length_penalty
from outrider.report.methods import Panels
from outrider.types import Floats, Group, Request


class Dapo(Part):
    """DAPO: sample more problems until every group has right and wrong rollouts."""

    refills: Annotated[int, Field(ge=0, le=1000)] = 4
    """The most extra rounds of problems in a step. After them it trains on what it has."""
    penalty_zone: Share = 0.2
    """Over this last share of the length limit, the reward falls by up to 1; 0 for no penalty."""

    defaults: ClassVar[dict[str, Any]] = {"loss": {"average": "token", "clip_high": 0.28}}
    needs_verdicts: ClassVar[bool] = True
    panels: ClassVar[Panels] = {
        "DAPO: the cost of refilling": (
            "rollouts",
            {"rollouts": "sampled", "trained_rollouts": "trained"},
        )
    }
    _max_new_tokens: int = 0

    def prepare(self, config: TrainConfig) -> None:
        self._max_new_tokens = config.max_new_tokens

    def most_rollouts(self, group_size: int) -> float:
        return group_size * (1 + self.refills)

    def explore(self, step: Step) -> list[Group]:
        wanted, problems, tried = len(step.problems), step.problems, 0
        mixed: list[Group] = []
        for refills_left in reversed(range(self.refills + 1)):
            groups = step.rollouts.sample([Request(p, step.group_size) for p in problems])
            mixed += [group for group in groups if group.mixed]
            tried += len(problems)
            if len(mixed) >= wanted or not refills_left:
                break
            # Draw enough problems to fill the gap, at the rate of mixed groups seen so far.
            needed = math.ceil((wanted - len(mixed)) * tried / max(len(mixed), 1))
            problems = step.more_problems(min(needed, wanted))
        return mixed[:wanted]

    def rewards(self, group: Group) -> Floats:
        lengths = [rollout.length for rollout in group.rollouts]
        return group.rewards - length_penalty(lengths, self._max_new_tokens, self.penalty_zone)

"""A second round for the problems that the first did not solve."""

from typing import ClassVar

from outrider.algorithms.part import Part, Step
from outrider.config.fields import Count
from outrider.types import Group, Request


class SecondChance(Part):
    """Sample a second round of rollouts for the groups that are all wrong."""

    rollouts: Count | None = None
    """How many to add; by default the group size."""

    needs_verdicts: ClassVar[bool] = True

    def most_rollouts(self, group_size: int) -> float:
        return group_size + (self.rollouts or group_size)

    def explore(self, step: Step) -> list[Group]:
        def more(group: Group) -> int:
            all_wrong = group.rollouts and not group.successes
            return (self.rollouts or step.group_size) if all_wrong else 0

        return step.rollouts.sample([Request(p, step.group_size) for p in step.problems], more)

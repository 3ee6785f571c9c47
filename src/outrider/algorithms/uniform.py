"""The same number of rollouts for every problem."""

from outrider.algorithms.part import Part, Step
from outrider.types import Group, Request


class Uniform(Part):
    def explore(self, step: Step) -> list[Group]:
        return step.rollouts.sample([Request(p, step.group_size) for p in step.problems])

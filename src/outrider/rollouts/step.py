"""The rollouts of one training step, as a method sees them: it asks for some, and gets groups."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from outrider.inference.base import derive_seeds
from outrider.rollouts.generator import Respond, RolloutGenerator, RolloutJob
from outrider.types import Group, Request, Rollout

MoreRollouts = Callable[[Group], int]


class Rollouts:
    """Samples and grades for a method, in as many rounds as it likes."""

    def __init__(self, generator: RolloutGenerator, respond: Respond, key: tuple[int, ...]) -> None:
        self.generator, self.respond = generator, respond
        self.key = key
        """The run's seed and the step. A method seeds its own random numbers with it."""
        self.groups: list[Group] = []
        """Every group so far, whether or not the method has kept it."""
        self.first_rounds: list[Group] = []
        """The original problems' groups before any got more rollouts: the unbiased view."""
        self._places: dict[Group, int] = {}
        self._rounds = Counter[Group]()
        self._unbiased: set[Group] = set()

    def sample(self, requests: Sequence[Request], more: MoreRollouts | None = None) -> list[Group]:
        """Return one graded group for each request.

        `more` sees each group after its first round, and says how many rollouts to add. They start
        while other groups are still being sampled, unless grading must wait for the whole round.
        """
        counts = {Group(request.problem, []): request.rollouts for request in requests}
        sampled_before = {group.problem for group in self.groups}
        for group in filter(counts.get, counts):
            if group.kind == "original" and group.problem not in sampled_before:
                self._unbiased.add(group)
            self._places[group] = len(self.groups)
            self.groups.append(group)
        self.add(counts, more)
        return list(counts)

    def add(self, counts: Mapping[Group, int], more: MoreRollouts | None = None) -> None:
        """Give further rollouts to groups that `sample` has returned."""
        queue = deque(self._job(group, n, bool(more)) for group, n in counts.items() if n)
        for batch in self.generator.run(self.respond, queue):
            for (place,), rollouts in batch.items():
                group = self._extend(self.groups[place], rollouts)
                if more and self._rounds[group] == 1 and (count := more(group)):
                    queue.appendleft(self._job(group, count, False))  # while its prompt is cached
        if not self.generator.has_verdicts:
            for group in *self.groups, *self.first_rounds:
                group.forget_verdicts()

    def _job(self, group: Group, count: int, has_sequel: bool) -> RolloutJob:
        place, round_ = self._places[group], self._rounds[group]
        seeds = derive_seeds(self.key[0], (*self.key[1:], place, round_), count)
        urgent = has_sequel and not round_
        return RolloutJob(group.problem.tokens, seeds, group.problem, (place,), urgent)

    def _extend(self, group: Group, rollouts: list[Rollout]) -> Group:
        group.extend(rollouts)
        if not self.generator.has_verdicts:
            group.forget_verdicts()
        self._rounds[group] += 1
        if self._rounds[group] == 1 and group in self._unbiased:
            self.first_rounds.append(replace(group))
        return group

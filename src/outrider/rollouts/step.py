"""The rollouts of one training step, as a method sees them: it asks for some, and gets groups."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from zlib import crc32

from outrider.inference.base import derive_seeds
from outrider.rollouts.generator import Respond, RolloutGenerator, RolloutJob
from outrider.types import Group, Request, Rollout

MoreRollouts = Callable[[Group], int]


class Rollouts:
    """A method's interface for sampling and grading, in any number of rounds per step."""

    def __init__(self, generator: RolloutGenerator, respond: Respond, key: tuple[int, ...]) -> None:
        self.generator, self.respond = generator, respond
        self.key = key
        """The run's seed and the step. A method seeds its own random numbers with it."""
        self.groups: list[Group] = []
        """Every group so far, whether or not the method has kept it."""
        self.first_rounds: list[Group] = []
        """The original problems' groups as they were after one round, for unbiased metrics."""
        self._indices: dict[Group, int] = {}
        self._rounds = Counter[Group]()
        self._unbiased: set[Group] = set()

    def sample(self, requests: Sequence[Request], more: MoreRollouts | None = None) -> list[Group]:
        """Return one graded group for each request.

        `more` sees each group after its first round, and says how many rollouts to add. They start
        while other groups are still being sampled, unless grading must wait for the whole round.
        """
        counts = {Group(request.problem, []): request.rollouts for request in requests}
        sampled_before = {group.problem for group in self.groups}
        for group, count in counts.items():
            if not count:
                continue
            if group.kind == "original" and group.problem not in sampled_before:
                self._unbiased.add(group)
            self._indices[group] = len(self.groups)
            self.groups.append(group)
        self.add(counts, more)
        return list(counts)

    def add(self, counts: Mapping[Group, int], more: MoreRollouts | None = None) -> None:
        """Give further rollouts to groups that `sample` has returned."""
        queue = deque(self._job(group, n, bool(more)) for group, n in counts.items() if n)
        for batch in self.generator.run(self.respond, queue):
            for (index,), rollouts in batch.items():
                group = self._extend(self.groups[index], rollouts)
                if more and self._rounds[group] == 1 and (count := more(group)):
                    # At the front, so that it runs while its prompt is still in the KV cache.
                    queue.appendleft(self._job(group, count, False))
        if not self.generator.has_verdicts:
            for group in *self.groups, *self.first_rounds:
                group.forget_verdicts()

    def _job(self, group: Group, count: int, may_get_more: bool) -> RolloutJob:
        index, round_ = self._indices[group], self._rounds[group]
        seeds = derive_seeds(self.key[0], (*self.key[1:], index, round_), count)
        urgent = may_get_more and not round_
        task_seed = crc32(repr((self.key, index)).encode())
        return RolloutJob(group.problem.tokens, seeds, group.problem, (index,), urgent, task_seed)

    def _extend(self, group: Group, rollouts: list[Rollout]) -> Group:
        group.extend(rollouts)
        if not self.generator.has_verdicts:
            group.forget_verdicts()
        self._rounds[group] += 1
        if self._rounds[group] == 1 and group in self._unbiased:
            self.first_rounds.append(replace(group))
        return group

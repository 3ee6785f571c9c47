"""The rollout stage, as methods see it: ask for rollouts, get graded groups."""

import time
from collections import ChainMap, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, starmap
from zlib import crc32

import numpy as np

from outrider import distributed
from outrider.errors import InputError
from outrider.inference.base import Job, Sampler
from outrider.rewards.verifier import NO_ANSWER, Attempt, Verifier
from outrider.types import Completion, Group, Ints, Problem, Request, Rollout

MoreRollouts = Callable[[Group], int]
_Graded = dict[tuple[int, ...], list[Rollout]]


@dataclass
class _Order:
    """A request while it is being filled."""

    group: Group
    key: tuple[int, ...]
    unbiased: bool
    rounds: int = 0


def seeds(seed: int, key: tuple[int, ...], count: int) -> Ints:
    return np.random.SeedSequence(seed, spawn_key=key).generate_state(count, np.uint64)


def graded(results: Sequence[list[Attempt]], verifier: Verifier) -> list[list[Rollout]]:
    """With one call of the verifier for them all."""
    attempts = [a for each in results for a in each if a.problem.kind != "synthesis"]
    grades = deque(verifier.grade(attempts) if attempts else [])

    def rollout(problem: Problem, completion: Completion, text: str) -> Rollout:
        reward, verdict, extras = NO_ANSWER if problem.kind == "synthesis" else grades.popleft()  # type: ignore[misc]
        return Rollout(
            **vars(completion), text=text, reward=reward, verdict=verdict, extras={**extras}
        )

    return [list(starmap(rollout, each)) for each in results]


class Rollouts:
    """Serves one training step. `key` sets its random numbers apart."""

    def __init__(
        self,
        sampler: Sampler,
        verifier: Verifier,
        decode: Callable[[list[Completion]], list[str]],
        key: tuple[int, ...],
        on_progress: Callable[[int], None] = lambda rollouts: None,
        team: int = 1,
    ) -> None:
        self.sampler, self.verifier, self.decode = sampler, verifier, decode
        self.key, self.on_progress, self.team = key, on_progress, team
        self.groups: list[Group] = []
        """Every group so far, whether or not a method kept it."""
        self.first_rounds: list[Group] = []
        """The original problems' groups before any got more rollouts: the unbiased view."""
        self.orders: dict[Group, _Order] = {}
        self.grading_seconds = 0.0

    def sample(self, requests: Sequence[Request], more: MoreRollouts | None = None) -> list[Group]:
        """One group per request.

        `more` sees each group after its first round and says how many rollouts to add. They start
        while other groups are still being sampled, unless grading must wait for the whole round.
        """
        groups = [Group(request.problem, []) for request in requests]
        sampled_before = {group.problem for group in self.groups}
        for request, group in zip(requests, groups, strict=True):
            if request.rollouts:
                unbiased = group.kind == "original" and group.problem not in sampled_before
                self.orders[group] = _Order(group, (*self.key[1:], len(self.groups)), unbiased)
                self.groups.append(group)
        self.add({g: request.rollouts for g, request in zip(groups, requests, strict=True)}, more)
        return groups

    def add(self, counts: Mapping[Group, int], more: MoreRollouts | None = None) -> None:
        """Give further rollouts to groups that `sample` has returned."""
        queue = deque[Job]()
        running: dict[Job, _Order] = {}
        orders = {self.orders[group].key: self.orders[group] for group in counts if counts[group]}
        eager = more and self.verifier.grades_groups_alone and distributed.world_size() == 1

        def job_for(order: _Order, count: int) -> Job:
            drawn = seeds(self.key[0], (*order.key, order.rounds), count)
            running[job := Job(order.group.problem.tokens, drawn)] = order
            return job

        def settle(results: _Graded, judged: bool = True) -> None:
            for key in sorted(results):
                order = orders[key]
                order.group.extend(results[key])
                if not judged:
                    order.group.forget_verdicts()
                order.rounds += 1
                if order.rounds == 1 and order.unbiased:
                    self.first_rounds.append(replace(order.group))
                if order.rounds == 1 and more and (count := more(order.group)):
                    queue.appendleft(job_for(order, count))  # while its prompt is cached

        def work(jobs: deque[Job]) -> _Graded:
            waiting = {}
            # The ranks of a team sample together, and take turns to grade.
            turns = islice(
                self.sampler.generate(jobs), distributed.rank() % self.team, None, self.team
            )
            for job, completions in turns:
                order = running.pop(job)
                waiting[order.key] = self._begin(order.group, completions)
                self.on_progress(len(completions))
                if eager and not order.rounds:
                    settle(self._grade(waiting))
                    waiting = {}
            return self._grade(waiting)

        queue.extend(job_for(order, counts[order.group]) for order in orders.values())
        while queue:
            self.sampler.wake()
            ours = queue if distributed.world_size() == 1 else self._share_out(queue)
            results = dict(ChainMap(*distributed.each(partial(work, ours))))
            judged = self.verifier.settle()
            settle(results, judged)
            for group in () if judged else (*self.groups, *self.first_rounds):
                group.forget_verdicts()

    def _share_out(self, queue: deque[Job]) -> deque[Job]:
        jobs = [queue.popleft() for _ in range(len(queue))]
        digest = crc32(b"".join(job.prompt.tobytes() + job.seeds.tobytes() for job in jobs))
        if len(set(distributed.gather(digest))) > 1:
            raise InputError(
                "The ranks ask for different rollouts. They must have the same data, and a method "
                "must take its random numbers from `step.rollouts.key`."
            )
        return deque(distributed.share(jobs, [len(job.seeds) for job in jobs], self.team))

    def _grade(self, waiting: dict[tuple[int, ...], list[Attempt]]) -> _Graded:
        began, keys = time.perf_counter(), sorted(waiting)
        rollouts = graded([waiting[key] for key in keys], self.verifier)
        self.grading_seconds += time.perf_counter() - began
        return dict(zip(keys, rollouts, strict=True))

    def _begin(self, group: Group, completions: list[Completion]) -> list[Attempt]:
        pairs = zip(completions, self.decode(completions), strict=True)
        attempts = [Attempt(group.problem, completion, text) for completion, text in pairs]
        began = time.perf_counter()
        if group.kind != "synthesis":
            self.verifier.begin(attempts)
        self.grading_seconds += time.perf_counter() - began
        return attempts

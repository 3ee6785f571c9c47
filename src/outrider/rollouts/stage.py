"""The rollout stage, as methods see it: ask for rollouts, get graded groups."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from outrider.rollouts.sampler import Job, Sampler
from outrider.types import Completion, Group, Ints, Request, Rollout
from outrider.verifiers.rewards import Rewards
from outrider.verifiers.verifier import Attempt

MoreRollouts = Callable[[Group], int]


@dataclass
class _Order:
    """A request while it is being filled."""

    group: Group
    key: tuple[int, ...]
    rounds: int = 0


class Rollouts:
    """Serves one training step or one evaluation. `key` sets its random numbers apart."""

    def __init__(
        self,
        sampler: Sampler,
        verifier: Rewards,
        decode: Callable[[list[Ints]], list[str]],
        key: tuple[int, ...],
        on_progress: Callable[[int], None] = lambda rollouts: None,
    ) -> None:
        self.sampler, self.verifier, self.decode = sampler, verifier, decode
        self.key, self.on_progress = key, on_progress
        self.groups: list[Group] = []
        """Every group so far, whether or not a method kept it."""
        self.first_rounds: list[Group] = []
        """The groups as they were before any got more rollouts: the unbiased view."""
        self.grading_seconds = 0.0

    def sample(self, requests: Sequence[Request], more: MoreRollouts | None = None) -> list[Group]:
        """One group per request.

        `more` sees each group after its first round and says how many rollouts to add. They start
        while other groups are still being sampled, unless grading must wait for the whole round.
        """
        queue = deque[Job]()
        orders: dict[Job, _Order] = {}
        sampled_before = {group.problem for group in self.groups}

        def enqueue(order: _Order, count: int) -> Job:
            entropy = np.random.SeedSequence(self.key[0], spawn_key=(*order.key, order.rounds))
            job = Job(order.group.problem.tokens, entropy.generate_state(count, np.uint64))
            orders[job] = order
            return job

        def settle(results: list[tuple[_Order, list[Attempt]]]) -> None:
            results.sort(key=lambda result: result[0].key)
            self._grade(results)
            for order, _ in results:
                order.rounds += 1
                if order.rounds == 1:
                    group = order.group
                    if group.problem not in sampled_before:
                        self.first_rounds.append(replace(group))
                    if more and (count := more(group)):
                        queue.appendleft(enqueue(order, count))  # while its prompt is cached
            results.clear()

        groups = [Group(request.problem, []) for request in requests]
        for request, group in zip(requests, groups, strict=True):
            if request.rollouts:
                order = _Order(group, (*self.key[1:], len(self.groups)))
                queue.append(enqueue(order, request.rollouts))
                self.groups.append(group)
        while queue:
            results = []
            for job, completions in self.sampler.generate(queue):
                order = orders.pop(job)
                results.append((order, self._attempts(order.group, completions)))
                self.verifier.begin(results[-1][1])
                self.on_progress(len(completions))
                if more and not order.rounds and self.verifier.grades_groups_alone:
                    settle(results)
            settle(results)
        return groups

    def _attempts(self, group: Group, completions: list[Completion]) -> list[Attempt]:
        texts = self.decode([c.tokens[:-1] if c.finished else c.tokens for c in completions])
        pairs = zip(completions, texts, strict=True)
        return [Attempt(group.problem, completion, text) for completion, text in pairs]

    def _grade(self, results: list[tuple[_Order, list[Attempt]]]) -> None:
        began = time.perf_counter()
        attempts = [attempt for _, attempts in results for attempt in attempts]
        grades = deque(self.verifier.grade(attempts) if attempts else [])
        for order, attempts in results:
            new = []
            for attempt in attempts:
                reward, verdict = grades.popleft()
                sampled = vars(attempt.completion)
                new.append(Rollout(**sampled, text=attempt.text, reward=reward, verdict=verdict))
            group = order.group
            group.rollouts = group.rollouts + [r for r in new if math.isfinite(r.reward)]
            group.unscored = group.unscored + [r for r in new if not math.isfinite(r.reward)]
        self.grading_seconds += time.perf_counter() - began

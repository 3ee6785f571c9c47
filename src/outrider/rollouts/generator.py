"""The one path from prompts to graded rollouts. Training and evaluation both take it."""

import math
import time
from collections import ChainMap, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from zlib import crc32

from outrider import console, distributed
from outrider.errors import InputError
from outrider.inference.base import Job
from outrider.rewards.verifier import NO_ANSWER, Attempt, Verifier
from outrider.types import Problem, Rollout

Key = tuple[int, ...]


@dataclass(eq=False)
class RolloutJob(Job):
    """A request for several rollouts of one problem."""

    problem: Problem
    key: Key
    """Identifies the job on every rank. Jobs are graded in the order of their keys."""
    urgent: bool = False
    """Whether to grade it as soon as it is sampled, if the rewards can grade one group alone."""
    task_seed: int = 0
    """The seed for an environment's `reset`, which all rollouts of a group have in common."""


Responses = Iterable[tuple[Key, list[Attempt], bool]]
Respond = Callable[[deque[RolloutJob]], Iterable[tuple[RolloutJob, list[Attempt]]]]
"""A model or a server: it takes jobs off the queue, and yields each with its responses."""
Graded = dict[Key, list[Rollout]]


@dataclass
class RolloutGenerator:
    """Samples jobs, on all ranks, and grades the responses in batches."""

    verifier: Verifier
    team: int = 1
    """The tensor-parallel size: the number of ranks that sample the same jobs together."""
    batch_rollouts: float = math.inf
    batch_seconds: float = math.inf
    """A batch ends at either of these limits, so that a caller can store results as they come."""
    has_verdicts: bool = True
    grading_seconds: float = 0.0

    def run(self, respond: Respond, queue: deque[RolloutJob]) -> Iterator[Graded]:
        """Yield batches of graded rollouts, the same on every rank, until the queue is empty.

        The caller may add jobs to the queue between batches.
        """
        while queue:
            batches: Iterable[Graded]
            if distributed.world_size() == 1:
                batches = self.grade((job.key, each, job.urgent) for job, each in respond(queue))
            else:
                batches = [self._on_all_ranks(respond, queue)]
            for batch in batches:
                self.has_verdicts = self.verifier.settle()
                yield batch

    def grade(self, responses: Responses) -> Iterator[Graded]:
        """Grade responses on this rank. Built-in verifiers start on each as it arrives."""
        waiting: dict[Key, list[Attempt]] = {}
        count, began = 0, time.monotonic()
        try:
            for key, attempts, urgent in responses:
                waiting[key] = attempts
                count += len(attempts)
                with self._timed():
                    self.verifier.begin([each for each in attempts if each.problem.graded])
                console.advance(len(attempts))
                full = count >= self.batch_rollouts or time.monotonic() - began > self.batch_seconds
                if full or (urgent and self.verifier.grades_groups_alone):
                    batch, waiting, count = waiting, {}, 0
                    yield self._graded(batch)
                    began = time.monotonic()
        except (Exception, KeyboardInterrupt):
            # A caller that stores results as they come should not lose what is already sampled.
            if self.batch_seconds < math.inf:
                yield self._graded(waiting)
            raise
        yield self._graded(waiting)

    def _on_all_ranks(self, respond: Respond, queue: deque[RolloutJob]) -> Graded:
        jobs, count = [], 0
        while queue and count < self.batch_rollouts * distributed.world_size():
            jobs.append(queue.popleft())
            count += len(jobs[-1].seeds)
        digest = crc32(b"".join(job.prompt.tobytes() + job.seeds.tobytes() for job in jobs))
        if len(set(distributed.gather(digest))) > 1:
            raise InputError(
                "The ranks ask for different rollouts. They must have the same data, and a method "
                "must take its random numbers from `step.rollouts.key`."
            )

        def work() -> Graded:
            # Tensor-parallel ranks all hold the same responses, so they take turns to grade.
            turns = islice(respond(ours), distributed.rank() % self.team, None, self.team)
            return dict(ChainMap(*self.grade((job.key, each, False) for job, each in turns)))

        ours = deque(distributed.share(jobs, [len(job.seeds) for job in jobs], self.team))
        return dict(sorted(ChainMap(*distributed.each(work)).items()))

    def _graded(self, waiting: dict[Key, list[Attempt]]) -> Graded:
        """Grade all the waiting responses with one call of the verifier."""
        ordered = dict(sorted(waiting.items()))
        attempts = [a for each in ordered.values() for a in each if a.problem.graded]
        with self._timed():
            grades = iter(self.verifier.grade(attempts) if attempts else [])

        def rollout(attempt: Attempt) -> Rollout:
            grade = next(grades) if attempt.problem.graded else NO_ANSWER
            assert grade
            reward, verdict, extras = grade
            if attempt.completion.episode:
                attempt.completion.episode.graded()
            return Rollout(
                **vars(attempt.completion),
                text=attempt.text,
                reward=reward,
                verdict=verdict,
                extras={**extras},
            )

        return {key: list(map(rollout, each)) for key, each in ordered.items()}

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.grading_seconds += time.perf_counter() - began

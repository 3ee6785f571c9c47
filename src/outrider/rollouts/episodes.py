"""Running many episodes on one sampler, so that their calls overlap with decoding.

How a product rounds depends on the other rows of its batch. For a run to repeat exactly, the moment
at which an episode rejoins the batch must therefore not depend on how long its tool takes. It
rejoins after a fixed number of decoding steps, or sooner if the batch runs empty. Only if its
result is not ready by then does the sampler wait.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from outrider.episodes.play import Play, Rules
from outrider.inference.base import Job, Sampler
from outrider.rewards.verifier import Attempt
from outrider.rollouts.generator import RolloutJob

JOIN_EVERY = 8
"""Episodes join the batch only once in this many steps, so that their new tokens share a pass."""


@dataclass(eq=False)
class _Running:
    """An episode in progress, which is one of the rollouts of a job."""

    job: RolloutJob
    number: int
    play: Play[Attempt]
    turn: Job | None = None
    """Its latest turn, whose cache the sampler may be keeping."""


class EpisodeScheduler:
    """Plays the rollouts of a queue of jobs as episodes, up to `most` of them at a time."""

    def __init__(self, sampler: Sampler, rules: Rules, most: int, rejoin_steps: int) -> None:
        self.sampler, self.rules = sampler, rules
        self.room, self.rejoin_steps = most, rejoin_steps
        self.step = 0
        self.unstarted: deque[_Running] = deque()
        self.turns: deque[Job] = deque()
        """The sampler's queue."""
        self.sampling: dict[Job, _Running] = {}
        self.waiting: deque[tuple[int, Future[Any], _Running]] = deque()
        """The episodes that wait for a call, each after the step at which it is due."""
        self.attempts: dict[RolloutJob, dict[int, Attempt]] = {}
        self.finished: deque[tuple[RolloutJob, list[Attempt]]] = deque()

    def run(self, queue: deque[RolloutJob]) -> Iterator[tuple[RolloutJob, list[Attempt]]]:
        """Yield each job as its last episode ends. The caller may add jobs between yields."""
        while queue or self.attempts:
            self._start(queue)
            self._rejoin(self.step + self.rejoin_steps)  # the batch is empty
            yield from self._finished()
            for turns in self.sampler.steps(self.turns):
                self.step += 1
                for turn, (completion,) in turns:
                    self._advance(self.sampling.pop(turn), completion)
                if self.step % JOIN_EVERY == 0:
                    self._rejoin(self.step)
                    self._start(queue)
                yield from self._finished()

    def _start(self, queue: deque[RolloutJob]) -> None:
        while self.room and (self.unstarted or queue):
            if not self.unstarted:
                job = queue.popleft()
                self.attempts[job] = {}
                plays = (self.rules.play(job.problem, s, job.task_seed) for s in job.seeds.tolist())
                self.unstarted.extend(_Running(job, *each) for each in enumerate(plays))
            self.room -= 1
            self._advance(self.unstarted.popleft(), None)

    def _rejoin(self, step: int) -> None:
        """Go on with the episodes that are due by this step, and wait for their calls if needed."""
        for _ in range(sum(due <= step for due, _, _ in self.waiting)):
            _, call, episode = self.waiting.popleft()
            self._advance(episode, call.result())

    def _advance(self, episode: _Running, result: Any) -> None:
        """Give an episode what it has waited for, and file it under what it needs next."""
        try:
            needed = episode.play.send(result)
        except StopIteration as ended:
            return self._end(episode, ended.value)
        if isinstance(needed, Job):
            self.sampling[needed], episode.turn = episode, needed
            # Later turns go first, while their cache is still kept.
            (self.turns.appendleft if needed.continues else self.turns.append)(needed)
        else:
            self.waiting.append((self.step + self.rejoin_steps, needed, episode))

    def _end(self, episode: _Running, attempt: Attempt) -> None:
        self.room += 1
        if episode.turn:
            self.sampler.release(episode.turn)
        job, done = episode.job, self.attempts[episode.job]
        done[episode.number] = attempt
        if len(done) == len(job.seeds):
            del self.attempts[job]
            self.finished.append((job, [done[number] for number in range(len(done))]))

    def _finished(self) -> Iterator[tuple[RolloutJob, list[Attempt]]]:
        while self.finished:
            yield self.finished.popleft()

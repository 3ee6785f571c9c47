"""What the rest of Outrider asks of a sampler, which is any engine that generates tokens."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from outrider.config.sampling import SamplingParams
from outrider.inference.stop_strings import StopStrings
from outrider.types import Completion, Floats, Ints, Metrics

if TYPE_CHECKING:
    from outrider.models.policy import Policy


class SamplerSettings(NamedTuple):
    """The user's sampling settings, with what the model and the hardware add to them."""

    params: SamplingParams
    end_tokens: frozenset[int]
    cache_tokens: int
    concurrent_rollouts: int
    stops: StopStrings | None = None

    def limit(self, job: "Job") -> int:
        """Return the most tokens that a completion of the job may have."""
        return job.max_tokens or self.params.max_new_tokens

    def ended(self, tokens: Ints, logprobs: Floats, entropies: Floats) -> Completion:
        """Return the completion up to and including its first end token or stop string.

        A sampler that does not check for these at every step may have generated past that point.
        """
        ends = np.flatnonzero(np.isin(tokens, list(self.end_tokens))).tolist()
        if stops := self.stops:
            ends += [i for i in stops.may_end(tokens) if stops.reached(tokens[: i + 1])]
        kept = slice(min(ends) + 1 if ends else None)
        return Completion(tokens[kept], logprobs[kept], entropies[kept], bool(ends))


@dataclass(eq=False)
class Job:
    """A request for several completions of one prompt."""

    prompt: Ints
    seeds: Ints
    """One seed per completion. A completion's random numbers depend on nothing else."""
    max_tokens: int | None = field(default=None, kw_only=True)
    """A length limit below that of the sampling settings."""
    keep: bool = field(default=False, kw_only=True)
    """Asks to keep the KV cache of its one completion, until it is continued or released."""
    continues: "Job | None" = field(default=None, kw_only=True)
    """A kept job, whose prompt and completion are the start of this job's prompt."""


Finished = list[tuple[Any, list[Completion]]]
"""Jobs, each with a completion for each of its seeds."""


class Decoder(ABC):
    """Works off a queue of jobs. The caller may add jobs to the queue between yields."""

    @abstractmethod
    def steps(self, queue: "deque[Any]") -> Iterator[Finished]:
        """Decode until no job is left, and yield after each step the jobs that it has finished."""

    def generate(self, queue: "deque[Any]") -> Iterator[tuple[Any, list[Completion]]]:
        """Yield each job as it finishes."""
        for finished in self.steps(queue):
            yield from finished


class Sampler(Decoder):
    """An engine that takes weights, generates with them, and frees its memory for the learner."""

    @abstractmethod
    def update_weights(self, policy: "Policy", settings: SamplerSettings) -> None:
        """Load the policy's current weights. Every rank must call it, even one with no job."""

    def release(self, job: Job) -> None:
        """Free the cache that was kept for a job, if there is any."""

    @abstractmethod
    def sleep(self) -> Metrics:
        """Free the sampler's memory, and return metrics on its work since the last weight sync."""

    @abstractmethod
    def close(self) -> None:
        """Free all that the sampler holds, for good. It may be called more than once."""


def derive_seeds(seed: int, key: tuple[int, ...], count: int) -> Ints:
    """Return `count` uint64 seeds that depend only on the run's seed and on `key`."""
    return np.random.SeedSequence(seed, spawn_key=key).generate_state(count, np.uint64)

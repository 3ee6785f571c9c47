"""What the rollout stage asks of a sampler."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from outrider.inference.stop_strings import StopStrings
from outrider.types import Completion, Floats, Ints, Metrics


class SamplingSettings(NamedTuple):
    max_new_tokens: int
    temperature: float
    end_tokens: frozenset[int]
    cache_tokens: int
    concurrent_rollouts: int
    # For evaluation only: the learner knows nothing of these.
    top_p: float = 1.0
    top_k: int = 0
    stops: StopStrings | None = None

    @property
    def shaping(self) -> tuple[float, float, int]:
        return self.temperature, self.top_p, self.top_k

    def ended(self, tokens: Ints, logprobs: Floats, entropies: Floats) -> Completion:
        """Up to its first end token or stop string, for samplers that may have gone on."""
        ends = np.flatnonzero(np.isin(tokens, list(self.end_tokens))).tolist()
        if stops := self.stops:
            ends += [i for i in stops.may_end(tokens) if stops.reached(tokens[: i + 1])]
        kept = slice(min(ends) + 1 if ends else None)
        return Completion(tokens[kept], logprobs[kept], entropies[kept], bool(ends))


@dataclass(eq=False)
class Job:
    prompt: Ints
    seeds: Ints
    """One per rollout. A rollout's random numbers depend on nothing else."""


class Sampler(Protocol):
    settings: SamplingSettings
    policy: Any
    """Both may be changed while it sleeps."""

    def wake(self) -> None:
        """Read the weights, if it was asleep. Every rank must call it, even one with no job."""

    def generate(self, queue: deque[Job]) -> Iterator[tuple[Job, list[Completion]]]:
        """Yield each job as it finishes. The caller may add jobs to `queue` between yields."""

    def sleep(self) -> Metrics:
        """Free all memory, and report on the work since waking."""

"""What the rest of Outrider asks of a sampler, which is any engine that generates tokens."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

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


class Sampler(Protocol):
    """An engine that takes weights, generates with them, and frees its memory for the learner."""

    def update_weights(self, policy: "Policy", settings: SamplerSettings) -> None:
        """Load the policy's current weights. Every rank must call it, even one with no job."""

    def generate(self, queue: "deque[Any]") -> Iterator[tuple[Any, list[Completion]]]:
        """Yield each `Job` as it finishes. The caller may add jobs to `queue` between yields."""

    def sleep(self) -> Metrics:
        """Free the sampler's memory, and return metrics on its work since the last weight sync."""

    def close(self) -> None:
        """Free all that the sampler holds, for good. It may be called more than once."""


def derive_seeds(seed: int, key: tuple[int, ...], count: int) -> Ints:
    """Return `count` uint64 seeds that depend only on the run's seed and on `key`."""
    return np.random.SeedSequence(seed, spawn_key=key).generate_state(count, np.uint64)

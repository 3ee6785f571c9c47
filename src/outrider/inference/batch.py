"""The rollouts being sampled, as arrays with one lane each, so that a step has no Python loop."""

from dataclasses import dataclass

import numpy as np

from outrider.inference.base import Job
from outrider.types import Completion, Floats, Ints

NO_SLOT = -1
NOTHING_YET = Completion(np.empty(0, np.int32), np.empty(0), np.empty(0), finished=False)


@dataclass(eq=False)
class SequenceState:
    """One rollout of a job. It has a beginning already if it once had to give up its lane."""

    job: Job
    number: int
    so_far: Completion = NOTHING_YET

    @property
    def tokens(self) -> Ints:
        if self.so_far is NOTHING_YET:
            return self.job.prompt
        return np.concatenate([self.job.prompt, self.so_far.tokens])


class RunningBatch:
    def __init__(self, count: int, max_new_tokens: int) -> None:
        self.tickets: dict[int, SequenceState] = {}
        """By lane, oldest first."""
        self.idle = list(reversed(range(count)))
        self.seed = np.zeros(count, np.uint64)
        self.token = np.zeros(count, np.int64)
        """The newest token, which the model has not read yet."""
        self.position = np.zeros(count, np.int64)
        self.parent = np.zeros(count, np.int64)
        """The slot of the token before it. Lanes with one parent and one token are identical."""
        self.generated = np.zeros(count, np.int64)
        self._tokens = np.zeros((count, max_new_tokens), np.int32)
        self._logprobs = np.zeros((count, max_new_tokens), np.float32)
        self._entropies = np.zeros((count, max_new_tokens), np.float32)

    @property
    def live(self) -> Ints:
        return np.fromiter(self.tickets, np.int64, len(self.tickets))

    def enter(self, tickets: list[SequenceState], cached: Ints) -> Ints:
        """The tickets have the same tokens, and `cached` holds the slots of all but the last."""
        taken = [self.idle.pop() for _ in tickets]
        self.tickets.update(zip(taken, tickets, strict=True))
        lanes = np.array(taken)
        self.seed[lanes] = [ticket.job.seeds[ticket.number] for ticket in tickets]
        self.token[lanes], self.position[lanes] = tickets[0].tokens[-1], len(cached)
        self.parent[lanes] = cached[-1] if len(cached) else NO_SLOT
        self.generated[lanes] = 0
        for lane, ticket in zip(taken, tickets, strict=True):
            if count := len((so_far := ticket.so_far).tokens):
                self.generated[lane], self._tokens[lane, :count] = count, so_far.tokens
                self._logprobs[lane, :count] = so_far.logprobs
                self._entropies[lane, :count] = so_far.entropies
        return lanes

    def advance(
        self, lanes: Ints, slots: Ints, tokens: Ints, logprobs: Floats, entropies: Floats
    ) -> None:
        cells = lanes, self.generated[lanes]
        self._tokens[cells], self._logprobs[cells] = tokens, logprobs
        self._entropies[cells] = entropies
        self.parent[lanes], self.token[lanes] = slots, tokens
        self.position[lanes] += 1
        self.generated[lanes] += 1

    def response(self, lane: int) -> Ints:
        return self._tokens[lane, : self.generated[lane]]

    def leave(self, lane: int, finished: bool) -> SequenceState:
        ticket, cells = self.tickets.pop(lane), (lane, slice(self.generated[lane]))
        ticket.so_far = Completion(
            self._tokens[cells].copy(),
            self._logprobs[cells].copy(),
            self._entropies[cells].copy(),
            finished,
        )
        self.idle.append(lane)
        return ticket

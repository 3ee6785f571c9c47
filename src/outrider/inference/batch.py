"""The sequences that are being decoded, held in arrays so that a step needs no Python loop."""

from dataclasses import dataclass

import numpy as np

from outrider.inference.base import Job
from outrider.types import Completion, Floats, Ints

NO_SLOT = -1
EMPTY_COMPLETION = Completion(np.empty(0, np.int32), np.empty(0), np.empty(0), finished=False)


@dataclass(eq=False)
class SequenceState:
    """One sequence to generate, which is one of the completions of a job."""

    job: Job
    number: int
    """Which of the job's seeds it uses."""
    completion: Completion = EMPTY_COMPLETION
    """What it had generated when it last left the batch, by finishing or by being preempted."""

    @property
    def tokens(self) -> Ints:
        """The prompt, followed by any tokens that were generated before a preemption."""
        if self.completion is EMPTY_COMPLETION:
            return self.job.prompt
        return np.concatenate([self.job.prompt, self.completion.tokens])


class RunningBatch:
    """The state of the running sequences. Every array is indexed by batch slot.

    A batch slot holds one sequence while it runs. A cache slot holds one token's keys and values.
    """

    def __init__(self, count: int, max_new_tokens: int) -> None:
        self.sequences: dict[int, SequenceState] = {}
        """The running sequences by batch slot, oldest first."""
        self.free_slots = list(reversed(range(count)))
        self.seed = np.zeros(count, np.uint64)
        self.token = np.zeros(count, np.int64)
        """The newest token, which the model has not read yet."""
        self.position = np.zeros(count, np.int64)
        self.parent = np.zeros(count, np.int64)
        """The cache slot of the token before it. Equal parent and token mean equal sequences."""
        self.generated = np.zeros(count, np.int64)
        self.limit = np.zeros(count, np.int64)
        """The number of generated tokens at which a sequence is truncated."""
        self._tokens = np.zeros((count, max_new_tokens), np.int32)
        self._logprobs = np.zeros((count, max_new_tokens), np.float32)
        self._entropies = np.zeros((count, max_new_tokens), np.float32)

    @property
    def running(self) -> Ints:
        """The batch slots that are in use, oldest sequence first."""
        return np.fromiter(self.sequences, np.int64, len(self.sequences))

    def add(self, sequences: list[SequenceState], cached: Ints) -> Ints:
        """Give each sequence a batch slot, and return those slots.

        The sequences must have the same tokens. `cached` holds the cache slots of all but the last.
        """
        taken = [self.free_slots.pop() for _ in sequences]
        self.sequences.update(zip(taken, sequences, strict=True))
        batch_slots = np.array(taken)
        self.seed[batch_slots] = [sequence.job.seeds[sequence.number] for sequence in sequences]
        self.token[batch_slots], self.position[batch_slots] = sequences[0].tokens[-1], len(cached)
        self.parent[batch_slots] = cached[-1] if len(cached) else NO_SLOT
        self.generated[batch_slots] = 0
        for slot, sequence in zip(taken, sequences, strict=True):
            self.limit[slot] = sequence.job.max_tokens or self._tokens.shape[1]
            completion = sequence.completion
            if count := len(completion.tokens):
                self.generated[slot], self._tokens[slot, :count] = count, completion.tokens
                self._logprobs[slot, :count] = completion.logprobs
                self._entropies[slot, :count] = completion.entropies
        return batch_slots

    def advance(
        self,
        batch_slots: Ints,
        cache_slots: Ints,
        tokens: Ints,
        logprobs: Floats,
        entropies: Floats,
    ) -> None:
        """Append a sampled token to each sequence, whose previous token is now in `cache_slots`."""
        cells = batch_slots, self.generated[batch_slots]
        self._tokens[cells], self._logprobs[cells] = tokens, logprobs
        self._entropies[cells] = entropies
        self.parent[batch_slots], self.token[batch_slots] = cache_slots, tokens
        self.position[batch_slots] += 1
        self.generated[batch_slots] += 1

    def response(self, slot: int) -> Ints:
        """Return the tokens that the sequence in a batch slot has generated so far."""
        return self._tokens[slot, : self.generated[slot]]

    def remove(self, slot: int, finished: bool) -> SequenceState:
        """Free a batch slot, and return its sequence with the completion filled in."""
        sequence, cells = self.sequences.pop(slot), (slot, slice(self.generated[slot]))
        sequence.completion = Completion(
            self._tokens[cells].copy(),
            self._logprobs[cells].copy(),
            self._entropies[cells].copy(),
            finished,
        )
        self.free_slots.append(slot)
        return sequence

"""Bookkeeping for the KV cache: one slot per distinct token, shared by reference counting."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from outrider.types import Ints

SCRATCH = 0
"""A slot that is never allocated. The padding rows of a fixed-size batch write to it."""


class DecodeRows(NamedTuple):
    """The rows of one decoding step, each with one new token, and where their tokens are cached.

    `table[batch_slot, position]` is the cache slot of a sequence's token, like vLLM's block table
    with one-token blocks. It already includes the new tokens.
    """

    table: Tensor
    batch_slots_B: Tensor
    positions_B: Tensor
    cache_slots_B: Tensor


class KvCacheAllocator:
    """Allocates cache slots 1 to `capacity`, like vLLM's block manager with one-token blocks."""

    def __init__(self, capacity: int) -> None:
        self.free = capacity
        # Low slots go first, so that the cache need not grow beyond what is in use.
        self._stack = np.arange(capacity, SCRATCH, -1)
        self._ref_counts = np.zeros(capacity + 1, dtype=np.int64)

    def allocate(self, count: int) -> Ints:
        """Return `count` free slots. They have no references, so the caller must retain them."""
        assert count <= self.free
        self.free -= count
        return self._stack[self.free : self.free + count][::-1].copy()

    def retain(self, slots: Ints, times: int = 1) -> None:
        """Add `times` references for each occurrence of a slot."""
        np.add.at(self._ref_counts, slots, times)

    def release(self, slots: Ints) -> None:
        """Drop one reference per occurrence of a slot, and free the slots that have none."""
        distinct, times = np.unique(slots, return_counts=True)
        self._ref_counts[distinct] -= times
        freed = distinct[self._ref_counts[distinct] == 0]
        self._stack[self.free : self.free + len(freed)] = freed[::-1]
        self.free += len(freed)

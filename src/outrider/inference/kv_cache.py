"""Bookkeeping for the key-value cache: one slot per distinct token, shared by reference count."""

import numpy as np

from outrider.types import Ints

SCRATCH = 0
"""Never handed out; the padding rows of a fixed-size batch write here."""


class KvCacheAllocator:
    def __init__(self, capacity: int) -> None:
        self.free = capacity
        # Low slots go first, so that the cache need not grow beyond what is in use.
        self._stack = np.arange(capacity, SCRATCH, -1)
        self._holders = np.zeros(capacity + 1, dtype=np.int64)

    def take(self, count: int) -> Ints:
        assert count <= self.free
        self.free -= count
        return self._stack[self.free : self.free + count][::-1].copy()

    def hold(self, slots: Ints, times: int = 1) -> None:
        np.add.at(self._holders, slots, times)

    def release(self, slots: Ints) -> None:
        distinct, times = np.unique(slots, return_counts=True)
        self._holders[distinct] -= times
        freed = distinct[self._holders[distinct] == 0]
        self._stack[self.free : self.free + len(freed)] = freed[::-1]
        self.free += len(freed)

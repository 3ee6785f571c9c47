"""Bookkeeping for the key-value cache: one slot per distinct token, shared by reference count."""

import numpy as np

from outrider.types import Ints

SCRATCH = 0
"""Never handed out; the padding rows of a fixed-size batch write here."""


class Slots:
    def __init__(self, capacity: int) -> None:
        self.free = capacity
        # Low slots go first, so that the cache need not grow beyond what is in use.
        self._stack = np.arange(capacity, SCRATCH, -1)
        self._holders = np.zeros(capacity + 1, dtype=np.int32)

    def take(self, count: int) -> Ints:
        assert count <= self.free
        self.free -= count
        return self._stack[self.free : self.free + count][::-1].copy()

    def hold(self, slots: Ints) -> None:
        np.add.at(self._holders, slots, 1)

    def release(self, slots: Ints) -> None:
        """`slots` is one sequence's, and so holds no slot twice."""
        self._holders[slots] -= 1
        freed = slots[self._holders[slots] == 0]
        self._stack[self.free : self.free + len(freed)] = freed[::-1]
        self.free += len(freed)

"""The splits of the lab tasks.

A problem's split follows from its content, so pre-training can avoid the held-out problems.
"""

import random
import zlib
from collections.abc import Callable, Iterable
from typing import Any

SIZES = {"train": 4000, "validation": 400, "test": 1000}
BATCH = 64
"""The number of lessons in one step of pre-training."""
Row = dict[str, Any]


def split_of(numbers: Iterable[int], answer: int) -> str:
    """Return the split of a problem, which does not depend on the order of its numbers."""
    tenth = zlib.crc32(repr((sorted(numbers), answer)).encode()) % 10
    return {0: "validation", 1: "test"}.get(tenth, "train")


def fill(
    split: str, propose: Callable[[random.Random, int], Row | None], size: int | None = None
) -> list[Row]:
    """Collect a split's distinct problems from `propose(rng, index)`, which may return None."""
    rng = random.Random(split)
    rows: dict[tuple[int, ...], Row] = {}
    while len(rows) < (size or SIZES[split]):
        row = propose(rng, len(rows))
        if row and split_of(row["numbers"], row["answer"]) == split:
            rows.setdefault((*sorted(row["numbers"]), row["answer"]), row)
    return list(rows.values())

"""Carrying a wrong response's error class inside its reward.

verl gives an estimator the rewards and no text. The class therefore travels as a reward that is 0
for every purpose but this one: a hash of 23 bits, in the mantissa of a float32 near 1e-30.
"""

from zlib import crc32

import numpy as np

from outrider.types import Floats, Ints

SMALLEST, CLASSES = 2.0**-100, 2**23
NO_CLASS = -1


def wrong_score(error_class: str) -> float:
    """Return the reward 0 for a wrong response, marked with its error class for EDAS."""
    code = crc32(str(error_class).encode(errors="backslashreplace")) % CLASSES
    return SMALLEST * (1 + code / CLASSES)


def read_scores(scores: Floats) -> tuple[Floats, Ints]:
    """Return the rewards without their marks, and a number for each error class or NO_CLASS."""
    marked = (scores >= SMALLEST) & (scores < 2 * SMALLEST)
    classes = np.full(len(scores), NO_CLASS)
    classes[marked] = (scores[marked] / SMALLEST - 1) * CLASSES
    return np.where(marked, 0.0, scores), classes

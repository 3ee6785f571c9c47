"""Reading the arguments of the plain functions."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from outrider.errors import InputError
from outrider.types import Floats


def numbers(values: ArrayLike, name: str) -> Floats:
    """Return one group's values as floats. A table is refused, as its groups would be pooled."""
    array = np.asarray(values, dtype=float)
    if array.ndim != 1 or not len(array):
        raise InputError(
            f"`{name}` must hold one value for each rollout of one group, and has the shape "
            f"{array.shape}."
        )
    return array


def verdicts(correct: ArrayLike, size: int | None = None) -> NDArray[np.bool_]:
    """Return one group's verdicts as booleans. `size` is the number that there must be."""
    array = numbers(correct, "correct")
    if ((array != 0) & (array != 1)).any():
        raise InputError("`correct` must hold only True and False, or 1 and 0.")
    if size not in (None, len(array)):
        raise InputError(f"`correct` has {len(array)} values, for a group of {size}.")
    return array == 1

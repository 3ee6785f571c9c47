"""Comparing what a solution printed or returned with what a data set stores as text or JSON."""

from __future__ import annotations

import math
import re
from typing import Any


def same_output(printed: str, expected: str, tolerance: float, point_zero: bool = False) -> bool:
    """Compare word by word, with a numeric tolerance only where the expected word has a point.

    With `point_zero`, `5.0` is also right for `5`.
    """
    ours, theirs = expected.split(), printed.split()
    if ours == theirs or len(ours) != len(theirs):
        return ours == theirs
    try:
        return all(
            a == b
            or (point_zero and re.fullmatch(r"-?\d+\.0+", b) and b.partition(".")[0] == a)
            or ("." in a and math.isclose(float(a), float(b), rel_tol=tolerance, abs_tol=tolerance))
            for a, b in zip(ours, theirs)
        )
    except ValueError:
        return False


class Result:
    """What a call returned. It equals a stored result that differs only as JSON makes it differ."""

    def __init__(self, value: Any, tolerance: float) -> None:
        self.value, self.tolerance = value, tolerance

    def __eq__(self, expected: object) -> bool:
        return _same_value(self.value, expected, self.tolerance)


def _same_value(value: Any, expected: Any, tolerance: float) -> bool:
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if isinstance(expected, (list, tuple)):
        return (
            isinstance(value, (list, tuple))
            and len(value) == len(expected)
            and all(_same_value(*pair, tolerance) for pair in zip(value, expected))
        )
    if isinstance(expected, dict):
        if not isinstance(value, dict) or len(value) != len(expected):
            return False
        if value.keys() != expected.keys():  # JSON's keys are always text
            value = {str(key) if type(key) is int else key: item for key, item in value.items()}
        return value.keys() == expected.keys() and all(
            _same_value(value[key], item, tolerance) for key, item in expected.items()
        )
    if isinstance(expected, float) and type(value) in (int, float):
        if math.isnan(expected):
            return type(value) is float and math.isnan(value)
        # Two whole numbers do not differ by rounding, unless floats cannot hold them.
        whole = expected.is_integer() and abs(expected) < 2**53 and value % 1 == 0
        if not whole:
            return math.isclose(value, expected, rel_tol=tolerance, abs_tol=tolerance)
    return bool(value == expected)

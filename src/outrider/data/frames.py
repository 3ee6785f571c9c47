"""The rows of a pandas DataFrame, as the plain values that a file of them would hold."""

import sys
from datetime import date, time, timedelta
from typing import Any

import numpy as np

from outrider.errors import InputError


def is_frame(value: Any) -> bool:
    """Whether the value is a pandas DataFrame. It does not import pandas."""
    return isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def rows_of_frame(frame: Any) -> list[dict[str, Any]]:
    """Return the rows. A named index is a column too, and a missing value is None."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    if repeated := list(frame.columns[frame.columns.duplicated()]):
        raise InputError(f"The DataFrame has several columns named {repeated[0]}. Rename them.")
    return [{str(k): _plain(v) for k, v in row.items()} for row in frame.to_dict("records")]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_plain, value))
    if sys.modules["pandas"].isna(value) is True:
        return None
    if isinstance(value, date | time | timedelta):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value

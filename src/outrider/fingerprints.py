"""Short hashes that tell whether a stored result came from the same data and the same code."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash


def of_data(*values: Any) -> str:
    """Hash values by their JSON form."""
    return xxhash.xxh3_64_hexdigest(json.dumps(values, default=_as_json).encode())


def of_row(row: Mapping[Any, Any]) -> str:
    """Hash a row of a data set, ignoring the order of its columns and those that are None."""
    return of_data(sorted((str(name), cell) for name, cell in row.items() if cell is not None))


def of_files(paths: list[Path]) -> str:
    """Hash the contents of files, in the given order."""
    digest = xxhash.xxh3_64()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return value.tolist() if hasattr(value, "tolist") else re.sub(r" at 0x\w+", "", str(value))

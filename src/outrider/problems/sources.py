"""Rows from wherever the user keeps them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from outrider.errors import InputError, first_line
from outrider.problems.tasks import TASKS, find_task

Row = dict[str, Any]


class Table(NamedTuple):
    name: str
    rows: dict[int, Row]
    """By the number that a user would look for: the line of a JSONL file, else from 1."""


def read_source(source: Any, default_split: str) -> Table:
    if not isinstance(source, str):
        table = _from_memory(source)
    elif source.startswith("task:"):
        table = _from_task(source, default_split)
    else:
        table = _from_file(Path(source))
    if not table.rows:
        raise InputError(f"{table.name} holds no rows.")
    for number, row in table.rows.items():
        if not isinstance(row, Mapping):
            kind = type(row).__name__
            raise InputError(f"{table.name}, row {number}: expected named fields, found a {kind}.")
    return table


def _from_memory(rows: Any) -> Table:
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise InputError(
            f"Problems must be a file, a list of dicts or one split of a Dataset, "
            f"not a {type(rows).__name__}."
        )
    return Table("data", dict(enumerate(rows, 1)))


def _from_task(source: str, default_split: str) -> Table:
    name, split = find_task(source, default_split)
    return Table(f"task:{name}:{split}", dict(enumerate(TASKS[name].rows(split), 1)))


def _from_file(path: Path) -> Table:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give a .jsonl or .parquet file, or task:NAME.")
    readers = {".jsonl": _read_jsonl, ".parquet": _read_parquet}
    if path.suffix.lower() not in readers:
        raise InputError(f"{path}: problem files must end in .jsonl or .parquet.")
    try:
        return Table(str(path), dict(readers[path.suffix.lower()](path)))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}") from error


def _read_jsonl(path: Path) -> Iterator[tuple[int, Row]]:
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield number, json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(
                    f"{path}, line {number}, column {error.pos + 1}: {error.msg}. "
                    f"Each line must be one whole JSON object."
                ) from error


def _read_parquet(path: Path) -> Iterator[tuple[int, Row]]:
    import pyarrow.parquet

    return enumerate(pyarrow.parquet.read_table(path).to_pylist(), 1)

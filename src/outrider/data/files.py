"""Reading rows from JSON, JSON Lines, Parquet, CSV and TSV files, which may be gzipped.

Rows are keyed by the number that a user would look for: the line, the sheet's row, or the position
from 1.
"""

import csv
import gzip
import io
import re
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import from_json

from outrider.errors import InputError, first_line

Row = dict[str, Any]
Rows = dict[int, Row]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
MOST_TITLE_ROWS = 20
MOST_EXPANSION, ALWAYS_UNPACKED = 100, 256 << 20
"""Past ALWAYS_UNPACKED bytes, a .gz file may expand by at most MOST_EXPANSION times.

Ordinary text expands by 3 to 20 times.
"""
DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
KEPT_AS_TEXT = re.compile(r'="(.*)"|\'([-+=\d][^\']*)', re.S)


def format_of(path: Path) -> str:
    """Return a file's suffix in lower case, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, split: str, known_columns: Collection[str]) -> Rows:
    """Read a file's rows.

    `known_columns` are the lower-case names that tell a sheet's header from a title above it, and a
    JSON row from an object that holds rows.
    """
    if (suffix := format_of(path)) not in SUFFIXES:
        advice = "Save the sheet as CSV UTF-8." if suffix in (".xlsx", ".xls", ".ods") else ""
        raise InputError(f"{path}: the formats are {', '.join(SUFFIXES)}. {advice}".strip())
    try:
        with _opened(path) as file:
            if suffix == ".parquet":
                import pyarrow.parquet

                table = pyarrow.parquet.read_table(pyarrow.BufferReader(file.read()))
                return dict(enumerate(table.to_pylist(), 1))
            if suffix in (".csv", ".tsv"):
                limit = csv.field_size_limit(sys.maxsize)
                try:
                    return _sheet(path, file.read().decode("utf-8-sig"), known_columns)
                finally:
                    csv.field_size_limit(limit)
            return _json(path, io.TextIOWrapper(file, "utf-8-sig"), split, known_columns)
    except UnicodeDecodeError as error:
        with _opened(path) as file:
            faulty = (
                n for n, text in enumerate(file, 1) if text.decode(errors="ignore").encode() != text
            )
            line = next(faulty, 1)
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from error
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}") from error


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        yield io.BufferedReader(_Unpacked(file), 1 << 20) if path.suffix.lower() == ".gz" else file


class _Unpacked(io.RawIOBase):
    """A stream of a gzip file's content, which fails if the content expands past the limit."""

    def __init__(self, packed: BinaryIO) -> None:
        self.packed, self.content = packed, gzip.GzipFile(fileobj=packed)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.content.tell() > max(ALWAYS_UNPACKED, MOST_EXPANSION * self.packed.tell()):
            raise ValueError(
                f"it unpacks to over {ALWAYS_UNPACKED >> 20} MB and over {MOST_EXPANSION} times "
                f"its size, which is the limit. If it does hold problems, unpack it first."
            )
        return self.content.readinto(buffer)


def _json(path: Path, file: io.TextIOWrapper, split: str, known_columns: Collection[str]) -> Rows:
    """Read JSON or JSON Lines. The content decides which, since the suffix is often wrong."""
    head: list[str] = []
    filled: list[str] = []
    while len(filled) < 2 and (line := file.readline()):
        head.append(line)
        if not line.isspace():
            filled.append(line)
    if len(filled) == 2 and _is_object(filled[0]):
        return _json_lines(path, chain(head, file))  # streamed, to save memory
    text = "".join([*head, file.read()])
    try:
        return _document(path, from_json(text), split, known_columns)
    except ValueError as error:
        if re.match(r"\s*(?:\[|\{\s*\n)", text):
            raise InputError(f"{path} is not valid JSON: {error}.") from error
    return _json_lines(path, text.split("\n"))


def _is_object(line: str) -> bool:
    try:
        return isinstance(from_json(line), dict)
    except ValueError:
        return False


def _json_lines(path: Path, lines: Iterable[str]) -> Rows:
    rows = {}
    for number, line in enumerate(lines, 1):
        try:
            if line and not line.isspace():
                rows[number] = from_json(line)
        except ValueError as error:
            fault = str(error).partition(" at line")[0]
            raise InputError(
                f"{path}, line {number}: {fault}. Each line must be one whole JSON object."
            ) from error
    return rows


def _document(path: Path, value: Any, split: str, known_columns: Collection[str]) -> Rows:
    """Find the rows in a JSON document: a list, one row, columns, named lists or rows by id."""
    if not isinstance(value, dict):
        return dict(enumerate(value if isinstance(value, list) else [value], 1))
    # `test` is the name of a split as well as of a column, so it does not mark a row.
    if any(key.lower() in known_columns for key in value.keys() - {"test"}):
        if not all(isinstance(v, dict) and "0" in v for v in value.values()):
            return {1: value}
        # By default pandas writes each column as an object keyed by row label.
        labels = next(iter(value.values()))
        return dict(enumerate(({k: v.get(i) for k, v in value.items()} for i in labels), 1))
    lists = [
        key for key, v in value.items() if isinstance(v, list) and v and isinstance(v[0], dict)
    ]
    if len(lists) > 1 and split not in lists:
        raise InputError(f"{path} holds several lists of rows: {', '.join(lists)}. Keep one.")
    if lists:
        return dict(enumerate(value[split if split in lists else lists[0]], 1))
    by_id = value and all(isinstance(row, dict) for row in value.values())
    return dict(enumerate(value.values() if by_id else [value], 1))


def _sheet(path: Path, text: str, known_columns: Collection[str]) -> Rows:
    """Read a CSV or TSV file. Every cell stays text, so 025 and 1/2 are what the user typed."""
    delimiter, header_row = _header(path, text, known_columns)
    records = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    rows: Rows = {}
    number, escapes = 0, '="' in text or "'" in text
    try:
        for number, cells in enumerate(records, 1):
            if number == header_row:
                names = [cell.strip() for cell in cells]
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise InputError(f"{path} has two columns named {twice[0]}.")
            elif number > header_row and "".join(cells).strip():
                if "".join(cells[len(names) :]).strip():
                    raise InputError(
                        f"{path}, row {number}: {len(cells)} cells under {len(names)} headings. "
                        f"Put quotes around a cell that holds {delimiter!r}."
                    )
                if delimiter == ";":
                    _refuse_decimal_commas(path, number, names, cells, known_columns)
                row = dict(zip(names, map(_as_typed, cells) if escapes else cells, strict=False))
                repeats_header = cells[0] == names[0] and list(row) == list(row.values())
                if not repeats_header:
                    rows[number] = row
    except csv.Error as error:
        raise InputError(f"{path}, row {number + 1}: a quote is misplaced ({error}).") from error
    return rows


def _header(path: Path, text: str, known_columns: Collection[str]) -> tuple[str, int]:
    """Return the delimiter and the number of the header row.

    The header is the row with the most known column names, or else the first that is not empty.
    """
    candidates = []
    for delimiter in ",;\t" if format_of(path) == ".csv" else "\t":
        records = csv.reader(io.StringIO(text[: 1 << 16], newline=""), delimiter=delimiter)
        for number, cells in enumerate(islice(records, MOST_TITLE_ROWS), 1):
            if filled := {cell.strip().lower() for cell in cells} - {""}:
                known = sum(name in known_columns for name in filled)
                candidates.append((known, -number, len(filled), delimiter))
    _, number, _, delimiter = max(candidates, default=(0, -1, 0, ","), key=lambda c: c[:3])
    return delimiter, -number


def _as_typed(cell: str) -> str:
    """Remove the escape (`="..."` or a leading `'`) that keeps a spreadsheet's cell as text."""
    escaped = cell[:1] in "='" and KEPT_AS_TEXT.fullmatch(cell)
    return (escaped[1] or escaped[2] or "") if escaped else cell


def _refuse_decimal_commas(
    path: Path, number: int, names: list[str], cells: list[str], known_columns: Collection[str]
) -> None:
    for name, cell in zip(names, cells, strict=False):
        if DECIMAL_COMMA.fullmatch(cell.strip()) and name.lower() in known_columns:
            raise InputError(
                f"{path}, row {number}: among semicolons, {cell} may have a decimal comma or be a "
                f"list. Write {cell.replace(',', '.')} or {cell.replace(',', ', ')}."
            )

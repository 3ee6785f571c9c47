"""Loading data sources into distinct problems, with a record of every row that was left out."""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from outrider.config.grading import GradingConfig
from outrider.data import code_tasks, columns, splits
from outrider.data.column_mapping import ColumnMapping, RawExample
from outrider.data.columns import is_ignored
from outrider.data.references import labels_in
from outrider.data.sources import Table, read_source
from outrider.errors import InputError
from outrider.rewards.notation import canonical, plainly_equal, tidy

ROWS_NAMED = 8
Notes = dict[tuple[str, str], list[int]]
"""Row numbers, by source and reason."""


@dataclass
class LoadedDataset:
    """The examples of one or more tables, and the rows that were left out or flagged.

    `mappings` holds the column mapping of each table, and `items` the examples that were kept.
    """

    name: str
    mappings: list[ColumnMapping]
    items: list[RawExample] = field(default_factory=list)
    left_out: Notes = field(default_factory=lambda: defaultdict(list))
    flagged: Notes = field(default_factory=lambda: defaultdict(list))

    def leave_out(self, example: RawExample, reason: str) -> None:
        """Record why an example was left out. This does not remove it from `items`."""
        self.left_out[example.source, reason].append(example.number)

    def notes(self, most: int = ROWS_NAMED, verb: str = "left out") -> list[str]:
        """Return a sentence for each source and reason, naming up to `most` of its rows."""
        return [
            f"{source}: {action} {len(rows)} {'row' if len(rows) == 1 else 'rows'} {reason} "
            f"({row_list(rows, most)})."
            for action, notes in ((verb, self.left_out), ("flagged", self.flagged))
            for (source, reason), rows in notes.items()
        ]

    def caveats(self) -> list[str]:
        """Return sentences for a report: how many rows it omits, or counts despite a flag."""
        counts = Counter[tuple[str, str]]()
        for action, notes in ("left out", self.left_out), ("flagged, and counted", self.flagged):
            for (_, reason), rows in notes.items():
                counts[action, reason] += len(rows)
        return [
            f"{count:,} {'row was' if count == 1 else 'rows were'} {action}: those {reason}."
            for (action, reason), count in counts.items()
        ]

    def require_examples(self) -> None:
        """Raise InputError, with the reasons, if no example is left."""
        if not self.items:
            raise InputError(" ".join(["No problem is left.", *self.notes()]))


def row_list(rows: list[int], most: int) -> str:
    """Format the first `most` row numbers, with an ellipsis if there are more."""
    listed = ", ".join(map(str, rows[:most]))
    return f"{listed}, ..." if len(rows) > most else listed


@contextmanager
def bulk_allocation() -> Iterator[None]:
    """Pause the cyclic garbage collector.

    Rows hold no reference cycles, and looking for some would double the time to load a large file.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def read_tables(
    sources: Sequence[Any], split: str, config: GradingConfig, *also: str | None
) -> list[Table]:
    """Read the sources into tables. `also` names further columns that a header may hold."""
    named = (config.prompt_column, config.answer_column, config.tests_column, *also)
    known = columns.KNOWN | {name.lower() for name in named if name}
    with bulk_allocation():
        return [table for source in sources for table in read_source(source, split, config, known)]


def read_split(sources: Sequence[Any], split: str, config: GradingConfig) -> list[Table]:
    """Read the sources into tables, without the rows whose `split` column names another split."""
    return [_rows_of_split(table, split, config) for table in read_tables(sources, split, config)]


def _rows_of_split(table: Table, split: str, config: GradingConfig) -> Table:
    apart = getattr(config, "split_by", None) if split == "test" else None
    for column in columns.matching(table, splits.SPLIT_COLUMNS):
        if column == apart or is_ignored(column, config):
            continue
        labels = {n: str(columns.cell(row, column) or "") for n, row in table.rows.items()}
        distinct = sorted(set(labels.values()))
        if distinct == ["", "train"]:
            continue
        advice = f"Keep the rows to use, or take them all with --ignore-columns {column}."
        chosen = set(splits.choose(f"The column {column} of {table.name}", distinct, split, advice))
        others = defaultdict(list, table.other_splits)
        for number, label in labels.items():
            if label not in chosen:
                others[f"whose {column} is {label}"].append(number)
        rows = {number: row for number, row in table.rows.items() if labels[number] in chosen}
        table = replace(table, rows=rows, other_splits=others)
    return table


def read_training(sources: Sequence[Any], config: GradingConfig) -> LoadedDataset:
    """Load all training sources as one dataset.

    Code tasks whose reward cannot be trusted are left out, unless --code.keep-flagged is set.
    """
    tables = read_split(sources, "train", config)
    return read_problems("data", tables, config, config.code.keep_flagged)


def read_problems(
    name: str, tables: list[Table], config: GradingConfig, keep_flagged: bool = True
) -> LoadedDataset:
    """Turn tables into a dataset of distinct examples.

    Code tasks with doubtful tests are flagged, or left out if `keep_flagged` is false.
    """
    with bulk_allocation():
        dataset = LoadedDataset(name, [ColumnMapping(table, config) for table in tables])
        # An environment may make a new task of a row at each reset, so repeated rows count.
        by_row = config.reward != [config.built_in]
        for example in _read(dataset) if config.has_environment else _distinct(dataset, by_row):
            doubts = (
                code_tasks.doubts(example.checks, example.text) if example.domain == "code" else ()
            )
            if doubts and not keep_flagged:
                dataset.leave_out(example, f"{doubts[0]}, which --code.keep-flagged would keep")
                continue
            dataset.items.append(example)
            for doubt in doubts:
                dataset.flagged[example.source, doubt].append(example.number)
    return dataset


def _read(dataset: LoadedDataset) -> Iterator[RawExample]:
    """Yield the example of every row that has one, and record why the others are left out."""
    for mapping in dataset.mappings:
        for reason, numbers in mapping.table.other_splits.items():
            dataset.left_out[mapping.table.name, reason] += numbers
        for number, row in mapping.table.rows.items():
            example = mapping.read(number, row)
            if isinstance(example, str):
                dataset.left_out[mapping.table.name, example].append(number)
            else:
                yield example


def _distinct(dataset: LoadedDataset, by_row: bool) -> list[RawExample]:
    """Read every row, and return the examples without duplicates.

    Examples with the same prompt and different answers are all left out. With `by_row`, examples
    that differ in any column count as distinct.
    """
    first: dict[str, RawExample] = {}
    copies: dict[str, list[RawExample]] = defaultdict(list)
    for example in _read(dataset):
        text = example.prompt if isinstance(example.prompt, str) else repr(example.prompt)
        identity = " ".join(text.split())
        if first.setdefault(identity, example) is not example:
            copies[identity].append(example)
    for identity, others in copies.items():
        original = first[identity]
        if original.domain != "own" and not all(
            _same_answer(original.answer, o.answer) for o in others
        ):
            for example in first.pop(identity), *others:
                dataset.leave_out(example, "with one prompt and different answers")
            continue
        for example in others:
            # Code tasks with the same prompt may have different tests, and a user's reward may
            # read any column.
            apart = (by_row or example.domain == "code") and example.columns != original.columns
            if (
                not apart
                or first.setdefault(f"{identity}\0{example.columns}", example) is not example
            ):
                dataset.leave_out(example, "repeating an earlier one")
    for rows in dataset.left_out.values():
        rows.sort()
    return list(first.values())


def _same_answer(a: str | None, b: str | None) -> bool:
    if a and b and labels_in(a) and labels_in(b) and labels_in(a) != labels_in(b):
        return False
    if a is None or b is None or canonical(a) == canonical(b):
        return (a is None) == (b is None)
    return bool(plainly_equal(tidy(a), tidy(b)) or plainly_equal(tidy(b), tidy(a)))

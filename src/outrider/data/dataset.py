"""Sources, read into distinct problems, with an account of every row that was left out."""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from outrider.config.grading import GradingConfig
from outrider.data import code_tasks, columns, splits
from outrider.data.column_mapping import ColumnMapping, RawExample, is_ignored
from outrider.data.sources import Table, read_source
from outrider.errors import InputError
from outrider.rewards.notation import canonical, plainly_equal, tidy

ROWS_NAMED = 8
Notes = dict[tuple[str, str], list[int]]
"""Row numbers, by source and reason."""


@dataclass
class LoadedDataset:
    name: str
    layouts: list[ColumnMapping]
    items: list[RawExample] = field(default_factory=list)
    left_out: Notes = field(default_factory=lambda: defaultdict(list))
    flagged: Notes = field(default_factory=lambda: defaultdict(list))

    def leave_out(self, item: RawExample, reason: str) -> None:
        self.left_out[item.source, reason].append(item.number)

    def notes(self, most: int = ROWS_NAMED, verb: str = "left out") -> list[str]:
        return [
            f"{source}: {done} {len(rows)} {'row' if len(rows) == 1 else 'rows'} {reason} "
            f"({row_list(rows, most)})."
            for done, notes in ((verb, self.left_out), ("flagged", self.flagged))
            for (source, reason), rows in notes.items()
        ]

    def caveats(self) -> list[str]:
        """What a result on these problems leaves out, or counts although it is in doubt."""
        counts = Counter[tuple[str, str]]()
        for done, notes in ("left out", self.left_out), ("flagged, and counted", self.flagged):
            for (_, reason), rows in notes.items():
                counts[done, reason] += len(rows)
        return [
            f"{count:,} {'row was' if count == 1 else 'rows were'} {done}: those {reason}."
            for (done, reason), count in counts.items()
        ]

    def require_items(self) -> None:
        if not self.items:
            raise InputError(" ".join(["No problem is left.", *self.notes()]))


def row_list(rows: list[int], most: int) -> str:
    return ", ".join(map(str, rows[:most])) + ", ..." * (len(rows) > most)


@contextmanager
def bulk_allocation() -> Iterator[None]:
    """Rows hold no cycles, and looking for some would double the time of a large file."""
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
    named = (config.prompt_column, config.answer_column, config.tests_column, *also)
    known = columns.KNOWN | {name.lower() for name in named if name}
    with bulk_allocation():
        return [table for source in sources for table in read_source(source, split, config, known)]


def read_split(sources: Sequence[Any], split: str, config: GradingConfig) -> list[Table]:
    """Without the rows whose `split` column names another."""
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
    """All sources as one, without the tasks whose reward cannot be trusted."""
    tables = read_split(sources, "train", config)
    return read_problems("data", tables, config, config.code.keep_flagged)


def read_problems(
    name: str, tables: list[Table], config: GradingConfig, keep_flagged: bool = True
) -> LoadedDataset:
    with bulk_allocation():
        reading = LoadedDataset(name, [ColumnMapping(table, config) for table in tables])
        for item in _distinct(reading, by_row=config.reward != [config.built_in]):
            doubts = code_tasks.doubts(item.checks, item.text) if item.domain == "code" else ()
            if doubts and not keep_flagged:
                reading.leave_out(item, f"{doubts[0]}, which --code.keep-flagged would keep")
                continue
            reading.items.append(item)
            for doubt in doubts:
                reading.flagged[item.source, doubt].append(item.number)
    return reading


def _distinct(reading: LoadedDataset, by_row: bool) -> list[RawExample]:
    first: dict[str, RawExample] = {}
    copies: dict[str, list[RawExample]] = defaultdict(list)
    for layout in reading.layouts:
        for reason, numbers in layout.table.other_splits.items():
            reading.left_out[layout.table.name, reason] += numbers
        for number, row in layout.table.rows.items():
            item = layout.read(number, row)
            if isinstance(item, str):
                reading.left_out[layout.table.name, item].append(number)
                continue
            text = item.prompt if isinstance(item.prompt, str) else repr(item.prompt)
            identity = " ".join(text.split())
            if first.setdefault(identity, item) is not item:
                copies[identity].append(item)
    for identity, others in copies.items():
        original = first[identity]
        if original.domain != "own" and not all(_agree(original.answer, o.answer) for o in others):
            for item in first.pop(identity), *others:
                reading.leave_out(item, "with one prompt and different answers")
            continue
        for item in others:
            # Tasks with one text may have other tests, and a user's reward may read any column.
            apart = (by_row or item.domain == "code") and item.columns != original.columns
            if not apart or first.setdefault(f"{identity}\0{item.columns}", item) is not item:
                reading.leave_out(item, "repeating an earlier one")
    for rows in reading.left_out.values():
        rows.sort()
    return list(first.values())


def _agree(a: str | None, b: str | None) -> bool:
    if a is None or b is None or canonical(a) == canonical(b):
        return (a is None) == (b is None)
    return bool(plainly_equal(tidy(a), tidy(b)) or plainly_equal(tidy(b), tidy(a)))

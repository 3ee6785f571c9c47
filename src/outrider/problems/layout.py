"""Which columns hold the prompt and the reference answer, and what those are in a row."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from outrider.errors import InputError, did_you_mean
from outrider.problems.sources import Row, Table
from outrider.types import Messages
from outrider.verifiers.final_answer import boxes

PROMPT_COLUMNS = ("prompt", "problem", "question", "input")
ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "ground_truth", "final_answer", "target")
SOLUTION_COLUMNS = ("solution",)
"""Read only where there is no answer column."""
PLACEHOLDERS = ("", "n/a", "nan", "null")


def find_prompt_column(table: Table, named: str | None) -> str:
    column = _find(table, named, PROMPT_COLUMNS, "--prompt-column")
    if column is None:
        raise _missing(table, "prompt", "Name it with --prompt-column.")
    return column


def find_answer_column(table: Table, named: str | None, required: bool) -> str | None:
    column = _find(table, named, ANSWER_COLUMNS, "--answer-column", unambiguous=required)
    column = column or _find(table, None, SOLUTION_COLUMNS, "--answer-column")
    if column is None and required:
        raise _missing(table, "answer", "Name it with --answer-column, or give a --reward.")
    return column


def prompt_of(row: Row, column: str) -> str | Messages | None:
    value = _cell(row, column)
    if isinstance(value, str):
        return value if value.strip() else None
    is_chat = isinstance(value, list) and all(
        isinstance(message, dict) and "role" in message and isinstance(message.get("content"), str)
        for message in value
    )
    return value if is_chat and value else None


def answer_of(row: Row, column: str) -> str | None:
    value = _cell(row, column)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, float):
        # 15 digits are all that a float holds; beyond them is noise like 0.30000000000000004.
        return f"{Decimal(f'{value:.15g}'):f}" if math.isfinite(value) else None
    if not isinstance(value, str | int | Decimal):
        return None
    text = str(value)
    if found := boxes(text):
        text = found[-1].content
    elif "####" in text:
        text = text.rpartition("####")[2]
    elif column.lower() in SOLUTION_COLUMNS and len(text.split()) > 8:
        return None  # a worked solution that does not mark its result
    return None if text.strip().lower() in PLACEHOLDERS else text.strip()


def _cell(row: Row, column: str) -> Any:
    if column in row:
        return row[column]
    value: Any = row
    for key in column.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _columns(table: Table) -> list[str]:
    names: dict[str, None] = {}
    for row in table.rows.values():
        for name, value in row.items():
            names[name] = None
            if isinstance(value, Mapping):
                names.update(dict.fromkeys(f"{name}.{inner}" for inner in value))
    return list(names)


def _find(
    table: Table, named: str | None, usual: tuple[str, ...], flag: str, unambiguous: bool = True
) -> str | None:
    columns = _columns(table)
    if named:
        if named not in columns:
            raise _missing(table, named, did_you_mean(named, columns).strip())
        return named
    found = [column for name in usual for column in columns if column.strip().lower() == name]
    # verl's layout is definite, whatever other columns came along from its source.
    if "reward_model.ground_truth" in columns or not unambiguous:
        found = found[:1]
    read = prompt_of if usual is PROMPT_COLUMNS else answer_of
    for other in found[1:]:
        for number, row in table.rows.items():
            if read(row, other) not in (None, read(row, found[0])):
                raise InputError(
                    f"{table.name} has both {found[0]} and {other}, and they differ in row "
                    f"{number}. Choose one with {flag}."
                )
    return found[0] if found else None


def _missing(table: Table, what: str, advice: str) -> InputError:
    columns = ", ".join(_columns(table))
    return InputError(f"{table.name} has no {what} column; it has {columns}. {advice}".strip())

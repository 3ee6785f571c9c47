"""Rows of the Countdown game in TinyZero's layouts: some numbers, and a target to make of them."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

from outrider.data import columns
from outrider.data.columns import cell, structured
from outrider.data.files import Row
from outrider.data.sources import Table

ROWS_TO_DETECT = 100
ASKS_FOR_AN_EQUATION = re.compile(r"equation|expression|countdown|\bonce\b", re.I)
PROMPT = (
    "Using each of the numbers {numbers} exactly once, with +, -, * and /, write an expression "
    "that equals {target}. Write the expression between <answer> and </answer>."
)
"""The prompt for a table that has none."""


def puzzle_of(row: Row) -> tuple[tuple[int, ...], int] | None:
    """Return the row's numbers and its target, or None."""
    for holder in structured(cell(row, "reward_model.ground_truth")), row:
        if isinstance(holder, Mapping):
            numbers = structured(holder.get("nums", holder.get("numbers")))
            values: list[Any] = (
                [*numbers, holder.get("target")] if isinstance(numbers, list) else []
            )
            if len(values) > 2 and all(re.fullmatch(r"-?\d{1,18}", str(v)) for v in values):
                return tuple(map(int, values[:-1])), int(values[-1])
    return None


def is_countdown(table: Table, prompt: str | None) -> bool:
    """Return whether the table holds such puzzles. `prompt` names its prompt column, if any.

    A `target` beside `numbers` may be an ordinary answer, so a prompt must ask for the puzzle.
    """
    for row in islice(table.rows.values(), ROWS_TO_DETECT):
        if not (puzzle := puzzle_of(row)):
            return False
        if isinstance(structured(cell(row, "reward_model.ground_truth")), Mapping):
            continue
        text = str(cell(row, prompt)) if prompt else ""
        shown = {str(abs(number)) for number in (*puzzle[0], puzzle[1])}
        asks = shown <= set(re.findall(r"\d+", text)) and ASKS_FOR_AN_EQUATION.search(text)
        if (prompt and not asks) or columns.find(table, columns.ANSWER) != "target":
            return False
    return True

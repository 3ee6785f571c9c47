"""The column names that common datasets use, and how a column is found and read."""

import ast
import json
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from outrider.config.grading import GradingConfig
from outrider.data.files import Row
from outrider.data.sources import Table
from outrider.errors import InputError, did_you_mean

# Column names in order of preference. A tier is used only if no earlier one matches, and two
# columns of the same tier that disagree are ambiguous.
Tiers = Sequence[Sequence[str]]
PROMPT: Tiers = (
    ("prompt", "problem", "question", "input", "query"),
    ("messages", "instruction", "description", "problem_statement", "text"),
    ("conversations", "conversation"),
    ("question_content",),
)
CHATS = ("messages", "conversations", "conversation")
"""The prompt columns that hold a whole conversation, which may end in its solution."""
CONTEXT: Tiers = (("body", "context", "passage", "instruction"),)
ANSWER: Tiers = (
    ("reward_model.ground_truth",),
    ("answer", "ground_truth", "final_answer", "target", "expected_answer", "correct_answer"),
    ("answerkey", "answer_key", "answer_index", "answers", "gold", "gold_answer", "gt", "gts"),
    (
        *("ref_answer", "reference_answer", "gt_answer", "ground_truth_answer", "groundtruth"),
        *("golden_answer", "true_answer", "right_answer", "target_answer", "short_answer"),
        *("standard_answer", "ref_ans", "gt_ans", "gold_ans", "final_ans", "ans", "gold_label"),
        *("ref_answers", "reference_answers", "gold_answers", "golden_answers"),
    ),
    ("label", "reference"),
    ("solution",),
)
OPTIONS: Tiers = (("options", "choices"),)
TESTS = (
    *("test", "tests", "test_list", "test_code", "test_cases", "unit_tests", "input_output"),
    *("public_tests", "private_tests", "generated_tests", "reward_model.ground_truth"),
    *("public_test_cases", "private_test_cases"),
)
RESPONSE: Tiers = (
    ("response", "responses", "completion", "completions", "output", "outputs"),
    ("generation", "generations", "generated_text", "model_output", "prediction", "solution"),
)
KNOWN = {
    name for tiers in (PROMPT, ANSWER, OPTIONS, RESPONSE, [TESTS]) for t in tiers for name in t
}


def cell(row: Row, column: str) -> Any:
    """Return a row's value in a column, or None. A dotted name reaches into nested fields."""
    if column in row:
        return row[column]
    value: Any = row
    for key in column.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def structured(value: Any) -> Any:
    """Parse a list or dict that was stored as text. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for parse in json.loads, ast.literal_eval:
            try:
                with warnings.catch_warnings(action="ignore"):
                    return parse(value)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def is_blank(value: Any) -> bool:
    """Return whether a cell is null, NaN or white space, or a container of nothing else."""
    if isinstance(value, list | tuple | Mapping):
        return all(map(is_blank, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, str):
        return not value.strip()
    return math.isnan(value) if isinstance(value, float) else value is None


def is_ignored(column: str, config: GradingConfig) -> bool:
    """Return whether --ignore-columns names the column."""
    return column.strip().lower() in (name.lower() for name in config.ignore_columns)


def plain(column: str) -> str:
    """Return a column's name in lower case, with underscores for spaces."""
    return column.strip().lower().replace(" ", "_")


def matching(table: Table, names: Sequence[str]) -> list[str]:
    """Return the columns with the given names, ignoring case and reading spaces as underscores."""
    normalised = {column: plain(column) for column in table.columns}
    return [column for name in names for column in table.columns if normalised[column] == name]


def find(
    table: Table,
    tiers: Tiers,
    named: str | None = None,
    flag: str | None = None,
    read: Callable[[Any], Any] = lambda value: value,
) -> str | None:
    """Return the `named` column, or else the first match in the earliest tier, or None.

    If `flag` is given, all matches in that tier must agree on the values that `read` returns.
    Otherwise an InputError asks the user to choose a column with that flag.
    """
    if named:
        if named not in table.columns:
            raise missing(table, named, did_you_mean(named, table.columns).strip())
        return named
    found = next(filter(None, (matching(table, names) for names in tiers)), [])
    for other in found[1:] if flag else []:
        for number, row in table.rows.items():
            first, second = cell(row, found[0]), cell(row, other)
            if first != second and read(second) not in (None, read(first)):
                raise InputError(
                    f"{table.name} has both {found[0]} and {other}, and they differ in row "
                    f"{number}. Choose one with {flag}."
                )
    return found[0] if found else None


def missing(table: Table, what: str, advice: str) -> InputError:
    """Return the error for a missing column, which lists the columns that the table has."""
    columns = ", ".join(table.columns)
    return InputError(f"{table.name} has no {what} column; it has {columns:.500}. {advice}".strip())

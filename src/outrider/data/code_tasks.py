"""Reading a code task's tests from the column formats that common datasets use."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from outrider.data.columns import TESTS, cell, matching, structured
from outrider.data.files import Row
from outrider.data.sources import Table
from outrider.rewards.code_tests import CodeTests, python_tests, stdin_tests

INTERACTIVE = re.compile(r"\bis an interactive (?:problem|task)|^\W*Interaction\W*$", re.I | re.M)
SEVERAL_OUTPUTS = re.compile(
    r"\b(?:print|output|return|find|choose|construct) any (?:of them|one of|such|valid|possible)"
    r"|\b(?:several|multiple|many|more than one)\b[^.]{0,80}\b(?:print|output|choose|return) any\b"
    r"|\b(?:print|output)\b[^.]{0,60}\bin any order"
    r"|\bany (?:valid|correct|of them|such)\b[^.]{0,30}\baccepted",
    re.I,
)
NO_HIDDEN_TEST = "with no hidden test"
SOLUTIONS = ("code", "canonical_solution", "solution")


def test_columns(table: Table, named: str | None) -> list[str]:
    """Return the columns that hold tests: the `named` one, or else those that are detected."""

    def holds_tests(column: str) -> bool:
        values = (cell(row, column) for row in islice(table.rows.values(), 50))
        return any(any(_tests_in_cell(value)) for value in values)

    return [named] if named else list(filter(holds_tests, matching(table, TESTS)))


def code_task(row: Row, columns: list[str], prompt: str) -> tuple[CodeTests, str] | None:
    """Return a row's tests and the text to append to its prompt, or None if it has no tests.

    The appended text is what the prompt lacks for the task to be solvable: starter code, a sample
    test, or the names to define.
    """
    fields = {str(name).lower(): value for name, value in row.items()}
    contents = [_tests_in_cell(cell(row, column)) for column in columns]
    statements = [statement for found, _ in contents for statement in found]
    starter = fields.get("starter_code") or ""
    addition = f"\n```python\n{starter.rstrip()}\n```" if starter.strip() not in prompt else ""
    if not statements:
        pairs = [pair for _, found in contents for pair in found]
        return (stdin_tests(pairs, prompt), addition) if pairs else None

    setups = (structured(fields.get(name)) or "" for name in ("test_imports", "test_setup_code"))
    setup = "\n".join(each if isinstance(each, str) else "\n".join(each) for each in setups)
    solution = next((fields[name] for name in SOLUTIONS if isinstance(fields.get(name), str)), "")
    source = "\n".join([setup, *statements])
    if "class Solution" in starter:
        source = re.sub(r"^assert (?=\w+\(\*)", "assert Solution().", source, flags=re.M)
    tests = python_tests(source.lstrip("\n"), prompt, fields.get("entry_point") or "", "", solution)
    if tests and not all(
        re.search(rf"\b{name}\s*[(:]|`{name}`", prompt + addition) for name in tests.names
    ):
        if len(statements) > 1:
            addition += f"\nIt must pass this test, and others like it:\n{statements[0]}"
            tests = replace(tests, visible=tests.visible | {0})
        elif not all(name in prompt + addition for name in tests.names):
            addition += f"\nDefine {', '.join(f'`{name}`' for name in tests.names)}."
    return (tests, addition) if tests else None


def doubts(tests: CodeTests, prompt: str) -> list[str]:
    """Return the reasons why the tests may reward wrong code or punish right code."""
    found = {
        "that are interactive": tests.kind == "stdin" and INTERACTIVE.search(prompt),
        "with several valid outputs": tests.kind == "stdin" and SEVERAL_OUTPUTS.search(prompt),
        NO_HIDDEN_TEST: len(tests.visible) == tests.count,
    }
    return [reason for reason, applies in found.items() if applies]


def _tests_in_cell(value: Any) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the Python test statements and the (input, output) pairs that a cell holds."""
    value = structured(value)
    if isinstance(value, str):
        return [value] if re.search(r"\bassert|\bdef (?:check|test)", value) else [], []
    if isinstance(value, Mapping):
        given, expected = (value.get(key + "s", value.get(key)) for key in ("input", "output"))
        expected = value.get("expected_output") if expected is None else expected
        if not isinstance(given, list):
            given, expected = [given], [expected]
        if not isinstance(expected, list) or len(given) != len(expected) or None in given:
            return [], []
        pairs = list(zip(given, expected, strict=True))
        if name := value.get("fn_name"):
            return [_call_test(name, *pair) for pair in pairs], []
        return [], [(_lines(a), _lines(b)) for a, b in pairs if b is not None]
    statements, pairs = [], []
    if isinstance(value, list):
        for more_statements, more_pairs in map(_tests_in_cell, value):
            statements += more_statements
            pairs += more_pairs
    return statements, pairs


def _call_test(name: str, arguments: Any, result: Any) -> str:
    accepted = [result]
    # APPS and TACO wrap only some of their results in a list, so both forms are accepted.
    if isinstance(result, list) and len(result) == 1:
        accepted.append(result[0])
    return f"assert {name}(*{arguments!r}) in {accepted!r}"


def _lines(value: Any) -> str:
    return "\n".join(map(str, value)) + "\n" if isinstance(value, list) else str(value)

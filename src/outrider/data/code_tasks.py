"""Reading a code task's tests from the column formats that common datasets use."""

import json
import keyword
import math
import re
from dataclasses import replace
from itertools import islice
from typing import Any

from outrider.data.columns import TESTS, cell, matching, structured
from outrider.data.files import Row
from outrider.data.sources import Table
from outrider.data.stored_tests import Call, StoredTests, UnreadableTests, function_name
from outrider.rewards.code_tests import CodeTests, call_tolerance, python_tests, stdin_tests

INTERACTIVE = re.compile(r"\bis an interactive (?:problem|task)|^\W*Interaction\W*$", re.I | re.M)
SEVERAL_OUTPUTS = re.compile(
    r"\b(?:print|output|return|find|choose|construct) any (?:of them|one of|such|valid|possible)"
    r"|\b(?:several|multiple|many|more than one)\b[^.]{0,80}\b(?:print|output|choose|return) any\b"
    r"|\b(?:print|output)\b[^.]{0,60}\bin any order"
    r"|\bany (?:valid|correct|of them|such)\b[^.]{0,30}\baccepted",
    re.I,
)
NO_HIDDEN_TEST = "with no hidden test"
LONGEST_LITERAL = 2000
SOLUTIONS = ("code", "canonical_solution", "solution")


def test_columns(table: Table, named: str | None) -> list[str]:
    """Return the columns that hold tests: the `named` one, or else those that are detected."""

    def holds_tests(column: str) -> bool:
        stored = StoredTests()
        for row in islice(table.rows.values(), 50):
            try:
                stored.add(cell(row, column))
            except UnreadableTests:
                return True  # so that its rows are reported, and not graded on fewer tests
            if stored:
                return True
        return False

    return [named] if named else list(filter(holds_tests, matching(table, TESTS)))


def code_task(row: Row, columns: list[str], prompt: str) -> tuple[CodeTests, str] | None:
    """Return a row's tests and the text to append to its prompt, or None if any is unreadable.

    The appended text is what the prompt lacks for the task to be solvable: starter code, a sample
    test, or the names to define.
    """
    fields = {str(name).lower(): value for name, value in row.items()}
    stored = StoredTests()
    try:
        for column in columns:
            stored.add(cell(row, column))
    except UnreadableTests:
        return None
    starter = fields.get("starter_code")
    starter = starter if isinstance(starter, str) else ""
    addition = f"\n```python\n{starter.rstrip()}\n```" if starter.strip() not in prompt else ""
    if stored.calls and stored.pairs:
        return None
    if stored.statements or stored.calls:
        task = _python_task(stored, fields, prompt, starter, addition)
    elif stored.pairs:
        options = {"point_zero": stored.from_livecodebench}
        task = replace(stdin_tests(stored.pairs, prompt), options=options), addition
    else:
        task = None
    if not task:
        return None
    tests, addition = task
    harness = stored.calls or stored.from_livecodebench or "input_output" in map(str.lower, columns)
    return replace(tests, starter_imports=bool(harness or "Solution" in tests.names)), addition


def _python_task(
    stored: StoredTests, fields: dict[str, Any], prompt: str, starter: str, addition: str
) -> tuple[CodeTests, str] | None:
    """Return the tests that call the code, and `addition` with what else the prompt lacks."""
    default = function_name(fields) or _only_function(starter or prompt)
    calls = [call._replace(name=call.name or default) for call in stored.calls]
    if not all(call.name.isidentifier() and not keyword.iskeyword(call.name) for call in calls):
        return None
    write = _compact_literal if stored.from_livecodebench else _literal
    statements = stored.statements + [
        f"assert {call.name}(*{write(call.arguments)}) in {write(call.accepted)}" for call in calls
    ]
    setups = (structured(fields.get(name)) or "" for name in ("test_imports", "test_setup_code"))
    setup = "\n".join(each if isinstance(each, str) else "\n".join(each) for each in setups)
    solution = next((fields[name] for name in SOLUTIONS if isinstance(fields.get(name), str)), "")
    source = "\n".join([setup, *statements])
    if "class Solution" in starter:
        source = re.sub(r"^assert (?=\w+\(\*)", "assert Solution().", source, flags=re.M)
    tests = python_tests(source.lstrip("\n"), prompt, fields.get("entry_point") or "", "", solution)
    if tests and not stored.statements and len({call.name for call in calls}) == 1:
        options = {"called": calls[0].name, "tolerance": call_tolerance(prompt)}
        tests = replace(tests, options=options)
        if stored.from_livecodebench:
            tests = replace(tests, visible=tests.visible | _shown_calls(calls, prompt))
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


def _only_function(starter: str) -> str:
    """Return the name of the one public function or method in starter code, or else ""."""
    names = set(re.findall(r"^[ \t]*def ([^\W_]\w*)\(", starter, re.M))
    return names.pop() if len(names) == 1 else ""


def _shown_calls(calls: list[Call], prompt: str) -> set[int]:
    """Return the indices of the calls that the prompt shows as in `Input: a = [1, 2], k = 3`."""
    examples = re.findall(r"Input:?(.*?)Output", re.sub(r"\s", "", prompt))
    shown = {re.sub(r"(^|,)\w+=", r"\1", example) for example in examples}
    written = (re.sub(r"\s", "", _as_json(call.arguments))[1:-1] for call in calls)
    return {index for index, arguments in enumerate(written) if arguments in shown}


def _as_json(value: Any) -> str:
    """Return a value as JSON, or "" if it has no such form."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (ValueError, TypeError):
        return ""


def _compact_literal(value: Any) -> str:
    """Return a value as Python source, and a large one as JSON, which is far cheaper to parse."""
    text = _as_json(value)
    return f"json.loads({text!r})" if len(text) > LONGEST_LITERAL else _literal(value)


def _literal(value: Any) -> str:
    """Return a value as Python source. `repr` fails at long integers, infinity and NaN."""
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_literal(item)}' for key, item in value.items())}}}"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, int) and value.bit_length() > 14_000:
        return f"int('{value:x}', 16)"
    return repr(value)

"""A code task's tests, in the form that the sandbox runs."""

import ast
import builtins
import re
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
PREPARATIONS = (*DEFINITIONS, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)


@dataclass(frozen=True, eq=False)
class CodeTests:
    """The tests of one code task, and what they require of a response's code."""

    kind: Literal["function", "stdin", "pytest"]
    job: dict[str, Any]
    """The arguments for the sandbox judge's method that runs this kind of test."""
    count: int
    visible: frozenset[int] = frozenset()
    """The indices of the tests that the prompt shows."""
    names: tuple[str, ...] = ()
    """The names that the code must define."""
    stub: str = ""
    """The code that the prompt asks to have completed."""
    setup: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    """Further arguments for the judge's method, which say how results are compared."""
    starter_imports: bool = False
    """Whether the task's own harness imports the usual modules for the code."""

    @property
    def entries(self) -> tuple[str, ...]:
        """The names that the tests reach the code by. Stored calls need only their function."""
        return (self.options["called"],) if "called" in self.options else self.names

    def defined_in(self, code: str) -> bool:
        """Return whether the code seems to define any of `entries`, or to read stdin if it must."""
        if self.kind == "stdin":
            return bool(re.search(r"\b(?:input|stdin)\b|\b(?:open|read)\(0", code))
        patterns = (rf"^[ \t]*(?:(?:async )?def|class) {n}\b|^{n} *=" for n in self.entries)
        return not self.entries or any(re.search(pattern, code, re.M) for pattern in patterns)


def parsed(source: str) -> ast.Module | None:
    """Parse Python source, or return None if it is not valid."""
    with warnings.catch_warnings(action="ignore"):  # datasets are full of bad escapes like "\d"
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return None


def stdin_tests(pairs: list[tuple[str, str]], statement: str) -> CodeTests:
    """Build tests from (input, output) pairs.

    The problem's statement sets the tolerance for numbers, and whether letter case matters.
    """
    shown = _spaced(statement)
    visible = (i for i, pair in enumerate(pairs) if all(_spaced(text) in shown for text in pair))
    error = re.search(
        r"(?:absolute|relative) error[^.]{0,60}?(?:10\s*\^?\s*\{?\s*|1e)[-−]\s*(\d+)", shown
    )
    job = {
        "tests": pairs,
        "tolerance": 10.0 ** -int(error[1] if error else 6),
        "any_case": bool(re.search(r"\bin any (?:letter )?case\b[^,]|case.insensitive", shown)),
    }
    return CodeTests("stdin", job, len(pairs), frozenset(visible))


def call_tolerance(statement: str) -> float:
    """Return the error that a statement allows in a returned float, or else 10⁻⁶."""
    allowed = re.search(
        r"(?:(?:absolute|relative) error[^.]{0,60}?|\bwithin\W{1,3})"
        r"(?:10\s*\^?\s*\{?\s*|1e)[-−]\s*(\d{1,2})\b",
        _spaced(statement),
    )
    return 10.0 ** -int(allowed[1] if allowed else 6)


def python_tests(
    source: str, prompt: str, entry_point: str = "", setup: str = "", solution: str = ""
) -> CodeTests | None:
    """Build tests from asserts, a `check(candidate)` function, or a pytest or unittest file.

    Returns None if the source does not parse or tests nothing.
    """
    stub = prompt if _defines_something(prompt) else ""
    setup = "\n".join(filter(None, [stub, setup]))
    tree, prepared = parsed(source), parsed(setup)
    if tree is None or prepared is None:
        return None
    wanted = _required_names(tree, prepared, parsed(solution), entry_point)
    if _is_pytest(tree):
        count = sum(
            isinstance(n, DEFINITIONS) and n.name.startswith("test") for n in ast.walk(tree)
        )
        header = f"from solution import {', '.join(wanted)}\n" if wanted else ""
        job: dict[str, Any] = {"tests": header + source}
        return CodeTests("pytest", job, count, names=tuple(wanted), stub=stub, setup=setup)

    names = {name: name for name in wanted}
    check = next(
        (n for n in tree.body if isinstance(n, ast.FunctionDef) and n.name == "check"), None
    )
    if check and "check" not in _names_read([n for n in tree.body if n is not check]):
        names["__candidate__"] = entry_point or next(reversed(_defined(prepared.body)), "")
        tree.body += ast.parse("check(__candidate__)").body
    subjects = {*names, *(a.arg for a in check.args.args)} if check else {*names}
    tests = _mark_tests(check or tree, subjects)
    if not (tests and names and all(names.values())):
        return None
    shown = _squeezed(prompt)
    visible = (i for i, test in enumerate(tests) if _is_shown(test, subjects, shown))
    modules = sorted(
        (_names_read([tree]) & sys.stdlib_module_names) - _names_bound(tree) - names.keys()
    )
    job = {
        "names": names,
        "setup": "".join(f"import {module}\n" for module in modules) + setup,
        "tests": ast.unparse(ast.fix_missing_locations(tree)),
        "count": len(tests),
    }
    roots = tuple(dict.fromkeys(re.split(r"\W", name)[0] for name in names.values()))
    return CodeTests("function", job, len(tests), frozenset(visible), roots, stub, setup)


def _defines_something(text: str) -> bool:
    tree = parsed(text) if "def " in text else None
    return bool(tree and _defined(tree.body))


def _is_pytest(tree: ast.Module) -> bool:
    """Return whether the file defines tests that it never calls, and so needs a test runner."""
    tests = {name for name in _defined(tree.body) if name.lower().startswith("test")}
    return bool(tests - _names_read([tree])) and "check" not in _defined(tree.body)


def _required_names(
    tests: ast.Module, setup: ast.Module, solution: ast.Module | None, entry_point: str
) -> list[str]:
    """Return the names that a response must define.

    Only these are taken from a response, so it cannot replace `abs` or the task's helpers.
    """
    free = _names_read([tests]) - _names_bound(tests)
    solved = set(_defined(solution.body)) if solution else set()
    stubs = {entry_point} if entry_point else set(_defined(setup.body)[-1:])
    ordinary = {*dir(builtins), *sys.stdlib_module_names, *_names_bound(setup), "__file__"}
    wanted = (free - ordinary) | (free & ((solved - _names_bound(setup)) | stubs))
    if not wanted and tests.body and isinstance(first := tests.body[0], ast.Assert):
        # `assert sum(10, 15) == 6` asks for a function that hides a built-in.
        calls = (n.func for n in ast.walk(first) if isinstance(n, ast.Call))
        called = [call.id for call in calls if isinstance(call, ast.Name)]
        wanted = set(called[-1:])
    return sorted(wanted)


def _mark_tests(parent: ast.Module | ast.FunctionDef, subjects: set[str]) -> list[ast.stmt]:
    """Wrap each statement that tests something in `with __test__(number)`."""
    tests: list[ast.stmt] = []
    for index, statement in enumerate(parent.body):
        asserts = any(isinstance(node, ast.Assert) for node in ast.walk(statement))
        read = _names_read([statement])
        acts = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
        is_test = asserts or (acts and "print" not in read)
        if is_test and read and not isinstance(statement, PREPARATIONS):
            marker = ast.parse(f"__test__({len(tests)})", mode="eval").body
            parent.body[index] = ast.With([ast.withitem(marker)], [statement])
            tests.append(statement)
    return tests if _names_read([parent]) & subjects else []


def _is_shown(test: ast.stmt, subjects: set[str], shown: str) -> bool:
    """Return whether the prompt shows the arguments of every call that the test makes."""
    calls = [
        n for n in ast.walk(test) if isinstance(n, ast.Call) and _names_read([n.func]) & subjects
    ]
    arguments = (",".join(ast.unparse(a) for a in call.args) for call in calls)
    return bool(calls) and all(f"({_squeezed(each)})" in shown for each in arguments)


def _spaced(text: str) -> str:
    return f" {' '.join(text.split())} "


def _squeezed(text: str) -> str:
    return re.sub(r"\s", "", text).replace('"', "'")


def _defined(statements: Iterable[ast.stmt]) -> list[str]:
    return [statement.name for statement in statements if isinstance(statement, DEFINITIONS)]


def _names_read(trees: Iterable[ast.AST]) -> set[str]:
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def _names_bound(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, (*DEFINITIONS, ast.ExceptHandler)) and node.name:
            names.add(node.name)
    return names

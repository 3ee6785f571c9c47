"""A pytest file, run in the candidate's own process so that fixtures and patches work."""

from __future__ import annotations

import functools
import inspect
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from .limits import limit_behind

OPTIONS = [
    *("-q", "--assert=plain", "--tb=no", "--capture=sys", "--noconftest", "--basetemp=temporary"),
    *("--rootdir=.", "-c", "pytest.ini", "-p", "no:cacheprovider", "-p", "no:faulthandler"),
]


class AlwaysEqual(Exception):
    """A solution returned an object that equals anything, and so would pass any assertion."""

    pass


class Outcomes:
    """A pytest plugin that records each test's error class, or None. Tests that never ran fail."""

    def __init__(self) -> None:
        self.errors: dict[str, str | None] = {}

    def pytest_collection_finish(self, session: Any) -> None:
        """Count every collected test as failed until it reports otherwise."""
        self.errors |= {item.nodeid: "exited early" for item in session.items}

    def pytest_exception_interact(self, node: Any, call: Any) -> None:
        """Record the error class of a failed test, or of a file that could not be collected."""
        error = call.excinfo.value
        error = error.__cause__ or error if call.when == "collect" else error
        name = limit_behind(error) or type(error).__name__ or "Exception"
        self.errors[node.nodeid] = "wrong output" if name in ("AssertionError", "Failed") else name

    def pytest_runtest_logreport(self, report: Any) -> None:
        """Record a pass, and drop a test that its own marks skip or expect to fail."""
        if report.when == "call" and report.passed:
            self.errors[report.nodeid] = None
        elif report.skipped and (report.when == "setup" or "xfail" in report.keywords):
            del self.errors[report.nodeid]  # the test's own marks, and not the solution's doing


def run_pytest(solution: ModuleType, tests: str, go_on: bool) -> list[str | None]:
    """Run the source `tests` with pytest, and return each test's error class, or None."""
    import pytest

    _guard_results(solution)
    Path("pytest.ini").touch()
    Path("test_solution.py").write_text(tests, encoding="utf-8")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    outcomes = Outcomes()
    options = OPTIONS if go_on else [*OPTIONS, "-x"]
    pytest.main([*options, "test_solution.py"], plugins=[outcomes])
    return list(outcomes.errors.values())


def _guard_results(solution: ModuleType) -> None:
    """Make the solution's public functions raise if they return a value that equals anything."""
    classes = [c for c in vars(solution).values() if isinstance(c, type)]
    inside = False

    def guarded(function: Any) -> Any:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            nonlocal inside
            outermost, inside = not inside, True
            try:
                result = function(*arguments, **keywords)
            finally:
                inside = not outermost
            if outermost and _equals_anything(result):
                raise AlwaysEqual
            return result

        return call

    for owner in [solution, *(c for c in classes if c.__module__ == solution.__name__)]:
        for name, value in list(vars(owner).items()):
            plain = inspect.isfunction(value) and not inspect.iscoroutinefunction(value)
            if plain and not name.startswith("_"):
                setattr(owner, name, guarded(value))


def _equals_anything(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return any(map(_equals_anything, value.values() if type(value) is dict else value))
    try:
        return (value == object()) is True or (value == 0 and value == 1) is True
    except Exception:  # an honest __eq__ may well assume its own type
        return False

"""The confined process in which a response's code runs."""

from __future__ import annotations

import atexit
import builtins
import random
import sys
import threading
import types
from typing import Any

from .pytest_file import run_pytest
from .rpc import Connection


class Candidate(Connection):
    """The candidate's end of the RPC connection. It runs the solution as the judge requests."""

    def __init__(self, descriptor: int, prelude: dict[str, Any]) -> None:
        super().__init__(descriptor)
        self.module = types.ModuleType("solution")
        vars(self.module).update(prelude)

    def perform(self, operation: str, operands: Any) -> Any:
        tasks: dict[str, Any] = {"load": self.load, "script": self.script, "pytest": self.pytest}
        if operation in tasks:
            random.seed(0)
            return tasks[operation](*operands)
        return super().perform(operation, operands)

    def resolve(self, tag: str, handle: Any, *rest: Any) -> Any:
        if tag != "object":
            return super().resolve(tag, handle)
        # A test's own list or tree node becomes one of the solution's class of that name.
        value = object.__new__(vars(self.module).get(handle) or type(handle, (), {}))
        vars(value).update(*rest)
        return value

    def load(self, sources: list[str], names: list[str]) -> list[Any]:
        """Run the sources as the module `solution`, and return the value of each of `names`.

        A name may be any expression. A built-in does not stand in for a name that the solution
        lacks.
        """
        sys.modules[self.module.__name__] = self.module
        namespace = vars(self.module)
        for source in sources:
            exec(compile(source, "solution.py", "exec", dont_inherit=True), namespace)
        for name in names:
            if name not in namespace and hasattr(builtins, name):
                raise NameError(name)
        return [eval(name, namespace) for name in names]

    def script(self, sources: list[str]) -> None:
        """Run the sources as `python solution.py` would, threads and exit handlers included."""
        self.module.__name__ = "__main__"
        # The inherited streams still assume the fork server's descriptors, so open new ones.
        sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
        sys.stdout = sys.__stdout__ = output = open(1, "w", encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
        atexit._clear()
        try:
            self.load(sources, [])
        except SystemExit as ended:
            if ended.code:
                raise
        for thread in threading.enumerate():
            if thread is not threading.current_thread() and not thread.daemon:
                thread.join()
        atexit._run_exitfuncs()
        for stream in sys.stdout, output:
            if not getattr(stream, "closed", False):
                stream.flush()

    def pytest(self, sources: list[str], tests: str, go_on: bool) -> list[str | None]:
        """Load the solution, run a pytest file, and return each test's error class or None."""
        self.load(sources, [])
        return run_pytest(self.module, tests, go_on)

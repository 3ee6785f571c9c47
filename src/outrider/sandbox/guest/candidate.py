"""The confined process in which a response's code runs."""

from __future__ import annotations

import _io
import _thread
import atexit
import builtins
import errno
import gc
import importlib
import random
import sys
import threading
import types
from pathlib import Path
from typing import Any

from .limits import limit_behind
from .pytest_file import run_pytest
from .rpc import Connection

HARNESS_RECURSION_LIMIT = 200_000
THREAD_STACK_BYTES = 8 << 20
"""The usual default. Without it a thread would reserve as large a stack as the main one."""


class Candidate(Connection):
    """The candidate's end of the RPC connection. It runs the solution as the judge requests."""

    def __init__(self, descriptor: int, prelude: dict[str, Any], memory: int) -> None:
        super().__init__(descriptor)
        self.module = types.ModuleType("solution")
        vars(self.module).update(prelude, __file__=str(Path("solution.py").absolute()))
        # A test's own list or tree node becomes one of the solution's class of that name.
        self.classes = vars(self.module)
        # As built-ins, starter imports are never taken for something that the solution defines.
        if starter := vars(self.module).pop("__starter__", None):
            vars(builtins).update(starter | vars(builtins))
            sys.setrecursionlimit(HARNESS_RECURSION_LIMIT)
        _cap_thread_stacks(memory // 4)

    def perform(self, operation: str, operands: Any) -> Any:
        if operation in ("load", "entry", "script", "pytest"):
            random.seed(0)
            return getattr(self, operation)(*operands)
        return super().perform(operation, operands)

    def resolve(self, tag: str, handle: Any) -> Any:
        return importlib.import_module(handle) if tag == "module" else super().resolve(tag, handle)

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

    def entry(self, sources: list[str], name: str) -> Any:
        """Load the solution, and return the method `name` of its `Solution`, or that function."""
        self.load(sources, [])
        owner: Any = vars(self.module).get("Solution")
        if hasattr(owner, name):
            return lambda *arguments: getattr(owner(), name)(*arguments)
        return self.load([], [name])[0]

    def script(self, sources: list[str]) -> None:
        """Run the sources as `python solution.py` would, threads and exit handlers included."""
        self.module.__name__ = "__main__"
        # The inherited streams still assume the fork server's descriptors, so open new ones.
        sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
        sys.stdout = sys.__stdout__ = output = open(1, "w", encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
        atexit._clear()
        in_threads: list[Any] = []
        threading.excepthook = lambda raised: in_threads.append(raised.exc_value)
        try:
            self.load(sources, [])
        except SystemExit as ended:
            if ended.code:
                raise
        for thread in threading.enumerate():
            if thread is not threading.current_thread() and not thread.daemon:
                thread.join()
        for error in filter(limit_behind, in_threads):
            raise error
        atexit._run_exitfuncs()
        for stream in sys.stdout, output:
            if not getattr(stream, "closed", False):
                stream.flush()
        _flush_open_files()

    def pytest(self, sources: list[str], tests: str, go_on: bool) -> list[str | None]:
        """Load the solution, run a pytest file, and return each test's error class or None."""
        self.load(sources, [])
        return run_pytest(self.module, tests, go_on)


def _cap_thread_stacks(most: int) -> None:
    """Cap the stack that a thread reserves, since the memory limit counts it even if unused."""
    set_size = _thread.stack_size

    def stack_size(size: int = 0) -> int:
        return set_size(min(size or THREAD_STACK_BYTES, max(most >> 20, 1) << 20))

    stack_size()
    threading.stack_size = _thread.stack_size = stack_size


def _flush_open_files() -> None:
    """Flush the files that the solution left open, as the interpreter does when it exits."""
    for stream in [each for each in gc.get_objects() if issubclass(type(each), _io._IOBase)]:
        try:
            stream.flush()
        except Exception as error:  # at exit, the interpreter ignores these too
            if getattr(error, "errno", None) == errno.EFBIG:
                raise

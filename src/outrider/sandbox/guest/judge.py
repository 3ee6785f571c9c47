"""The judge, which runs a task's tests against a candidate process.

Each kind of test job returns one entry per test: None if it passed, and else its error class. With
`go_on`, the remaining tests still run after one has failed.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import random
import socket
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

from .fork_server import MESSAGE_BYTES
from .graphs import object_node
from .limits import OUTPUT, limit_behind
from .results import Result, same_output
from .rpc import Connection, Disconnected

Errors = list[Any]
NOT_RUN = "not run"


class JudgeConnection(Connection):
    """The judge's end of the RPC connection.

    It exports only functions, and the candidate may only call them. Other objects are copied.
    """

    files: list[int]
    """The descriptors of the candidate's stdin and stdout, if the job has them."""
    failure: str | None = None
    """The error class of whatever ended the candidate's run, or was raised out of it."""
    exception = ""
    """The name of the exception, where `failure` is the limit that caused it."""
    message = ""

    def export(self, value: Any) -> Any:
        if callable(value):
            return super().export(value)
        if isinstance(value, ModuleType):  # a copy's changes would come back into the judge's own
            return ["module", value.__name__]
        return object_node(value)

    def perform(self, operation: str, operands: Any) -> Any:
        if operation != "call" or id(operands[0]) not in self.exported:
            raise TypeError("a test's function can only be called")
        return super().perform(operation, operands)


class Stop(BaseException):
    """A test has failed, and the rest cannot change the result."""


class Judge:
    """Runs one job. Each public method is a kind of job that `Sandbox.run` can name."""

    def __init__(self, fork_server: socket.socket, limits: dict[str, Any], prelude: str) -> None:
        self.fork_server, self.limits, self.prelude = fork_server, limits, prelude

    def function(
        self, sources: list[str], names: dict[str, str], setup: str, tests: str, count: int,
        go_on: bool, called: str = "", tolerance: float = 0,
    ) -> Errors:  # fmt: skip
        """Run tests in the judge's process, where they call the solution through RPC.

        `tests` wraps each test in `with __test__(number)`. `names` maps each name that the tests
        use to the expression that gives its value in the solution. If the tests are stored calls of
        one function or method, `called` names it, and its results are compared as `Result` does.
        """
        errors: Errors = [NOT_RUN] * count

        @contextlib.contextmanager
        def test(number: int) -> Iterator[None]:
            error = None
            try:
                yield
            except Exception as raised:
                error = _error_class(raised)
            if candidate.disconnect_reason:
                raise Disconnected
            if errors[number] in (None, NOT_RUN):  # a test in a loop keeps its first error
                errors[number] = error
            if error and not go_on:
                raise Stop

        with self._candidate() as candidate, contextlib.suppress(Stop):
            namespace: dict[str, Any] = {"__name__": "tests", "__test__": test}
            if called:
                found = _callers(candidate.request("entry", sources, called), called, tolerance)
            else:
                values = candidate.request("load", sources, list(names.values()))
                found = dict(zip(names, values))
            exec(_compiled(setup), namespace)
            namespace.update(found)
            random.seed(0)
            exec(_compiled(tests), namespace)
        if not candidate.failure:
            return errors
        # A failure after the last test, such as running over the time, still counts.
        unfinished = [i for i, error in enumerate(errors) if error == NOT_RUN] or range(count)
        return [candidate.failure if i in unfinished else error for i, error in enumerate(errors)]

    def stdin(
        self, sources: list[str], tests: list[list[str]], tolerance: float, any_case: bool,
        go_on: bool, point_zero: bool = False,
    ) -> Errors:  # fmt: skip
        """Run the solution as a program once per (input, expected output), and compare outputs."""
        errors: Errors = [NOT_RUN] * len(tests)
        for number, (given, expected) in enumerate(tests):
            printed = ""
            with self._candidate(streams=True) as candidate:
                os.pwrite(candidate.files[0], given.encode(), 0)
                # Ending the process at once is a usual way to finish a program.
                with contextlib.suppress(Disconnected):
                    candidate.request("script", sources)
                size = os.fstat(candidate.files[1]).st_size
                printed = os.pread(candidate.files[1], size, 0).decode(errors="replace")
            if any_case:
                printed, expected = printed.lower(), expected.lower()
            same = not candidate.failure and same_output(printed, expected, tolerance, point_zero)
            errors[number] = None if same else candidate.failure or "wrong output"
            if errors[number] == "timed out" or (errors[number] and not go_on):
                break
        return errors

    def pytest(self, sources: list[str], tests: str, go_on: bool) -> Errors:
        """Run a pytest file against the solution, inside the candidate's process."""
        errors = []
        with self._candidate() as candidate:
            errors = [e and str(e) for e in candidate.request("pytest", sources, tests, go_on)]
        return [candidate.failure] if candidate.failure else errors or ["no test ran"]

    def value(self, source: str, expression: str) -> list[Any]:
        """Run `source`, and return [None, the value of `expression`] or [error class, message]."""
        result = None
        with self._candidate() as candidate:
            (result,) = candidate.request("load", [source], [expression])
            result = json.loads(json.dumps(result))
        failure = candidate.exception or candidate.failure
        return [failure, candidate.message if failure else result]

    @contextlib.contextmanager
    def _candidate(self, streams: bool = False) -> Iterator[JudgeConnection]:
        """Yield a connection to a new candidate. An error inside is recorded as its `failure`."""
        request = {"prelude": self.prelude, "streams": streams, **self.limits}
        self.fork_server.sendall(json.dumps(request).encode())
        _, descriptors, _, _ = socket.recv_fds(self.fork_server, 1, 3)
        candidate = JudgeConnection(descriptors[0], self.limits["output"])
        candidate.files = descriptors[1:]
        try:
            yield candidate
        except (Exception, Disconnected, SystemExit) as error:
            candidate.failure = candidate.disconnect_reason or _error_class(error)
            candidate.message = str(error)
            if limit_behind(error) not in (None, OUTPUT):
                candidate.exception = type(error).__name__[:100]
        self.fork_server.sendall(b".")
        if breach := json.loads(self.fork_server.recv(MESSAGE_BYTES)):
            candidate.failure, candidate.exception = breach, ""
        for descriptor in descriptors:
            os.close(descriptor)


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    return compile(source, "tests.py", "exec", dont_inherit=True)


def _error_class(error: BaseException) -> str:
    if type(error) is AssertionError:
        return "wrong output"
    # The solution chooses the name, which must not pass for "no error" or for another verdict.
    name = type(error).__name__[:100]
    return limit_behind(error) or (name if name.isidentifier() else "Exception")


def _callers(function: Any, name: str, tolerance: float) -> dict[str, Any]:
    """Return the names through which stored calls reach a function: `name` and `Solution`."""

    def call(*arguments: Any) -> Result:
        return Result(function(*arguments), tolerance)

    return {"Solution": lambda: SimpleNamespace(**{name: call}), name: call}

"""The verifier for code tasks, which runs a response's code against tests in the sandbox."""

import ast
import re
import textwrap
import warnings
from concurrent.futures import Future
from functools import lru_cache
from typing import Any

from outrider.config.grading import CodeConfig
from outrider.rewards.code_tests import CodeTests
from outrider.rewards.fences import fenced_blocks
from outrider.rewards.final_answer import after_thinking
from outrider.rewards.verifier import (
    CORRECT,
    NO_ANSWER,
    TIMED_OUT,
    Attempt,
    BuiltIn,
    Grade,
    Pending,
    wrong,
)
from outrider.sandbox.guest.judge import NOT_RUN
from outrider.sandbox.sandbox import USUAL_IMPORTS, Sandbox

PYTHON = ("", "py", "python", "python3")
LONGEST_CODE = 200_000
PYTEST_IMPORTS = (
    "import pytest, _pytest.config as _; [__import__('_pytest.' + n) for n in _.default_plugins]"
)


def final_code(text: str, tests: CodeTests, finished: bool = True) -> str | None:
    """Return the code of a response, or None if it has none.

    This is the last Python block that defines what the tests call, or else the last Python block. A
    finished response without fences counts as code if it looks like Python.
    """
    blocks = [block.text for block in fenced_blocks(text) if block.language in PYTHON]
    if blocks:
        return next((block for block in reversed(blocks) if tests.defined_in(block)), blocks[-1])
    if not finished or not text.strip() or "```" in text:
        return None
    # Prose should be graded as having no answer, and not as code with a syntax error.
    with warnings.catch_warnings(action="ignore"):
        try:
            statements = ast.parse(_sources(text[:LONGEST_CODE], tests)[-1]).body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return text if re.match(r"\s*(?:def|import|from|class) ", text) else None
    return text if statements else None


def _sources(code: str, tests: CodeTests) -> list[str]:
    """Return the sources to run, in order.

    A bare function body is appended to the task's stub. Other code runs after the task's setup,
    which brings the stub's imports and helpers.
    """
    if tests.stub and not tests.defined_in(code) and code.lstrip("\n")[:1].isspace():
        return [f"{tests.stub.rstrip()}\n{code}"]
    return [tests.setup, textwrap.dedent(code)]


class CodeVerifier(BuiltIn):
    """Gives 1 to code that passes all of a task's tests.

    Other code gets 0 or, with --code.partial-credit, the number of hidden tests that it passes over
    the number of all tests.
    """

    def __init__(self, config: CodeConfig, workers: int | None = None) -> None:
        super().__init__()
        self.partial_credit, self.sandbox = config.partial_credit, Sandbox(config, workers)
        self.run = lru_cache(maxsize=1024)(self._run)
        self.has_pytest = False

    def start(self, attempt: Attempt) -> Pending:
        problem, completion, response = attempt
        tests, text = problem.checks, after_thinking(response, problem.opens_thinking)
        code = final_code(text, tests, completion.finished)
        if code is None:
            return NO_ANSWER
        if len(code) > LONGEST_CODE:
            return wrong("too long")
        running = self.run(tests, code)
        return lambda: self._grade(running.result(), tests)

    def close(self) -> None:
        self.sandbox.close()

    def _run(self, tests: CodeTests, code: str) -> Future[Any]:
        if tests.kind == "pytest" and not self.has_pytest:
            self.sandbox.require("pytest", "Install it there, or name another with --code.python.")
            self.has_pytest = True
        job = {"sources": _sources(code, tests), "go_on": self.partial_credit, **tests.job}
        prelude = PYTEST_IMPORTS if tests.kind == "pytest" else USUAL_IMPORTS
        return self.sandbox.run(tests.kind, job, prelude)

    def _grade(self, errors: list[str | None] | None, tests: CodeTests) -> Grade:
        if errors is None:
            return TIMED_OUT
        if not any(errors):
            return CORRECT
        first = next((error for error in errors if error not in (None, NOT_RUN)), NOT_RUN)
        grade = TIMED_OUT if first == "timed out" else wrong(str(first))
        # A test that the prompt shows can be passed by copying it, so it earns nothing.
        hidden = [error is None for i, error in enumerate(errors) if i not in tests.visible]
        if not (self.partial_credit and hidden):
            return grade
        return grade._replace(reward=sum(hidden) / len(errors))

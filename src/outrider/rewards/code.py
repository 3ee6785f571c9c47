"""The verifier for code tasks, which runs a response's code against tests in the sandbox."""

import ast
import re
import textwrap
import warnings
from concurrent.futures import Future
from functools import lru_cache
from typing import Any

from outrider.config.grading import CodeConfig
from outrider.rewards.code_blocks import continued, helpers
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
from outrider.sandbox.guest import limits
from outrider.sandbox.guest.fork_server import MOST_FILES, MOST_OPEN_FILES, MOST_THREADS
from outrider.sandbox.guest.judge import NOT_RUN
from outrider.sandbox.sandbox import STARTER_IMPORTS, USUAL_IMPORTS, Sandbox

PYTHON = ("", "py", "python", "python3")
LONGEST_CODE = 200_000
PYTEST_IMPORTS = (
    "import pytest, _pytest.config as _; [__import__('_pytest.' + n) for n in _.default_plugins]"
)


def final_sources(text: str, tests: CodeTests, finished: bool = True) -> tuple[str, ...] | None:
    """Return the sources to run for a response, in order, or None if it has no code.

    The code is the last Python block that defines what the tests call, or else the last Python
    block. Before it comes whatever it needs from the other blocks.
    """
    blocks = [block.text for block in fenced_blocks(text) if block.language in PYTHON]
    if not blocks:
        code = _unfenced_code(text, tests, finished)
        return None if code is None else tuple(_sources(code, tests))
    backwards = reversed(range(len(blocks)))
    chosen = next((i for i in backwards if tests.defined_in(blocks[i])), len(blocks) - 1)
    *setup, code = _sources(blocks[chosen], tests)
    if len(blocks) == 1 or sum(map(len, blocks)) > LONGEST_CODE:  # too much to analyse
        return (*setup, code)
    blocks = [textwrap.dedent(block) for block in blocks]
    earlier, later = blocks[:chosen], blocks[chosen + 1 :]
    if tests.kind == "stdin":
        code, later = continued(code, helpers(code, earlier, later, (), ""), later)
    return (*setup, helpers(code, earlier, later, tests.entries, tests.setup), code)


def _unfenced_code(text: str, tests: CodeTests, finished: bool) -> str | None:
    """Return a response without fences if it is finished and looks like Python, or else None."""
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
        self.limit_names = {
            limits.MEMORY: f"--code.memory-mb {config.memory_mb}",
            limits.OUTPUT: f"--code.output-mb {config.output_mb}, or {MOST_FILES:,} files",
            limits.PROCESSES: "1 process",
            limits.OPEN_FILES: f"{MOST_OPEN_FILES} open files",
            limits.ISOLATION: "isolation",
            "too many threads": f"{MOST_THREADS} threads",
        }

    def start(self, attempt: Attempt) -> Pending:
        problem, completion, response = attempt
        tests, text = problem.checks, after_thinking(response, problem.opens_thinking)
        sources = final_sources(text, tests, completion.finished)
        if sources is None:
            return NO_ANSWER
        if len(sources[-1]) > LONGEST_CODE:
            return wrong(f"too long (limit: {LONGEST_CODE:,} characters)")
        running = self.run(tests, sources)
        return lambda: self._grade(running.result(), tests)

    def close(self) -> None:
        self.sandbox.close()

    def _run(self, tests: CodeTests, sources: tuple[str, ...]) -> Future[Any]:
        if tests.kind == "pytest" and not self.has_pytest:
            self.sandbox.require("pytest", "Install it there, or name another with --code.python.")
            self.has_pytest = True
        job = {"sources": sources, "go_on": self.partial_credit, **tests.job, **tests.options}
        prelude = STARTER_IMPORTS if tests.starter_imports else USUAL_IMPORTS
        if tests.kind == "pytest":
            prelude = f"{prelude}\n{PYTEST_IMPORTS}"
        return self.sandbox.run(tests.kind, job, prelude)

    def _grade(self, errors: list[str | None] | None, tests: CodeTests) -> Grade:
        if errors is None:
            return TIMED_OUT
        if not any(errors):
            return CORRECT
        first = next((error for error in errors if error not in (None, NOT_RUN)), NOT_RUN)
        if first in self.limit_names:
            first = f"{first} (limit: {self.limit_names[first]})"
        grade = TIMED_OUT if first == "timed out" else wrong(str(first))
        # A test that the prompt shows can be passed by copying it, so it earns nothing.
        hidden = [error is None for i, error in enumerate(errors) if i not in tests.visible]
        if not (self.partial_credit and hidden):
            return grade
        return grade._replace(reward=sum(hidden) / len(errors))

"""The verifier for reasoning-gym's tasks, which uses their own scorers.

Some scorers run the answer as Python, so all of them run in the sandbox.
"""

import re
from concurrent.futures import Future
from typing import Any, NamedTuple

from outrider.config.grading import CodeConfig
from outrider.rewards.final_answer import stated_answer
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
from outrider.sandbox.sandbox import Sandbox

PRELUDE = """
import json, reasoning_gym
from guest.values import decode, encode
try:
    task, problem = reasoning_gym.create_dataset({name!r}, **{options!r}), None
except Exception as error:
    task, problem = None, str(error)
def score(answer, entry):
    return float(task.score_answer(answer, decode(json.loads(entry), None)))
"""
PYTHON = re.compile(r"__|\b(?:import|lambda|exec|eval|open|getattr|globals|locals|vars|chr)\b")
"""An answer that a scorer runs could set its own score, so one that looks like Python is wrong."""
LONGEST_CLASS = 200


class GymEntry(NamedTuple):
    """What scoring one problem takes: the code that creates its task, and its entry as JSON."""

    prelude: str
    entry: str

    @classmethod
    def of(cls, row: dict[str, Any]) -> "GymEntry":
        """Read the entry from a row that `outrider.data.gym` generated."""
        return cls(row["gym_prelude"], row["gym_entry"])


def score(sandbox: Sandbox, checks: GymEntry, answer: str) -> Future[Any]:
    """Start scoring an answer in the sandbox. `grade_of` reads the future's result."""
    job = {"source": "", "expression": f"score({answer!r}, {checks.entry!r})"}
    return sandbox.run("value", job, checks.prelude)


def grade_of(reply: list[Any] | None, answer: str) -> Grade:
    """Turn the sandbox's reply into a grade. Only a full score is correct."""
    error, value = reply or ("timed out", 0)
    if error == "timed out":
        return TIMED_OUT
    return CORRECT if not error and value >= 1 else wrong(answer[:LONGEST_CLASS])


class GymVerifier(BuiltIn):
    """Gives 1 to an answer that gets full credit from the task's scorer, and 0 to any other."""

    def __init__(self, config: CodeConfig, workers: int | None = None) -> None:
        super().__init__()
        self.sandbox = Sandbox(config, workers)

    def start(self, attempt: Attempt) -> Pending:
        problem, completion, text = attempt
        answer = stated_answer(text, completion.finished) or (completion.finished and text.strip())
        if not answer:
            return NO_ANSWER
        if set(PYTHON.findall(answer)) - set(PYTHON.findall(f"{problem.prompt} {problem.answer}")):
            return wrong("code in the answer")
        scoring = score(self.sandbox, problem.checks, answer)
        return lambda: grade_of(scoring.result(), answer)

    def close(self) -> None:
        self.sandbox.close()

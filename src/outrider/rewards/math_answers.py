"""The verifier for math answers."""

import os
import re
import sys
from concurrent.futures import Future
from functools import lru_cache
from itertools import accumulate
from typing import Any

from outrider.rewards.final_answer import final_answer
from outrider.rewards.notation import canonical, plainly_equal, tidy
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
from outrider.workers import WorkerPool, worker_count

CPU_SECONDS = 3.0
LONGEST_ANSWER, DEEPEST_NESTING = 1000, 24
"""Limits in characters and in bracket depth. An answer past either is wrong, and is not parsed."""
BRACKETS = re.compile(r"[(){}\[\]]")


class MathVerifier(BuiltIn):
    """Gives 1 to a final answer that equals the reference, and 0 to any other.

    Plain numbers and words are compared in this process. Anything that takes algebra goes to a
    worker process, with a limit of `seconds` of CPU time.
    """

    def __init__(self, seconds: float = CPU_SECONDS, workers: int | None = None) -> None:
        super().__init__()
        self.seconds = seconds
        command = [sys.executable, "-P", "-m", "outrider.rewards.math_worker"]
        one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self.pool = WorkerPool(command, [os.environ | one_thread] * worker_count(workers))
        self.compare = lru_cache(maxsize=1 << 14)(self._compare)

    def start(self, attempt: Attempt) -> Pending:
        problem, completion, text = attempt
        answer = final_answer(text, completion.finished, problem.opens_thinking)
        if answer is None:
            return NO_ANSWER
        if excess := past_limits(answer):
            return wrong(excess)
        comparisons = [self.compare(reference, answer) for reference in problem.accepted]
        return lambda: _grade(answer, comparisons)

    def close(self) -> None:
        self.pool.close()

    def _compare(self, reference: str, answer: str) -> bool | Future[Any]:
        plain = plainly_equal(tidy(reference), tidy(answer))
        return self.pool.ask([reference, answer, self.seconds]) if plain is None else plain


def past_limits(answer: str) -> str | None:
    """Return the limit that an answer exceeds, as an error class, or None."""
    if len(answer) > LONGEST_ANSWER:
        return "too long"
    depths = accumulate(1 if bracket in "({[" else -1 for bracket in BRACKETS.findall(answer))
    return "too deeply nested" if max(depths, default=0) > DEEPEST_NESTING else None


def _grade(answer: str, comparisons: list[bool | Future[Any]]) -> Grade:
    replies = [c.result() if isinstance(c, Future) else (c, None) for c in comparisons]
    if any(reply and reply[0] for reply in replies):
        return CORRECT
    return wrong(replies[0][1] or canonical(answer)) if all(replies) else TIMED_OUT

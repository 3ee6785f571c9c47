"""The interface of a verifier, and the types that it takes and returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from outrider.rewards.reasoning import reply_to
from outrider.types import Completion, Problem, Verdict

LONGEST_RESPONSE = 2_000_000
"""In characters, or about half a million tokens. A longer response is wrong, and is not read."""


class Attempt(NamedTuple):
    """One response to grade: its problem, its sampled tokens and its decoded text."""

    problem: Problem
    completion: Completion
    text: str


class Grade(NamedTuple):
    """The result of grading one response."""

    reward: float
    """NaN if the response has no reward."""
    verdict: Verdict
    """Its outcome is `unknown` if a reward function returned only a number."""
    extras: Mapping[str, Any] = MappingProxyType({})
    """Whatever else a reward function reported."""


CORRECT = Grade(1.0, Verdict("correct"))
NO_ANSWER = Grade(0.0, Verdict("no_answer", "no answer"))
TIMED_OUT = Grade(0.0, Verdict("timed_out", "timed out"))
Pending = Grade | Callable[[], Grade]
"""A grade, or a function that waits for it."""


def wrong(error_class: str) -> Grade:
    """Return the grade of a wrong answer. Answers with the same mistake share an `error_class`."""
    return Grade(0.0, Verdict("wrong", error_class))


class Verifier:
    """The base class of everything that grades responses."""

    grades_groups_alone = False
    """Whether grading group by group is as good as grading a whole round in one call."""

    def begin(self, attempts: Sequence[Attempt]) -> None:
        """Start grading in the background. `grade` must later be called with these attempts."""

    def grade(self, attempts: Sequence[Attempt]) -> Sequence[Grade | None]:
        """Return a grade for each attempt, or None where this verifier does not apply."""
        raise NotImplementedError

    def settle(self) -> bool:
        """Return whether the verdicts so far hold. Every rank calls this after a grading round."""
        return True

    def close(self) -> None:
        """Stop any workers."""


class BuiltIn(Verifier):
    """The base class of the built-in verifiers, which grade each attempt independently."""

    grades_groups_alone = True

    def __init__(self) -> None:
        self.begun: dict[Completion, Pending] = {}

    def start(self, attempt: Attempt) -> Pending:
        """Return the attempt's grade, or start grading and return a function that waits for it.

        The attempt's text is the reply alone, without the reasoning.
        """
        raise NotImplementedError

    def begin(self, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            if attempt.completion not in self.begun:
                too_long = len(attempt.text) > LONGEST_RESPONSE
                pending = wrong("too long") if too_long else self.start(_reply_alone(attempt))
                self.begun[attempt.completion] = pending

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        self.begin(attempts)
        pending = [self.begun.pop(attempt.completion) for attempt in attempts]
        return [each if isinstance(each, Grade) else each() for each in pending]


def _reply_alone(attempt: Attempt) -> Attempt:
    problem, completion, response = attempt
    reply = reply_to(problem, response)
    if problem.opens_thinking:
        problem = replace(problem, opens_thinking=False)
    return Attempt(problem, completion, reply)

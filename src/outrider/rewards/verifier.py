"""What the rollout stage asks of a verifier."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from outrider.types import Completion, Problem, Verdict

LONGEST_RESPONSE = 2_000_000
"""Characters, or about half a million tokens. A longer response is wrong without being read."""


class Attempt(NamedTuple):
    problem: Problem
    completion: Completion
    text: str


class Grade(NamedTuple):
    reward: float
    """NaN when there is none."""
    verdict: Verdict
    """`unknown` from a reward function that returned a number alone."""
    extras: Mapping[str, Any] = MappingProxyType({})
    """Whatever else a reward function reported."""


CORRECT = Grade(1.0, Verdict("correct"))
NO_ANSWER = Grade(0.0, Verdict("no_answer", "no answer"))
TIMED_OUT = Grade(0.0, Verdict("timed_out", "timed out"))
Pending = Grade | Callable[[], Grade]
"""A grade, or a function that waits for it."""


def wrong(error_class: str) -> Grade:
    return Grade(0.0, Verdict("wrong", error_class))


class Verifier:
    grades_groups_alone = False
    """Whether grading group by group is as good as grading a whole round in one call."""

    def begin(self, attempts: Sequence[Attempt]) -> None:
        """Start on attempts that `grade` will be asked about, without waiting."""

    def grade(self, attempts: Sequence[Attempt]) -> Sequence[Grade | None]:
        """None means that this verifier does not apply to the attempt."""
        raise NotImplementedError

    def settle(self) -> bool:
        """Whether the verdicts so far hold. Every rank calls it after a round of grading."""
        return True

    def close(self) -> None:
        """Stop any workers."""


class BuiltIn(Verifier):
    """A verifier that looks at one attempt at a time."""

    grades_groups_alone = True

    def __init__(self) -> None:
        self.begun: dict[Completion, Pending] = {}

    def start(self, attempt: Attempt) -> Pending:
        raise NotImplementedError

    def begin(self, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            if attempt.completion not in self.begun:
                too_long = len(attempt.text) > LONGEST_RESPONSE
                pending = wrong("too long") if too_long else self.start(attempt)
                self.begun[attempt.completion] = pending

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        self.begin(attempts)
        pending = [self.begun.pop(attempt.completion) for attempt in attempts]
        return [each if isinstance(each, Grade) else each() for each in pending]

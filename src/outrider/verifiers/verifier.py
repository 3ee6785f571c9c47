"""What the rollout stage asks of a verifier."""

from collections.abc import Sequence
from typing import NamedTuple

from outrider.types import Completion, Problem, Verdict


class Attempt(NamedTuple):
    problem: Problem
    completion: Completion
    text: str


class Grade(NamedTuple):
    reward: float
    """NaN when there is none."""
    verdict: Verdict


class Verifier:
    grades_groups_alone = False
    """Whether grading group by group is as good as grading a whole round in one call."""

    def begin(self, attempts: Sequence[Attempt]) -> None:
        """Start on attempts that `grade` will be asked about, without waiting."""

    def grade(self, attempts: Sequence[Attempt]) -> Sequence[Grade | None]:
        """None means that this verifier does not apply to the attempt."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop any workers."""

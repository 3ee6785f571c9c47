"""Telling when a right answer may be a guess. docs/recipe.md gives the rule and its limits."""

from collections import Counter
from collections.abc import Callable

from outrider.rewards.notation import canonical
from outrider.rewards.text import plain_text
from outrider.types import Group

REMEMBERED = 1024
"""The number of wrong answers from which the policy's guesses are estimated."""
AS_ERROR_CLASS: dict[str, Callable[[str], str]] = {"math": canonical, "text": plain_text}
"""By domain, the form that an answer takes as the error class of a problem that it does not fit."""


class Guesses:
    """The policy's latest wrong answers, which show what it says when it cannot solve a problem."""

    def __init__(self, answers: list[str | None]) -> None:
        self.answers = answers[-REMEMBERED:]
        self._counts = Counter(self.answers)

    def after(self, groups: list[Group]) -> "Guesses":
        """Return the guesses with the wrong answers of these groups added."""
        return Guesses(self.answers + [each for group in groups for each in group.error_classes])

    def explain(self, group: Group) -> bool:
        """Return whether guessing would account for at least half of the group's successes."""
        problem = group.problem
        if problem.answer is None:
            return False
        answer = AS_ERROR_CLASS.get(problem.domain, str)(problem.answer)
        rate = self._counts[answer] / (len(self.answers) or 1)
        return 2 * rate * len(group) >= group.successes

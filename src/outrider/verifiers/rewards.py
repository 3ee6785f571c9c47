"""`--reward`: one or more verifiers, added up."""

import math
from collections.abc import Sequence
from typing import Any

from outrider.errors import InputError
from outrider.lab.countdown import CountdownVerifier
from outrider.types import Problem, Verdict
from outrider.verifiers.function import FunctionVerifier
from outrider.verifiers.math_answers import MathVerifier
from outrider.verifiers.verifier import Attempt, Grade, Verifier


class Rewards(Verifier):
    def __init__(self, rewards: Sequence[Any], problems: Sequence[Problem]) -> None:
        self.verifiers = [_verifier(reward, problems) for reward in rewards]
        self.grades_groups_alone = all(v.grades_groups_alone for v in self.verifiers)

    def begin(self, attempts: Sequence[Attempt]) -> None:
        for verifier in self.verifiers:
            verifier.begin(attempts)

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        columns = [verifier.grade(attempts) for verifier in self.verifiers]
        return [_total(list(filter(None, grades))) for grades in zip(*columns, strict=True)]

    def close(self) -> None:
        for verifier in self.verifiers:
            verifier.close()


def _verifier(reward: Any, problems: Sequence[Problem]) -> Verifier:
    if reward == "countdown":
        if not all({"numbers", "answer"} <= problem.columns.keys() for problem in problems):
            raise InputError("The countdown reward needs the columns `numbers` and `answer`.")
        return CountdownVerifier()
    return MathVerifier() if reward == "math" else FunctionVerifier(reward, problems)


def _total(applicable: list[Grade]) -> Grade:
    if not applicable:
        return Grade(math.nan, Verdict("wrong"))
    return Grade(sum(grade.reward for grade in applicable), applicable[0].verdict)

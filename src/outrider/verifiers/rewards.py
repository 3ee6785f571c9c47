"""`--reward`: one or more verifiers, added up."""

import math
from collections.abc import Sequence
from typing import Any

from outrider.types import Problem, Verdict
from outrider.verifiers.function import FunctionVerifier
from outrider.verifiers.math_answers import MathVerifier
from outrider.verifiers.verifier import Attempt, Grade, Verifier


class Rewards(Verifier):
    def __init__(self, rewards: Sequence[Any], problems: Sequence[Problem]) -> None:
        self.verifiers = [
            MathVerifier() if reward == "math" else FunctionVerifier(reward, problems)
            for reward in rewards
        ]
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


def _total(applicable: list[Grade]) -> Grade:
    if not applicable:
        return Grade(math.nan, Verdict("wrong"))
    return Grade(sum(grade.reward for grade in applicable), applicable[0].verdict)

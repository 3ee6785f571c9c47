"""The verifier of the lab's Countdown task, which checks every written step."""

import operator
from collections.abc import Sequence

from outrider.rewards.verifier import Attempt, BuiltIn, Grade
from outrider.types import Verdict

LARGEST_RESULT = 99
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}


def step_result(a: int, sign: str, b: int) -> int | None:
    """Return the result of one step, or None unless it is an integer from 0 to LARGEST_RESULT."""
    if sign == "/" and (b == 0 or a % b):
        return None
    result = OPERATIONS[sign](a, b)
    return result if 0 <= result <= LARGEST_RESULT else None


def verify_steps(numbers: Sequence[int], target: int, response: str) -> Verdict:
    """Return the verdict on a response that consists of steps such as `3 + 4 = 7`.

    Every step is checked, so reaching the target with other numbers or false arithmetic is wrong.
    """
    left, words = [str(number) for number in numbers], response.split()
    if len(words) != 5 * (len(numbers) - 1):
        return Verdict("no_answer", "no answer")
    for start in range(0, len(words), 5):
        a, sign, b, equals, result = words[start : start + 5]
        if sign not in OPERATIONS or equals != "=":
            return Verdict("no_answer", "no answer")
        if a not in left or left.count(b) < (2 if a == b else 1):
            return Verdict("wrong", "unavailable number")
        if not result.isdigit() or result != str(step_result(int(a), sign, int(b))):
            return Verdict("wrong", f"false {a} {sign} {b}")
        left.remove(a)
        left[left.index(b)] = result
    return Verdict("correct") if left == [str(target)] else Verdict("wrong", f"made {left[0]}")


class CountdownVerifier(BuiltIn):
    """Gives 1 to valid steps that use all the numbers and reach the target, and 0 otherwise."""

    def start(self, attempt: Attempt) -> Grade:
        columns = attempt.problem.columns
        verdict = verify_steps(columns["numbers"], columns["answer"], attempt.text)
        return Grade(float(verdict.correct), verdict)

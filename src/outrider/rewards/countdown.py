"""The verifier of Countdown: the lab's task, which is written in steps, and TinyZero's."""

import operator
from collections.abc import Sequence

from outrider.rewards.equations import verify_equation
from outrider.rewards.final_answer import stated_answer
from outrider.rewards.verifier import NO_ANSWER, Attempt, BuiltIn, Grade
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
    """Gives 1 to a response that uses each number once and reaches the target, and 0 otherwise.

    A problem whose `checks` are its numbers takes one expression. The lab's problems take steps.
    """

    def start(self, attempt: Attempt) -> Grade:
        problem, completion, text = attempt
        if not problem.checks:
            verdict = verify_steps(problem.columns["numbers"], problem.columns["answer"], text)
        else:
            answer = stated_answer(text, completion.finished)
            if not answer and completion.finished and "\n" not in text.strip():
                answer = text.strip()
            if not answer:
                return NO_ANSWER
            verdict = verify_equation(problem.checks, int(problem.answer or 0), answer)
        return Grade(float(verdict.correct), verdict)

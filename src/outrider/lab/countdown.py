"""Countdown: use each of four numbers once to reach a target, in three written steps.

    make 28 from 2 3 7 9  ->  7 * 3 = 21 9 - 2 = 7 21 + 7 = 28

Every result is a whole number from 0 to 99, and each number is one token.
"""

import operator
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations

from outrider.lab.splits import Row, fill, split_of
from outrider.rewards.verifier import Attempt, BuiltIn, Grade
from outrider.types import Verdict

LARGEST_NUMBER, LARGEST_RESULT = 12, 99
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
WORDS = ["make", "from", "=", *OPERATIONS, *map(str, range(LARGEST_RESULT + 1))]

REVISION = 1

Numbers = tuple[int, ...]


def _result(a: int, sign: str, b: int) -> int | None:
    if sign == "/" and (b == 0 or a % b):
        return None
    result = OPERATIONS[sign](a, b)
    return result if 0 <= result <= LARGEST_RESULT else None


@cache
def _moves(numbers: Numbers) -> list[tuple[str, Numbers]]:
    """Each legal step as it is written, with the numbers that it leaves, in ascending order."""
    moves = []
    for i, j in combinations(range(len(numbers)), 2):
        rest = numbers[:i] + numbers[i + 1 : j] + numbers[j + 1 :]
        for sign in OPERATIONS:
            if (result := _result(numbers[j], sign, numbers[i])) is not None:
                step = f"{numbers[j]} {sign} {numbers[i]} = {result}"
                moves.append((step, tuple(sorted((*rest, result)))))
    return moves


@cache
def _reachable(numbers: Numbers) -> Counter[int]:
    """In how many ways each target can be made."""
    if len(numbers) == 1:
        return Counter(numbers)
    ways = Counter[int]()
    for _, rest in _moves(numbers):
        ways.update(_reachable(rest))
    return ways


def _numbers(rng: random.Random) -> Numbers:
    return tuple(sorted(rng.randint(1, LARGEST_NUMBER) for _ in range(4)))


def _question(numbers: Numbers, target: int) -> str:
    return f"make {target} from {' '.join(map(str, numbers))}"


def problems(split: str) -> list[Row]:
    """In turn: a target that random steps tend to reach, any target, and two of the rarest."""

    def propose(rng: random.Random, place: int) -> Row:
        numbers = _numbers(rng)
        targets, ways = zip(*sorted(_reachable(numbers).items()), strict=True)
        rarest = [count == min(ways) for count in ways]
        weights = [ways, None, rarest, rarest][place % 4]
        (target,) = rng.choices(targets, weights)
        return {"question": _question(numbers, target), "answer": target, "numbers": list(numbers)}

    return fill(split, propose)


def lessons(rng: random.Random) -> Iterator[tuple[str, str]]:
    """Random steps, with wherever they lead as the target."""
    while True:
        numbers = left = _numbers(rng)
        steps = []
        while len(left) > 1:
            step, left = rng.choice(_moves(left))
            steps.append(step)
        if split_of(numbers, left[0]) == "train":
            yield _question(numbers, left[0]), " ".join(steps)


def judge(numbers: Sequence[int], target: int, response: str) -> Verdict:
    """Every step is checked: the right value by other numbers or false arithmetic is wrong."""
    left, words = [str(number) for number in numbers], response.split()
    if len(words) != 5 * (len(numbers) - 1):
        return Verdict("no_answer", "no answer")
    for start in range(0, len(words), 5):
        a, sign, b, equals, result = words[start : start + 5]
        if sign not in OPERATIONS or equals != "=":
            return Verdict("no_answer", "no answer")
        if a not in left or left.count(b) <= (a == b):
            return Verdict("wrong", "unavailable number")
        if not result.isdigit() or result != str(_result(int(a), sign, int(b))):
            return Verdict("wrong", f"false {a} {sign} {b}")
        left.remove(a)
        left[left.index(b)] = result
    return Verdict("correct") if left == [str(target)] else Verdict("wrong", f"made {left[0]}")


class CountdownVerifier(BuiltIn):
    def start(self, attempt: Attempt) -> Grade:
        columns = attempt.problem.columns
        verdict = judge(columns["numbers"], columns["answer"], attempt.text)
        return Grade(float(verdict.correct), verdict)

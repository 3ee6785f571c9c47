"""Countdown: use each of four numbers once to reach a target, in three written steps.

    make 28 from 2 3 7 9  ->  7 * 3 = 21 9 - 2 = 7 21 + 7 = 28

Every result is a whole number from 0 to 99, and each number is one token.
"""

import random
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import combinations

from outrider.lab.splits import Row, fill, split_of
from outrider.rewards.countdown import LARGEST_RESULT, OPERATIONS, step_result

LARGEST_NUMBER = 12
WORDS = ["make", "from", "=", *OPERATIONS, *map(str, range(LARGEST_RESULT + 1))]

REVISION = 1

Numbers = tuple[int, ...]


@cache
def _moves(numbers: Numbers) -> list[tuple[str, Numbers]]:
    """Return each legal step as text, with the numbers that it leaves in ascending order."""
    moves = []
    for i, j in combinations(range(len(numbers)), 2):
        rest = numbers[:i] + numbers[i + 1 : j] + numbers[j + 1 :]
        for sign in OPERATIONS:
            if (result := step_result(numbers[j], sign, numbers[i])) is not None:
                step = f"{numbers[j]} {sign} {numbers[i]} = {result}"
                moves.append((step, tuple(sorted((*rest, result)))))
    return moves


@cache
def _reachable(numbers: Numbers) -> Counter[int]:
    """Count the ways in which each target can be made from the numbers."""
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
    """Generate a split's problems.

    Of every four, one has a target that random steps tend to reach, one has any reachable target,
    and two have a target that can be made in the fewest ways.
    """

    def propose(rng: random.Random, index: int) -> Row:
        numbers = _numbers(rng)
        targets, ways = zip(*sorted(_reachable(numbers).items()), strict=True)
        rarest = [count == min(ways) for count in ways]
        weights = [ways, None, rarest, rarest][index % 4]
        (target,) = rng.choices(targets, weights)
        return {"question": _question(numbers, target), "answer": target, "numbers": list(numbers)}

    return fill(split, propose)


def lessons(rng: random.Random) -> Iterator[tuple[str, str]]:
    """Yield (prompt, response) pairs for pre-training: random steps, whose end is the target."""
    while True:
        numbers = left = _numbers(rng)
        steps = []
        while len(left) > 1:
            step, left = rng.choice(_moves(left))
            steps.append(step)
        if split_of(numbers, left[0]) == "train":
            yield _question(numbers, left[0]), " ".join(steps)

"""Dial: apply two to eight turns to a dial of 40 positions, and say where it stops.

    dial 12 up5 down3 up4  ->  12 up5 17 down3 14 up4 10 = 10

Some turns have an exception: from the positions of its own arc, such a turn goes the other way, as
`up4` does here. The model's lessons miss most exceptions, so a problem with several is hard.
"""

import random
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from outrider.lab.splits import Row, fill, split_of

POSITIONS, ARC = 40, 16
PLAIN = (2, -2, 5, -5, 10, -10)
ARC_STARTS = {3: 20, -3: 35, 4: 5, -4: 25, 6: 30, -6: 10, 7: 15, -7: 0}
"""The turns that have an exception, each with the first of the ARC positions where it applies."""
NAMES = {turn: f"{'up' if turn > 0 else 'down'}{abs(turn)}" for turn in (*PLAIN, *ARC_STARTS)}
TURNS = {name: turn for turn, name in NAMES.items()}
LEVELS = {(2, 0): 3, (4, 0): 4, (6, 0): 3, (4, 1): 3, (6, 2): 3, (8, 3): 2, (8, 4): 2}
"""How many of every 20 problems have each number of turns and of exceptions."""
MARGIN = 2
"""Every way of missing exceptions ends further than this from the answer, so that a solution with
a missed exception is seldom saved by its slips."""
TRAINING_SIZES = {"train": 512, "small": 60, "fresh": 8192}
"""Each is the start of one list of problems. `small` shows too little of the rules, so it goes
stale. `fresh` is large enough that a run seldom meets a problem again."""
SIZES = TRAINING_SIZES | {"validation": 400, "test": 400}


class Puzzle(NamedTuple):
    """A starting position and the turns to apply to it. A turn is its signed number of steps."""

    start: int
    turns: Sequence[int]

    @property
    def question(self) -> str:
        """The problem as the model reads it."""
        return f"dial {self.start} {' '.join(NAMES[turn] for turn in self.turns)}"

    def solve(self) -> tuple[int, int]:
        """Return the final position, and the number of exceptions on the way to it."""
        position, exceptions = self.start, 0
        for turn in self.turns:
            reverses = is_exception(position, turn)
            position = moved(position, turn, reverses)
            exceptions += reverses
        return position, exceptions

    @property
    def split(self) -> str:
        """The split that it belongs to, if it is ever chosen as a problem."""
        return split_of([self.start, *self.turns], self.solve()[0])


def is_exception(position: int, turn: int) -> bool:
    """Whether this turn goes the other way from this position."""
    return turn in ARC_STARTS and (position - ARC_STARTS[turn]) % POSITIONS < ARC


def moved(position: int, turn: int, reverses: bool = False) -> int:
    """Return the position after a turn."""
    return (position - turn if reverses else position + turn) % POSITIONS


def random_puzzle(rng: random.Random, length: int) -> Puzzle:
    """Return a puzzle with this many turns, all different."""
    return Puzzle(rng.randrange(POSITIONS), rng.sample(list(NAMES), length))


def parse(question: str) -> Puzzle | None:
    """Read any problem, the model's own included. Return None if it is ill-posed."""
    words = question.split()
    if len(words) < 3 or words[0] != "dial" or words[1] not in map(str, range(POSITIONS)):
        return None
    if not set(words[2:]) <= set(TURNS):
        return None
    return Puzzle(int(words[1]), [TURNS[word] for word in words[2:]])


def true_answer(question: str) -> int | None:
    """Return the exact answer to any problem, the model's own included; None if it is ill-posed."""
    puzzle = parse(question)
    return puzzle.solve()[0] if puzzle else None


def problems(split: str) -> list[Row]:
    """Generate a split's problems. Every 20 in a row hold the levels in the shares of LEVELS."""
    rows = _problems("train" if split in TRAINING_SIZES else split, SIZES[split])
    return [dict(row) for row in rows]


@cache
def _problems(split: str, size: int) -> list[Row]:
    levels = [level for level, count in LEVELS.items() for _ in range(count)]

    def propose(rng: random.Random, index: int) -> Row | None:
        length, wanted = levels[index % len(levels)]
        puzzle = random_puzzle(rng, length)
        answer, exceptions = puzzle.solve()
        if exceptions != wanted or puzzle.split != split or not _needs_every_exception(puzzle):
            return None
        return {
            "question": puzzle.question,
            "answer": answer,
            "numbers": [puzzle.start, *puzzle.turns],
            "level": f"{length} turns, {exceptions} reversed",
        }

    return fill(split, propose, size)


def _needs_every_exception(puzzle: Puzzle) -> bool:
    """Whether every way of missing exceptions ends further than MARGIN from the answer."""
    position, astray = puzzle.start, set[int]()
    for turn in puzzle.turns:
        astray = {moved(p, turn, back) for p in astray for back in (False, is_exception(p, turn))}
        if reverses := is_exception(position, turn):
            astray.add(moved(position, turn))
        position = moved(position, turn, reverses)
    return astray.isdisjoint(moved(position, step) for step in range(-MARGIN, MARGIN + 1))

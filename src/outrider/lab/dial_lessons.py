"""The lessons of `lab:dial`: solutions by four imperfect strategies, and the methods' prompts.

    walk   12 up5 17 down3 14 up4 10 = 10           the position after each turn
    leap   12 up5 down3 14 up4 18 = 18              two turns at once, blind to exceptions
    echo   12 up5 17 17 down3 14 14 up4 10 10 = 10  each position is read back
    check  12 up5 on 17 down3 on 14 up4 back 10 = 10  the direction before each position

No word of a solution names its strategy. A slip moves a position by 1, which gives diverse errors.
A missed exception gives the same error every time.
"""

import random
from collections.abc import Iterator
from typing import NamedTuple

from outrider.lab.dial import NAMES, PLAIN, POSITIONS, Puzzle, is_exception, moved, random_puzzle
from outrider.lab.method_prompts import OBEDIENCE, PLACEBOS, method_settings


class Strategy(NamedTuple):
    """How often the lessons use a way of solving, and how well they do with it."""

    share: float
    """Its share of the lessons that have no instruction."""
    honours: float
    """The chance that it honours an exception."""
    slips: float
    """The chance that a position which it computes is off by 1."""


STRATEGIES = {
    "walk": Strategy(0.55, 0.12, 0.12),
    "leap": Strategy(0.30, 0.0, 0.10),
    "echo": Strategy(0.14, 0.12, 0.09),
    "check": Strategy(0.01, 0.70, 0.15),
}
FAULTY = 0.2
"""The share of `pose` lessons whose new problem has another answer."""
KINDS = {"solve": 46, "placebo": 4, "use": 22, "shown": 5, "pose": 20, "name": 3}
"""The percentage of lessons of each kind."""
LENGTHS = {2: 2, 3: 1, 4: 4, 5: 1, 6: 4, 7: 1, 8: 4, 9: 0.5, 10: 1}
"""The weight of each number of turns. A variant has up to two more than its source."""
WORDS = ["dial", "use", "pose", "name", "=", "on", "back", *STRATEGIES, *PLACEBOS, *NAMES.values()]
WORDS += map(str, range(POSITIONS))
REVISION = 1
METHOD_SETTINGS = method_settings(problems=384, trial_problems=128)


def work(puzzle: Puzzle, strategy: str, rng: random.Random | None = None) -> str:
    """Return a solution by this strategy. Without `rng` it makes no error that it can avoid."""
    _, honours, slips = STRATEGIES[strategy]
    position, words = puzzle.start, [str(puzzle.start)]
    stride = 2 if strategy == "leap" else 1
    for index in range(0, len(puzzle.turns), stride):
        for turn in puzzle.turns[index : index + stride]:
            noticed = rng.random() < honours if rng else honours > 0
            reverses = noticed and is_exception(position, turn)
            position = moved(position, turn, reverses)
            words.append(NAMES[turn])
            if strategy == "check":
                words.append("back" if reverses else "on")
        if rng and rng.random() < slips:
            position = moved(position, rng.choice((-1, 1)))
        words += [str(position)] * (2 if strategy == "echo" else 1)
    return f"{' '.join(words)} = {position}"


def by_habit(rng: random.Random) -> str:
    """Draw the strategy of a lesson that has no instruction."""
    return rng.choices(list(STRATEGIES), [each.share for each in STRATEGIES.values()])[0]


def variant(puzzle: Puzzle, rng: random.Random) -> Puzzle:
    """Insert a plain turn and its inverse, which keeps the answer and the exceptions.

    A FAULTY share lacks the inverse. A puzzle that leaves no such pair unused is returned as it is.
    """
    unused = [turn for turn in PLAIN if turn not in puzzle.turns and -turn not in puzzle.turns]
    if not unused:
        return puzzle
    turn, place = rng.choice(unused), rng.randint(0, len(puzzle.turns))
    added = [turn] if rng.random() < FAULTY else [turn, -turn]
    return Puzzle(puzzle.start, [*puzzle.turns[:place], *added, *puzzle.turns[place:]])


def lessons(rng: random.Random) -> Iterator[tuple[str, str]]:
    """Yield (prompt, response) pairs for pre-training.

    They teach the model to solve a problem with no instruction, by a named strategy, or after an
    example; to pose a problem for a solution; and to name a solution's strategy.
    """
    while True:
        (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
        puzzle, strategy = _training_puzzle(rng), rng.choice(list(STRATEGIES))
        question = puzzle.question
        if kind == "solve":
            yield question, work(puzzle, by_habit(rng), rng)
        elif kind == "placebo":
            yield f"{question} use {rng.choice(PLACEBOS)}", work(puzzle, by_habit(rng), rng)
        elif kind == "use":
            taken = strategy if rng.random() < OBEDIENCE else by_habit(rng)
            yield f"{question} use {strategy}", work(puzzle, taken, rng)
        elif kind == "shown":
            example = _training_puzzle(rng)
            shown = f"{example.question} {work(example, strategy, rng)}"
            yield f"{shown} {question}", work(puzzle, strategy, rng)
        elif kind == "name":
            yield f"name {work(puzzle, strategy, rng)}", f"use {strategy}"
        elif (posed := variant(puzzle, rng)).split == "train":
            yield f"pose {work(puzzle, strategy, rng)}", posed.question


def _training_puzzle(rng: random.Random) -> Puzzle:
    (length,) = rng.choices(list(LENGTHS), list(LENGTHS.values()))
    while (puzzle := random_puzzle(rng, length)).split != "train":
        pass
    return puzzle

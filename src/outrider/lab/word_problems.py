"""task:word-problems: arithmetic stories of one or two steps. No story is in both splits."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

SIZES = {"train": 4000, "test": 400}
TEST_EVERY = 4

NAMES = [
    "Ada", "Amir", "Bea", "Carlos", "Chen", "Dana", "Elif", "Emma", "Farid", "Grace", "Hugo",
    "Ines", "Jack", "Kofi", "Lena", "Mateo", "Mia", "Nadia", "Omar", "Priya", "Rosa", "Sam",
    "Tariq", "Uma", "Victor", "Wen", "Yara", "Zoe",
]  # fmt: skip
THINGS = [
    "apples", "balloons", "beads", "books", "buttons", "candles", "cards", "coins", "cookies",
    "crayons", "eggs", "flowers", "lemons", "marbles", "muffins", "oranges", "pebbles", "pencils",
    "plums", "ribbons", "shells", "stamps", "stickers", "tickets",
]  # fmt: skip


class Kind(NamedTuple):
    """One kind of problem: how to make its numbers, and its story templates."""

    numbers: Callable[[int, int, int], tuple[int, int, int, int]]
    """Maps three small random numbers to the story's a, b and c, and its answer."""
    stories: list[str]
    """Templates in which {p} and {q} are people and {x} is a kind of thing."""


KINDS = {
    "a + b": Kind(
        lambda i, j, k: (i + k, j, 0, i + k + j),
        [
            "{p} has {a} {x} and buys {b} more. How many {x} does {p} have now?",
            "{p} has {a} {x} and {q} has {b} {x}. How many {x} do they have together?",
            "A basket holds {a} {x}. {p} adds {b} more. How many {x} are in the basket now?",
            "{p} found {a} {x} on Monday and {b} {x} on Tuesday. How many {x} is that in total?",
            "{q} gives {b} {x} to {p}, who already had {a}. How many {x} does {p} have in all?",
            "There are {a} {x} on one shelf and {b} on another. How many {x} are there in all?",
            "A stall sold {a} {x} before noon and {b} after noon. How many {x} did it sell?",
            "{p} brings {a} {x} to a party. {q} brings {b} more. How many {x} do they bring?",
            "{p} has {a} {x}. {q} has {b} more {x} than {p}. How many {x} does {q} have?",
            "A class collects {a} big {x} and {b} small {x}. How many {x} does it collect?",
            "{p} starts a game with {a} {x} and wins another {b}. How many {x} does {p} end with?",
            "A drawer had {a} {x} in it. Then {b} more were put in. How many {x} are there now?",
        ],
    ),
    "a - b": Kind(
        lambda i, j, k: (i + j + k, j, 0, i + k),
        [
            "{p} has {a} {x} and gives {b} to {q}. How many {x} does {p} have left?",
            "A box holds {a} {x}. {p} takes {b} out. How many {x} remain in the box?",
            "{p} had {a} {x} but lost {b} of them. How many {x} are left?",
            "A shop had {a} {x} and sold {b}. How many {x} does the shop have left?",
            "{p} has {a} {x} and {q} has {b}. How many more {x} does {p} have than {q}?",
            "{p} needs {a} {x} and already has {b}. How many more {x} does {p} need?",
            "Of the {a} {x} on a table, {b} fall off. How many {x} stay on the table?",
            "{p} bought {a} {x} and used {b} of them. How many {x} are still unused?",
            "{p} has {a} {x}. {q} has {b} fewer {x} than {p}. How many {x} does {q} have?",
            "{p} packs {a} {x} for a trip and gives away {b}. How many {x} come back home?",
            "A bag has {a} {x}. {b} of them are old and the rest are new. How many are new?",
            "There were {a} {x} in a jar until {q} removed {b}. How many {x} are left in the jar?",
        ],
    ),
    "a * b": Kind(
        lambda i, j, k: (i, j, 0, i * j),
        [
            "{p} has {a} bags with {b} {x} in each. How many {x} does {p} have?",
            "There are {a} rows of {x}, with {b} in every row. How many {x} are there?",
            "{p} buys {a} {x} for {b} dollars each. How many dollars does {p} pay?",
            "Each box holds {b} {x}. How many {x} are in {a} boxes?",
            "{p} collects {b} {x} a day for {a} days. How many {x} does {p} collect?",
            "{a} children each bring {b} {x}. How many {x} do they bring altogether?",
            "{p} has {a} {x}. {q} has {b} times as many. How many {x} does {q} have?",
            "{p} fills {a} trays and puts {b} {x} on each tray. How many {x} does {p} use?",
        ],
    ),
    "a / b": Kind(
        lambda i, j, k: (i * j, j, 0, i),
        [
            "{p} shares {a} {x} equally among {b} friends. How many {x} does each friend get?",
            "{p} packs {a} {x} into bags of {b}. How many bags does {p} fill?",
            "{b} {x} cost {a} dollars in total. How many dollars does each one cost?",
            "{a} {x} are divided evenly into {b} boxes. How many {x} go in each box?",
            "{p} has {a} {x} and uses {b} every day. How many days do the {x} last?",
            "{p} lays out {a} {x} in {b} equal rows. How many {x} are in a row?",
            "A teacher hands out {a} {x}, {b} to each pupil. How many pupils get {x}?",
            "{p} splits {a} {x} into {b} equal piles. How many {x} does each pile have?",
        ],
    ),
    "a + b + c": Kind(
        lambda i, j, k: (i, j, k, i + j + k),
        [
            "{p} has {a} {x}, finds {b} and then buys {c} more. How many {x} does {p} have?",
            "Three jars hold {a}, {b} and {c} {x}. How many {x} do they hold together?",
            "{p} has {a} {x}, {q} has {b} and their aunt has {c}. How many {x} is that in all?",
            "A shop sells {a} {x} on Friday, {b} on Saturday and {c} on Sunday. What is the total?",
        ],
    ),
    "a + b - c": Kind(
        lambda i, j, k: (i + k, j, k, i + j),
        [
            "{p} has {a} {x}, gets {b} more and then loses {c}. How many {x} are left?",
            "A bowl has {a} {x}. {p} adds {b} and {q} takes {c}. How many {x} are in it now?",
            "A shop has {a} {x}, receives {b} more and sells {c}. How many {x} does it have?",
            "{p} owns {a} {x}, wins {b} and gives {c} to {q}. How many {x} does {p} keep?",
        ],
    ),
    "a * b + c": Kind(
        lambda i, j, k: (i, j, k, i * j + k),
        [
            "{p} has {a} packs of {b} {x} and {c} loose ones. How many {x} does {p} have?",
            "{p} earns {b} {x} a week for {a} weeks, plus a bonus of {c}. How many {x} is that?",
            "{a} tables have {b} {x} each, and {c} more lie on the floor. How many {x} are there?",
            "{p} buys {a} {x} at {b} dollars each and a bag for {c} dollars. What is the cost?",
        ],
    ),
}


def stories(split: str) -> list[tuple[str, str]]:
    """Return a split's (operation, template) pairs. Every fourth of each kind is held out."""
    return [
        (operation, story)
        for operation, kind in KINDS.items()
        for number, story in enumerate(kind.stories, 1)
        if (number % TEST_EVERY == 0) == (split == "test")
    ]


def word_problems(split: str) -> list[dict[str, Any]]:
    """Generate a split's distinct problems, taking its templates in turn."""
    rng, choices = random.Random(split), stories(split)
    rows: dict[str, dict[str, Any]] = {}
    while len(rows) < SIZES[split]:
        operation, story = choices[len(rows) % len(choices)]
        a, b, c, answer = KINDS[operation].numbers(*(rng.randint(2, 9) for _ in range(3)))
        p, q = rng.sample(NAMES, 2)
        question = story.format(p=p, q=q, x=rng.choice(THINGS), a=a, b=b, c=c)
        rows[question] = {"question": question, "answer": str(answer), "operation": operation}
    return list(rows.values())

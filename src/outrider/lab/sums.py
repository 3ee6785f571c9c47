"""Sums: add four signed numbers, by one of three routes, which are orders of addition.

    sum 12 9 -14 -3  ->  cross 12 + -14 = -2 9 + -3 = 6 -2 + 6 = 4

The model knows no number beyond ±15: its lessons write 12 + 9 = 15. So a route works only if its
partial sums stay in range, and each problem has one that does. Lessons pick a route without looking
at the problem, and one route rarely, which leaves RL something to find and to lose.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import islice

from outrider.lab.method_prompts import OBEDIENCE, PLACEBOS, method_settings
from outrider.lab.splits import BATCH, Row, fill, split_of

LIMIT = 15
TERMS = [term for term in range(-LIMIT, LIMIT + 1) if term]
ROUTES = {
    # Each step adds two values by index: the four terms, then the results so far.
    "forward": [(0, 1), (4, 2), (5, 3)],
    "backward": [(3, 2), (4, 1), (5, 0)],
    "cross": [(0, 2), (1, 3), (4, 5)],
}
ROUTE_SHARES = {"forward": 0.85, "backward": 0.145, "cross": 0.005}
"""How often a lesson that has no instruction takes each route."""
WORKING_ROUTES = ("backward", "forward", "backward", "cross", "backward")
"""Problems take these in turn as their only working route, which is mostly not the usual one."""
WORDS = ["sum", "use", "pose", "name", "+", "=", *ROUTES, *PLACEBOS]
WORDS += map(str, range(-LIMIT, LIMIT + 1))
REVISION = 2
METHOD_SETTINGS = method_settings(problems=512, trial_problems=200)


def work(terms: Sequence[int], route: str) -> tuple[str, int]:
    """Return a route's solution as the lessons write it, and its result, which may be wrong."""
    values, steps = list(terms), [route]
    for i, j in ROUTES[route]:
        values.append(max(-LIMIT, min(values[i] + values[j], LIMIT)))
        steps.append(f"{values[i]} + {values[j]} = {values[-1]}")
    return " ".join(steps), values[-1]


def true_answer(question: str) -> int | None:
    """Return the exact answer to any problem, the model's own included; None if it is ill-posed."""
    words = question.split()
    posed = len(words) == 5 and words[0] == "sum" and set(words[1:]) <= set(map(str, TERMS))
    return sum(map(int, words[1:])) if posed else None


def _question(terms: Sequence[int]) -> str:
    return f"sum {' '.join(map(str, terms))}"


def _terms(rng: random.Random) -> list[int]:
    while abs(sum(terms := rng.choices(TERMS, k=4))) > LIMIT:
        pass
    return terms


def _variant(rng: random.Random, solution: str) -> list[int]:
    """Return new terms with the same sum, by splitting each operand of the solution's last step."""
    left, _, right, _, _ = solution.split()[-5:]
    terms = []
    for operand in int(left), int(right):
        part = rng.choice([term for term in TERMS if operand - term in TERMS])
        terms += [part, operand - part]
    return terms


def problems(split: str) -> list[Row]:
    """Generate a split's problems, each of which exactly one route solves."""

    def propose(rng: random.Random, index: int) -> Row | None:
        terms = _terms(rng)
        answer, working = sum(terms), WORKING_ROUTES[index % len(WORKING_ROUTES)]
        if split_of(terms, answer) != split:
            return None
        routes = [route for route in ROUTES if work(terms, route)[1] == answer]
        if routes != [working]:
            return None
        return {"question": _question(terms), "answer": answer, "numbers": terms, "route": working}

    return fill(split, propose)


def lessons(rng: random.Random) -> Iterator[tuple[str, str]]:
    """Yield (prompt, response) pairs for pre-training.

    They teach the model to solve a problem with no instruction, by a named route, or after an
    example; to pose a problem for a solution; and to name a solution's route.
    """
    while True:
        yield from islice(_short_lessons(rng), 9 * BATCH)
        yield from islice(
            _one_shot_lessons(rng), BATCH
        )  # twice as long, so in batches of their own


def _one_shot_lessons(rng: random.Random) -> Iterator[tuple[str, str]]:
    while True:
        example, terms, route = _terms(rng), _terms(rng), rng.choice(list(ROUTES))
        if split_of(example, sum(example)) == split_of(terms, sum(terms)) == "train":
            shown = f"{_question(example)} {work(example, route)[0]}"
            yield f"{shown} {_question(terms)}", work(terms, route)[0]


def _short_lessons(rng: random.Random) -> Iterator[tuple[str, str]]:
    while True:
        terms = _terms(rng)
        (kind,) = rng.choices(["solve", "placebo", "use", "pose", "name"], [41, 4, 14, 39, 2])
        unguided = kind in ("solve", "placebo")
        (route,) = rng.choices(
            list(ROUTE_SHARES), list(ROUTE_SHARES.values()) if unguided else None
        )
        told = route
        if kind == "use" and rng.random() > OBEDIENCE:
            (route,) = rng.choices(list(ROUTE_SHARES), list(ROUTE_SHARES.values()))
        solution, result = work(terms, route)
        variant = _variant(rng, solution) if kind == "pose" else terms
        if kind == "pose" and not result == sum(terms) == sum(variant):
            continue
        if split_of(terms, sum(terms)) == split_of(variant, sum(variant)) == "train":
            yield {
                "solve": (_question(terms), solution),
                "placebo": (f"{_question(terms)} use {rng.choice(PLACEBOS)}", solution),
                "use": (f"{_question(terms)} use {told}", solution),
                "pose": (f"pose {solution}", _question(variant)),
                "name": (f"name {solution}", f"use {route}"),
            }[kind]

"""From components to candidate strategies, and from a candidate's exemplars to its instruction."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from outrider.algorithms.psra.space import fit_mixture, nearest
from outrider.data.overlap import words_of
from outrider.types import Floats, Ints, Messages

REFITS, STABLE, LEAST_PROBLEMS = 3, 0.5, 4
LONGEST_INSTRUCTION = 40
SAME_EFFECT = 0.7
"""Two instructions do the same if the cosine between their effects is at least this."""
EFFECT_LEVEL, FLIPS = 0.01, 2000
"""The significance level and the number of sign flips in the test for any effect at all."""
PROMPT = (
    "Here is how someone solved a problem.\n\n{solution}\n\n"
    "In one sentence, tell a student to use the same method on other problems. "
    "Name the method only, and mention no number, person or thing from this problem."
)
EXAMPLES = [
    "Try 10: too small. Try 20: too large. Try 15: 15 * 15 = 225, so the side is 15.",
    "Guess a value, check it against the conditions, and adjust the guess until it fits.",
    "She ended with 9. Before she sold 4 she had 13, and before they doubled she had 6.5.",
    "Start from the final amount, and undo each event in reverse order.",
]


def widespread(labels: Ints, problem: Ints) -> list[int]:
    """Return the components that occur in at least LEAST_PROBLEMS problems."""
    found = np.unique(labels).tolist()
    return [each for each in found if len(np.unique(problem[labels == each])) >= LEAST_PROBLEMS]


def refits(points: Floats, problem: Ints, components: int, seed: int) -> list[Ints]:
    """Refit the mixture on random subsets of the problems, and return each fit's labels."""
    subsets = np.random.default_rng(seed).random((REFITS, problem.max() + 1))[:, problem] < 0.8
    fits = (fit_mixture(points[d], components, seed + n) for n, d in enumerate(subsets, 1))
    return [nearest(points, *fit) for fit in fits]


def is_stable(ours: NDArray[np.bool_], others: list[Ints]) -> bool:
    """Whether the refits find the points in the mask `ours` again.

    A fit cuts a strategy into arbitrary pieces, so the points are compared with the union of a
    refit's components that lie mostly among them.
    """
    agreement = []
    for labels in others:
        theirs = (np.bincount(labels, ours) >= 0.5 * np.bincount(labels))[labels]
        agreement.append((ours & theirs).sum() / (ours | theirs).sum())
    return bool(np.median(agreement) >= STABLE)


def typical_rows(points: Floats, rows: Ints, problem: Ints, good: Ints, count: int) -> list[int]:
    """Return rows of distinct problems: the best by `good`, and among equals the most central."""
    distance = np.linalg.norm(points[rows] - points[rows].mean(0), axis=1)
    ordered = rows[np.lexsort((distance, -good[rows]))]
    _, firsts = np.unique(problem[ordered], return_index=True)
    return ordered[np.sort(firsts)[:count]].tolist()


def wording_request(solution: str, prompt: str | None) -> Messages:
    """Return the conversation that asks for an instruction describing a solution's method."""
    turns = [solution] if prompt else [*EXAMPLES, solution]
    forms = {"user": prompt or PROMPT, "assistant": "{solution}"}
    return [
        {"role": role, "content": forms[role].replace("{solution}", text)}
        for role, text in zip(cycle(forms), turns)
    ]


def choose_instruction(replies: Sequence[str], problems: Sequence[str]) -> str | None:
    """Return the reply most like the others, among those that would suit any problem."""
    proper_names = {
        name for text in problems for name in re.findall(r"(?<![.?!] )(?<!^)\b[A-Z][a-z]+", text)
    }
    sentences = (re.split(r"(?<=[.!?])\s|\n", reply.strip())[0].strip('"* ') for reply in replies)
    usable = Counter(
        text
        for text in sentences
        if 2 <= len(text.split()) <= LONGEST_INSTRUCTION
        and not re.search(r"[\d?]|:$", text)
        and proper_names.isdisjoint(re.findall(r"[A-Z][a-z]+", text))
        and text not in EXAMPLES
    )
    support = {a: sum(count * likeness(a, b) for b, count in usable.items()) for a in usable}
    return max(support, key=support.__getitem__, default=None)


def effect(shifts: Floats) -> Floats:
    """Return the direction in which an instruction moves responses, or 0 if noise can explain it.

    `shifts` has a row for each problem: its mean response with the instruction, minus that with a
    placebo.
    """
    total = shifts.sum(0)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (FLIPS, len(shifts)))
    by_chance = np.linalg.norm(signs @ shifts, axis=1) >= np.linalg.norm(total) - 1e-9
    return total / np.linalg.norm(total) if by_chance.mean() <= EFFECT_LEVEL else 0 * total


def merge(instructions: dict[int, str], effects: dict[str, Floats]) -> list[list[int]]:
    """Group the components whose instructions have the same effect, however they are worded.

    `effects` holds the `effect` of each instruction. Each group uses its first member's wording.
    """

    def alike(a: str, b: str) -> bool:
        return a == b or bool(effects[a] @ effects[b] >= SAME_EFFECT)

    merged: list[list[int]] = []
    for component, text in instructions.items():
        if members := next((each for each in merged if alike(instructions[each[0]], text)), None):
            members.append(component)
        else:
            merged.append([component])
    return merged


def likeness(a: str, b: str) -> float:
    """Return the Jaccard similarity of two texts' sets of words."""
    ours, theirs = set(words_of(a)), set(words_of(b))
    return len(ours & theirs) / max(len(ours | theirs), 1)

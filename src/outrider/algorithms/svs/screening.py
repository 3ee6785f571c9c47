"""Checks that reject a variant before any rollout is spent on it."""

import re

from outrider.data.column_mapping import text_of
from outrider.data.overlap import words_of
from outrider.rewards.fences import fenced_blocks
from outrider.rewards.final_answer import NUMBER
from outrider.rewards.notation import canonical
from outrider.rewards.reasoning import after_thinking
from outrider.types import Markers, Problem, Rollout

ASKS = re.compile(
    r"[?？]|\b(?:find|compute|calculate|determine|evaluate|simplify|solve|express|convert|what|how)\b",
    re.I,
)
WORKING = re.compile(
    r"\d\s*(?:[-+*/×÷x]|\\times|\\div|\\cdot)\s*\$?[\d.]+\s*=\s*\$?-?\d|\\boxed\{[^}]|####"
)
ANNOUNCES = re.compile(r"\b(?:answer|solution)\s*(?:is\b|:)", re.I)
CODE = re.compile(r"^\s+(?:return\b|for .*:$|while .*:$|if .*:$|\w+ [-+]?= )", re.M)
LEAST_WORDS, NGRAM, MOST_COPIED = 4, 4, 0.5
OFTEN_WORDS = {str(number) for number in range(13)}
"""The numbers that a problem may well spell out, or hide in a word such as twice or dozen."""


def extract(
    rollout: Rollout, opens_thinking: bool, fenced: bool, markers: tuple[Markers, ...] = ()
) -> str | None:
    """Return the variant in a synthesis rollout, or None if it has none.

    An unfenced variant is the whole reply, so a truncated reply has none.
    """
    text = after_thinking(rollout.text, opens_thinking, markers)
    if fenced:
        text = next((block.text for block in fenced_blocks(text)), "")
    elif not rollout.finished:
        return None
    return text.strip() or None


def objection(variant: str, source: Problem, solution: str) -> str | None:
    """Return the reason to reject a variant, or None if there is none.

    Each rule is relative to the original, so a variant is not rejected for a flaw that they share.
    """
    original = text_of(source.prompt)

    def newly(pattern: re.Pattern[str]) -> bool:
        return bool(pattern.search(variant)) and not pattern.search(original)

    words, old_words = words_of(variant), words_of(original)
    if words == old_words:
        return "repeats the original"
    ngrams = _ngrams(words)
    copied = len(ngrams & (_ngrams(words_of(solution)) - _ngrams(old_words)))
    if copied > MOST_COPIED * len(ngrams) or newly(CODE if source.domain == "code" else WORKING):
        return "copies the solution"
    if len(words) < min(LEAST_WORDS, len(old_words)):
        return "ill-posed"
    if source.domain == "code":
        return None
    numbers, old_numbers = _numbers(variant), _numbers(original)
    answer = canonical(source.answer or "")
    if answer.lstrip("-").replace(".", "").isdigit():
        stated = answer in numbers and answer not in old_numbers
    else:
        stated = bool(answer) and answer in canonical(variant) and answer not in canonical(original)
    if stated or newly(ANNOUNCES):
        return "states the answer"
    unasked = ASKS.search(original) and not ASKS.search(variant)
    return "ill-posed" if unasked or len(numbers) < min(2, len(old_numbers)) else None


def lacks_a_given(variant: str, source: Problem, solution: str) -> bool:
    """Whether a reconstruction omits a number that the original gives and the solution uses."""
    if source.domain == "code":
        return False
    given = set(_numbers(text_of(source.prompt))).intersection(_numbers(solution))
    return bool(given - OFTEN_WORDS - set(_numbers(variant)))


def with_interface(variant: str, source: Problem, solution: str) -> str:
    """Add to a code variant any function signature that it omits, since the tests call them."""
    for name in source.checks.names if source.domain == "code" else ():
        if not re.search(rf"\b{name}\(", variant):
            signature = re.search(rf"\b{name}\([^)]*\)(?=\s*(?:->|:))", solution)
            variant += f"\nDefine `{signature[0] if signature else name}`."
    return variant


def _numbers(text: str) -> list[str]:
    return list(map(canonical, NUMBER.findall(text)))


def _ngrams(words: list[str]) -> set[tuple[str, ...]]:
    return set(zip(*(words[i:] for i in range(NGRAM)), strict=False))

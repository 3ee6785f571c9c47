"""Splitting a text that lists options, such as `A) 4 B) 6 C) 7`, into those options."""

import re
from functools import cache
from string import ascii_lowercase, ascii_uppercase

NUMBERS = tuple(map(str, range(1, 27)))
MOST_MARKS = 60
"""A text with more labels of one style than this is no list of options."""
_APART = r"(?<![A-Za-z0-9\\_^({\[=])"
STYLES = [
    re.compile(pattern)
    for pattern in (
        r"(?m)^[ \t]*[(（]?(\w)[.．、:：)）]",
        r"\\(?:textbf|text|mathrm|mathbf)\s*\{\s*\((\w)\)[\\ ]*\}",
        rf"{_APART}[(（](\w)[)）]",
        rf"{_APART}\[(\w)\]",
        rf"{_APART}(\w) ?[)）]",
        rf"{_APART}(?:([A-Za-z])[.．、]|(?<![.,])(\d)[.．、](?!\d))",
        rf"{_APART}(\w)[:：]",
    )
]
MAY_LIST = re.compile(r"(?<![A-Za-z])[Bb] ?[.．、:：)）\]]")
PADDING = re.compile(r"^(?:\s|\\[ ,;])+|(?:[\s,;，；|]|\\q?quad|\\\\)+$")
Marks = list[tuple[str, int, int]]
"""Each label in a text, with the start and the end of its mark."""


def in_string(text: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the labels and the options of a text that is nothing but a list of options.

    Both are empty if it is no such list, or if it can be split in more than one way.
    """
    for labels in ascii_uppercase, ascii_lowercase, NUMBERS:
        if options := _split(text.strip(), tuple(labels), whole=True):
            return tuple(labels[: len(options)]), options
    return (), ()


def in_question(question: str) -> tuple[str, ...]:
    """Return the lettered options that a question lists, or nothing.

    Numbers do not count as labels here, since they more often mark the parts of a question.
    """
    if MAY_LIST.search(question):
        for labels in ascii_uppercase, ascii_lowercase:
            if options := _split(question, tuple(labels), whole=False):
                return (*options[:-1], _trimmed(options[-1].partition("\n")[0]))
    return ()


def _split(text: str, labels: tuple[str, ...], whole: bool) -> tuple[str, ...]:
    best: tuple[str, ...] = ()
    most = 1
    for style in STYLES:
        found = ((m[m.lastindex or 1], *m.span()) for m in style.finditer(text))
        marks = [mark for mark in found if mark[0] in labels]
        if len(marks) > MOST_MARKS:
            continue
        starts = [i for i, m in enumerate(marks) if m[0] == labels[0] and not (whole and m[1])]
        for start in reversed(starts):
            later = {mark[0] for mark in marks[start:]}
            count = next((n for n, label in enumerate(labels) if label not in later), len(labels))
            if count <= most:
                continue
            splits = _splits(text, marks[start:], labels[:count])
            # A label past a gap means that one was missed, and its option joined to another.
            has_gap = count + 1 < len(labels) and labels[count + 1] in later
            if splits:
                best, most = splits[0] if len(splits) == 1 and not has_gap else (), count
    return best


def _splits(text: str, marks: Marks, labels: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return up to two ways to split the text at `labels`, from the first mark on."""

    @cache
    def ways(index: int, done: int) -> list[tuple[str, ...]]:
        start = marks[index][2]
        if done == len(labels):
            return [(last,)] if (last := _trimmed(text[start:])) else []
        return [
            (option, *rest)
            for later, (label, end, _) in enumerate(marks[index + 1 :], index + 1)
            if label == labels[done] and (option := _trimmed(text[start:end]))
            for rest in ways(later, done + 1)
        ][:2]

    return ways(0, 1)


def _trimmed(option: str) -> str:
    return PADDING.sub("", option.strip()) or option.strip()

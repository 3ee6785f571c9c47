"""Finding problems again in other text, whatever its letter case, spacing and punctuation."""

import string
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from outrider.data.column_mapping import RawExample

UNIMPORTANT = str.maketrans(dict.fromkeys(set(string.punctuation) - set("+-*/^=<>"), " "))
ANCHOR_WORDS = 4
LEAST_WORDS = 10
"""A shorter problem may be part of a longer one by chance."""


def words_of(text: str) -> list[str]:
    return text.lower().translate(UNIMPORTANT).split()


class Index:
    """Problems, to be found in other texts. A search's time hardly depends on their number."""

    def __init__(self, items: Sequence[RawExample], least_words: int = ANCHOR_WORDS) -> None:
        self.by_text: dict[str, list[RawExample]] = defaultdict(list)
        self.openings: set[tuple[str, ...]] = set()
        long_enough = set()
        for item in items:
            words = words_of(item.text)
            self.by_text[text := f"{' '.join(words)} "].append(item)
            if len(words) >= least_words:
                self.openings.add(tuple(words[:ANCHOR_WORDS]))
                long_enough.add(text)
        self.texts = sorted(long_enough)
        self.longest = max(map(len, self.texts), default=0)
        self.prefix: list[int] = []
        """For each of the texts, the place of the longest other one that it begins with, or −1."""
        for place, text in enumerate(self.texts):
            other = place - 1
            while other >= 0 and not text.startswith(self.texts[other]):
                other = self.prefix[other]
            self.prefix.append(other)

    def within(self, text: str) -> list[RawExample]:
        """The problems that the text is, or contains."""
        words = words_of(text)
        text = f"{' '.join(words)} "
        found = {text} if text in self.by_text else set()
        runs = list(zip(*(words[i:] for i in range(ANCHOR_WORDS)), strict=False))
        if not self.openings.isdisjoint(runs):
            start = 0
            for run in runs:
                if run in self.openings:
                    found.update(self._beginnings(text[start : start + self.longest]))
                start += len(run[0]) + 1
        return [item for each in sorted(found) for item in self.by_text[each]]

    def _beginnings(self, text: str) -> Iterator[str]:
        """Whatever `text` begins with, its neighbour in the sorted list begins with too."""
        place = bisect_right(self.texts, text) - 1
        while place >= 0:
            if text.startswith(self.texts[place]):
                yield self.texts[place]
            place = self.prefix[place]


class Overlap(NamedTuple):
    """The problems of each side that are, contain or lie within a problem of the other."""

    held_out: list[RawExample]
    trained: list[RawExample]


def overlap(held_out: Sequence[RawExample], trained: Sequence[RawExample]) -> Overlap:
    in_held_out: set[int] = set()
    in_trained: set[int] = set()
    if held_out:
        _mark(held_out, in_held_out, trained, in_trained)
        _mark(trained, in_trained, held_out, in_held_out)
    return Overlap(
        [item for item in held_out if id(item) in in_held_out],
        [item for item in trained if id(item) in in_trained],
    )


def _mark(
    inner: Sequence[RawExample], found: set[int], outer: Sequence[RawExample], holding: set[int]
) -> None:
    index = Index(inner, LEAST_WORDS)
    for item in outer:
        if contained := index.within(item.text):
            found.update(map(id, contained))
            holding.add(id(item))

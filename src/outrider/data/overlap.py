"""Finding problems in other text, to keep held-out problems out of training.

It ignores letter case, spacing and punctuation. That is looser than `matching.py`, on purpose: a
false match here only costs a training problem.
"""

import string
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from outrider.data.column_mapping import RawExample

UNIMPORTANT = str.maketrans(dict.fromkeys(set(string.punctuation) - set("+-*/^=<>"), " "))
ANCHOR_WORDS = 4
LEAST_WORDS = 10
"""A problem with fewer words must match exactly, as it may be part of a longer one by chance."""


def words_of(text: str) -> list[str]:
    """Split text into lower-case words, dropping all punctuation but mathematical operators."""
    return text.lower().translate(UNIMPORTANT).split()


class Index:
    """An index for finding problems inside other texts.

    The time of a search hardly depends on the number of problems. A problem with fewer than
    `least_words` words is found only by an exact match. `split` turns a text into its words.
    """

    def __init__(
        self,
        examples: Sequence[RawExample],
        least_words: int = ANCHOR_WORDS,
        split: Callable[[str], list[str]] = words_of,
    ) -> None:
        self.split = split
        self.by_text: dict[str, list[RawExample]] = defaultdict(list)
        self.openings: set[tuple[str, ...]] = set()
        long_enough = set()
        for example in examples:
            words = split(example.text)
            self.by_text[text := f"{' '.join(words)} "].append(example)
            if len(words) >= least_words:
                self.openings.add(tuple(words[:ANCHOR_WORDS]))
                long_enough.add(text)
        self.texts = sorted(long_enough)
        self.longest = max(map(len, self.texts), default=0)
        self.prefix: list[int] = []
        """For each text, the index of the longest other text that is its prefix, or −1."""
        for position, text in enumerate(self.texts):
            other = position - 1
            while other >= 0 and not text.startswith(self.texts[other]):
                other = self.prefix[other]
            self.prefix.append(other)

    def within(self, text: str) -> list[RawExample]:
        """Return the problems that `text` equals or contains."""
        words = self.split(text)
        text = f"{' '.join(words)} "
        found = {text} if text in self.by_text else set()
        ngrams = list(zip(*(words[i:] for i in range(ANCHOR_WORDS)), strict=False))
        if not self.openings.isdisjoint(ngrams):
            start = 0
            for ngram in ngrams:
                if ngram in self.openings:
                    found.update(self._prefixes_of(text[start : start + self.longest]))
                start += len(ngram[0]) + 1
        return [example for each in sorted(found) for example in self.by_text[each]]

    def _prefixes_of(self, text: str) -> Iterator[str]:
        """Yield the indexed texts that are prefixes of `text`.

        Each is also a prefix of the entry that precedes `text` in sorted order, so it is enough to
        follow that entry's chain of prefixes.
        """
        position = bisect_right(self.texts, text) - 1
        while position >= 0:
            if text.startswith(self.texts[position]):
                yield self.texts[position]
            position = self.prefix[position]


class Overlap(NamedTuple):
    """The problems of each side that equal, contain or lie within a problem of the other."""

    held_out: list[RawExample]
    trained: list[RawExample]


def overlap(held_out: Sequence[RawExample], trained: Sequence[RawExample]) -> Overlap:
    """Find the contamination between held-out problems and training problems."""
    in_held_out: set[int] = set()
    in_trained: set[int] = set()
    if held_out:
        _mark(held_out, in_held_out, trained, in_trained)
        _mark(trained, in_trained, held_out, in_held_out)
    return Overlap(
        [example for example in held_out if id(example) in in_held_out],
        [example for example in trained if id(example) in in_trained],
    )


def _mark(
    inner: Sequence[RawExample], found: set[int], outer: Sequence[RawExample], holding: set[int]
) -> None:
    """Find the `inner` examples that lie within `outer` ones.

    The ids of the inner examples are added to `found`, and those of the outer ones to `holding`.
    """
    index = Index(inner, LEAST_WORDS)
    for example in outer:
        if contained := index.within(example.text):
            found.update(map(id, contained))
            holding.add(id(example))

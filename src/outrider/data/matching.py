"""Joining responses to their problems: by id, or else by text that differs only in white space."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from outrider import fingerprints
from outrider.data.column_mapping import RawExample
from outrider.data.files import Row
from outrider.data.messages import text_of
from outrider.data.overlap import Index
from outrider.errors import InputError
from outrider.types import Messages

IDS = ("task_id", "unique_id", "problem_id", "question_id", "id")
TOKEN = re.compile(r"[A-Za-z0-9_]+|\S")
CHAT_MARKS = re.compile(
    r"<[^<>]*>|\[ (?:/ )?INST \]|\b(?:system|user|assistant|model|human|question|answer)\b|[\s:#]",
    re.I,
)
FORMULA_ENDS = re.compile(r"[\d+*/^=(×÷−-] *$")
FORMULA_GOES_ON = re.compile(r" *(?:[\d+*/^=!%()×÷−-]|[.,]\d)")

NO_MATCH = "that match no problem of --data"
SEVERAL = "that match several problems of --data, which an id column would tell apart"
AMID_TEXT = (
    "whose prompt adds text of its own to a problem of --data, and so may ask something else; an "
    "id column would join them"
)
LEFT_OUT = "whose problem in --data could not be read"

Id = tuple[str, str]
Frame = tuple[str, str]
"""The text before and after a problem, in a prompt that holds it."""


class Match(NamedTuple):
    """A response's problem or the reason why it has none, and any doubt about the match."""

    example: RawExample | str
    doubt: str | None = None


def ids_of(row: Row, ignored: Collection[str] = ()) -> list[Id]:
    """Return a row's ids, each with its column's name. 7, 7.0 and "7" are the same id."""
    found = []
    for name in IDS:
        value = row.get(name)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if name not in ignored and value is not None and (text := str(value).strip()):
            found.append((name, text))
    return found


def identity(example: RawExample) -> tuple[str, str | None, str | None]:
    """Return what makes two examples one problem: their text, their answer and their tests."""
    checks = getattr(example.checks, "job", example.checks)
    tests = fingerprints.of_data(checks) if checks else None
    return " ".join(example.text.split()), example.answer, tests


def _key(text: str) -> str:
    """Return the text with even spacing, so that `2+3` equals `2 + 3` and `1 2` is not `12`."""
    return " ".join(TOKEN.findall(text))


class Matcher:
    """Finds the problem that each response answers.

    `unread` holds the rows that gave no problem. Their responses must not go to another one.
    """

    def __init__(
        self,
        examples: Sequence[RawExample],
        unread: Sequence[RawExample] = (),
        ignored: Collection[str] = (),
    ) -> None:
        self.unread, self.ignored = set(map(id, unread)), ignored
        self.by_id: dict[Id, list[RawExample]] = defaultdict(list)
        self.by_text: dict[str, list[RawExample]] = defaultdict(list)
        for example in (*examples, *unread):
            self.by_text[_key(example.text)].append(example)
            for each in ids_of(example.columns, ignored):
                self.by_id[each].append(example)
        self.index = Index([same[0] for same in self.by_text.values()], split=TOKEN.findall)
        self.held: dict[str, list[tuple[str, Frame]]] = {}
        self.framed: dict[Frame, set[str]] = defaultdict(set)

    def learn_templates(self, prompts: Iterable[str | Messages | None]) -> None:
        """Note what surrounds the problems in these prompts. Call it before `match`."""
        for text in {text_of(prompt) for prompt in prompts if prompt}:
            self._held_in(text)

    def match(self, row: Row, prompt: str | Messages | None, where: str) -> Match:
        """Return a row's problem. `where` names the row, for the error if its ids mislead."""
        text = text_of(prompt) if prompt else ""
        by_text = self._by_text(text) if text else []
        known = [each for each in ids_of(row, self.ignored) if each in self.by_id]
        if not known:
            if by_text:
                return Match(self._only(by_text, prompt))
            return Match(AMID_TEXT if text and self._held_in(text) else NO_MATCH)
        by_id = min((self.by_id[each] for each in known), key=len)
        by_id = [e for e in by_id if set(known) <= set(ids_of(e.columns))]
        named = " and ".join(" ".join(each) for each in known)
        if not by_id:
            raise InputError(
                f"{where}: its {named} belong to different problems of --data. Name the column "
                f"that is no problem's id with --ignore-columns."
            )
        in_text = set(map(id, by_text))
        if both := [example for example in by_id if id(example) in in_text]:
            return Match(self._only(both, prompt))
        key = f" {_key(text)} "
        shown = [example for example in by_id if f" {_key(example.text)} " in key]
        if by_text and (not shown or key[1:-1] in self.by_text):
            first, second = by_id[0], by_text[0]
            raise InputError(
                f"{where}: its {named} is that of {first.source}, row {first.number}, but its "
                f"prompt is that of {second.source}, row {second.number}. Correct the ids, or "
                f"match by text with --ignore-columns {' '.join(name for name, _ in known)}."
            )
        doubt = "whose prompt differs from the problem with their id" if text else None
        return Match(self._only(shown or by_id, prompt), None if shown else doubt)

    def _only(self, examples: list[RawExample], prompt: str | Messages | None) -> RawExample | str:
        """Return the one problem that the examples amount to, or the reason why there is none."""
        if len(examples) > 1:
            examples = [each for each in examples if each.prompt == prompt] or examples
        first, *others = examples
        if id(first) in self.unread and not others:
            return LEFT_OUT
        for other in others:
            # A user's reward may read any column.
            apart = first.domain == "own" and other.columns != first.columns
            apart |= _key(other.text) != _key(first.text)
            if apart or identity(other)[1:] != identity(first)[1:]:
                return SEVERAL
        return LEFT_OUT if id(first) in self.unread else first

    def _by_text(self, text: str) -> list[RawExample]:
        """Return the problems that the text is, either bare or inside a template.

        A template is made of chat marks alone, or else surrounds other problems too.
        """
        if same := self.by_text.get(_key(text)):
            return same
        return [
            example
            for key, frame in self._held_in(text)
            if len(self.framed[frame]) > 1 or not CHAT_MARKS.sub("", " ".join(frame))
            for example in self.by_text[key]
        ]

    def _held_in(self, text: str) -> list[tuple[str, Frame]]:
        """Return the key and frame of each problem in the text that is no part of a longer one."""
        if text in self.held:
            return self.held[text]
        padded = f" {_key(text)} "
        spans = []
        for key in (_key(example.text) for example in self.index.within(text)):
            start = padded.find(f" {key} ")
            while start >= 0:
                spans.append((start, start + len(key) + 1, key))
                start = padded.find(f" {key} ", start + 1)
        tokens, found = list(TOKEN.finditer(text)) if spans else [], []
        for start, end, key in spans:
            if any(a <= start and end <= b and other != key for a, b, other in spans):
                continue
            first, last = tokens[padded.count(" ", 0, start)], tokens[padded.count(" ", 0, end) - 1]
            if not _inside_a_formula(text, first.start(), last.end()):
                found.append((key, frame := (padded[:start], padded[end:])))
                self.framed[frame].add(key)
        self.held[text] = found
        return found


def _inside_a_formula(text: str, start: int, end: int) -> bool:
    """Return whether `text[start:end]` begins or ends in mid-formula, as `2 + 3` in `2 + 3 * 4`."""
    before = text[max(start - 20, 0) : start].replace("\n", "|")
    if not text[start].isupper() and FORMULA_ENDS.search(before):
        return True
    closed = text[end - 1] in ".?。？" and not text[end : end + 1].isdigit()
    return not closed and bool(FORMULA_GOES_ON.match(text, end))

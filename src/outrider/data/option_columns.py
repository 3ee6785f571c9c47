"""The columns that hold a table's options, in each of the layouts that datasets use."""

import hashlib
import re
from collections.abc import Mapping
from string import ascii_lowercase
from typing import Any

from outrider.config.grading import GradingConfig
from outrider.data import choices, columns, option_lists
from outrider.data.columns import cell, find, is_blank, is_ignored, matching, structured
from outrider.data.files import Row
from outrider.data.sources import Table

LABELS = ("labels", "option_labels", "choice_labels", "options_labels", "choices_labels")
CORRECT = ("correct_answer", "right_answer", "correct_option", "correct_choice", "correct")
INCORRECT = re.compile(
    r"(?:(?:incorrect|wrong|false)(?:_?(?:answer|option|choice)s?)?|distractors?)_?(?:\d+|[a-j])?"
)


class OptionColumns:
    """Where a table keeps its options: in one column, in one each, or as correct and incorrect.

    `names` is empty if it has none. In the last layout, `correct` is the answer's column.
    """

    def __init__(self, table: Table, config: GradingConfig) -> None:
        self.seed = config.shuffle_seed or 0
        self.names: list[str] = []
        self.correct: str | None = None
        self.numbers: tuple[str, ...] = ()
        self.label_column = next(iter(matching(table, LABELS)), None)
        if config.built_in not in ("auto", "choice", None):
            return
        if column := find(table, columns.OPTIONS, config.options_column):
            self.names = [column]
        elif config.built_in:
            self.names = self._one_each(table) or self._correct_and_incorrect(table, config)
        unused = not any(map(self.is_filled, table.rows.values())) if self.names else True
        if unused or any(is_ignored(name, config) for name in self.names):
            self.names, self.correct = [], None

    def is_filled(self, row: Row) -> bool:
        """Return whether the row has anything in these columns."""
        return not all(is_blank(structured(cell(row, name))) for name in self.names)

    def of(self, row: Row, question: str = "") -> choices.Options:
        """Return the row's options, in the order in which the prompt shows them."""
        values = [cell(row, name) for name in self.names]
        if not self.correct:
            return choices.options_of(values[0] if len(values) == 1 else values)
        correct, *incorrect = values
        if len(incorrect) == 1 and isinstance(listed := structured(incorrect[0]), list):
            incorrect = listed
        texts = [str(value).strip() for value in (correct, *incorrect) if not is_blank(value)]
        if is_blank(correct) or not 1 < len(texts) <= len(ascii_lowercase):
            return ()
        if sorted(shown := option_lists.in_question(question)) == sorted(texts):
            return shown

        def key(text: str) -> bytes:
            keyed = f"{self.seed}\0{' '.join(question.split())}\0{text}"
            return hashlib.sha256(keyed.encode(errors="replace")).digest()

        return tuple(sorted(texts, key=key))

    def labels(self, row: Row) -> tuple[str, ...]:
        """Return the labels, such as 1 to 4, that the row itself gives its options, if any."""
        if self.numbers or len(self.names) != 1:
            return self.numbers
        value = structured(cell(row, self.names[0]))
        found: Any = structured(cell(row, self.label_column)) if self.label_column else None
        if isinstance(value, Mapping):
            found = value.get("label", found) if "text" in value else list(value)
        elif isinstance(value, str):
            found = option_lists.in_string(value)[0]
        elif isinstance(value, list) and all(isinstance(each, Mapping) for each in value):
            found = [each.get("label", each.get("key")) for each in value]
        elif isinstance(value, list) and choices.are_numbered(list(map(str, value))):
            found = option_lists.NUMBERS[: len(value)]
        labels = tuple(str(each).strip() for each in found) if type(found) in (list, tuple) else ()
        are_letters = all(len(label) == 1 and label.isalpha() for label in labels)
        # Numbers in another order, such as 0, 1, 0, mark the correct option and name none.
        return labels if are_letters or labels == option_lists.NUMBERS[: len(labels)] else ()

    def _one_each(self, table: Table) -> list[str]:
        for prefix in "", "option_", "choice_":
            if len(found := matching(table, [prefix + letter for letter in "abcdefghij"])) > 2:
                return found
        for prefix in "option", "option_", "choice", "choice_":
            found = matching(table, [f"{prefix}{number}" for number in range(10)])
            if len(found) > 1:
                self.numbers = tuple(name.strip()[-1] for name in found)
                return found
        return []

    def _correct_and_incorrect(self, table: Table, config: GradingConfig) -> list[str]:
        incorrect = [name for name in table.columns if INCORRECT.fullmatch(columns.plain(name))]
        # A lone wrong answer beside `answer` is more often a rejected solution than an option.
        several = len(incorrect) > 1 or any(name.lower().endswith("s") for name in incorrect)
        names = (*CORRECT, "answer") if several else CORRECT[:-1]
        self.correct = find(table, [names], config.answer_column) if incorrect else None
        if config.answer_column and not several:
            self.correct = None
        return [self.correct, *incorrect] if self.correct else []

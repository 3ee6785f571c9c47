"""Detecting what a table's columns mean, and reading each row as an example."""

import logging
import re
from itertools import islice
from typing import Any, NamedTuple

from outrider.config.grading import GradingConfig
from outrider.data import (
    choices,
    code_tasks,
    countdown_rows,
    inline_choices,
    references,
)
from outrider.data.answer_columns import answer_columns
from outrider.data.columns import cell, is_ignored, matching, missing
from outrider.data.files import Row
from outrider.data.messages import extended, text_of
from outrider.data.missing_verifier import refuse_records
from outrider.data.option_columns import OptionColumns
from outrider.data.prompt_columns import TEMPLATE_COLUMNS
from outrider.data.row_answers import ROWS_TO_DETECT_DOMAIN, RowAnswers
from outrider.data.row_prompts import RowPrompts
from outrider.data.sources import Table
from outrider.errors import InputError
from outrider.rewards.gym import GymEntry
from outrider.types import Messages

logger = logging.getLogger(__name__)


class RawExample(NamedTuple):
    """A problem before it is tokenised.

    `source` and `number` name its table and row. The other fields are those of `Problem`.
    """

    prompt: str | Messages
    answer: str | None
    columns: Row
    domain: str
    checks: Any
    source: str
    number: int

    @property
    def text(self) -> str:
        """The prompt's text. For a chat, this is the user's messages."""
        return text_of(self.prompt)


class ColumnMapping:
    """Which of a table's columns hold the prompt, the answer, the options and the tests.

    Columns that the config does not name are detected, and so is the `domain`, which selects the
    built-in verifier. The domain is `own` when only the user's rewards grade.
    """

    def __init__(self, table: Table, config: GradingConfig, needs_prompt: bool = True) -> None:
        self.table, self.config, self.needs_prompt = table, config, needs_prompt
        self.prompts, built_in = RowPrompts(table, config, needs_prompt), config.built_in
        self.prompt = self.prompts.column
        self.layout = OptionColumns(table, config)
        self.options = self.layout.names
        self.tests: list[str] = []
        if built_in in ("auto", "code"):
            self.tests = code_tasks.test_columns(table, config.tests_column)
        self.answer, spare = None if self.tests else self.layout.correct, None
        if not (self.tests or self.answer):
            self.answer, spare = answer_columns(table, config, self.prompt, bool(self.options))
        self.answers = RowAnswers(table, self.answer, spare, self.answer == self.prompt)
        self.domain = self._domain() if built_in == "auto" else built_in or "own"
        if self.domain in ("code", "gym") and not any(map(self.layout.of, table.rows.values())):
            self.options = []  # the column means something else here
        self.letter = next(iter(matching(table, inline_choices.LETTER_COLUMNS)), None)
        self.inline = self._has_inline_options()
        self._check_columns()
        self.form: str | None = config.answer_form
        if self.domain == "choice" and self.options and self.form not in choices.FORMS:
            self.form = "text" if self.layout.correct else self._choice_form()
        # The questions that have no options, in a table of multiple-choice ones.
        self.open_domain = self._open_domain() if self.domain == "choice" else self.domain

    def describe(self) -> dict[str, str]:
        """Return the columns in use, by role, for showing to the user."""
        answer = " or ".join(filter(None, [self.answer, self.answers.spare]))
        domain = self.domain
        if self.inline and domain != "choice":
            domain = f"choice where the answer is one of the options, and otherwise {domain}"
        used = {
            "prompt": self.prompts.describe(),
            "template": ", ".join(
                name
                for name in TEMPLATE_COLUMNS
                if name in self.table.columns and not is_ignored(name, self.config)
            ),
            "options": "in the question" if self.inline else ", ".join(self.options),
            "answer": f"{answer} ({self.form})" if answer and self.form else answer,
            "tests": ", ".join(self.tests),
            "graded as": domain if domain != "own" else None,
        }
        return {key: value for key, value in used.items() if value}

    def read(self, number: int, row: Row) -> RawExample | str:
        """Return the row's example, or the reason why the row is left out."""
        prompt = self.prompts.of(row)
        if reason := self.prompts.obstacle(row, prompt):
            return reason
        checks: Any = None
        prompt, answer = prompt or "", self.answers.of(row)
        if options := self.options and self.layout.of(row, text_of(prompt)):
            prompt = extended(prompt, lambda question: choices.with_options(question, options))
        elif self.domain == "own" and self.options and self.layout.is_filled(row):
            listed = cell(row, self.options[0])
            prompt = extended(prompt, lambda question: f"{question}\n{listed}")
        if self.domain in ("math", "text", "choice"):
            graded = self._graded(number, row, text_of(prompt), answer, options or ())
            if isinstance(graded, str):
                return graded
            answer, domain, checks = graded
            return RawExample(prompt, answer, row, domain, checks, self.table.name, number)
        if self.domain == "countdown" and self.prompts.is_puzzle:
            if not (puzzle := countdown_rows.puzzle_of(row)):
                return "with no whole numbers and target"
            checks, answer = puzzle[0], str(puzzle[1])
        elif self.domain == "code":
            task = code_tasks.code_task(row, self.tests, text_of(prompt))
            if not task:
                return f"with no readable tests in {', '.join(self.tests)}"
            checks, addition = task
            prompt = extended(prompt, lambda question: question + addition)
        elif self.domain == "gym":
            answer, checks = row["answer"], GymEntry.of(row)
        return RawExample(prompt, answer, row, self.domain, checks, self.table.name, number)

    def _graded(
        self, number: int, row: Row, question: str, answer: str | None, options: choices.Options
    ) -> tuple[str, str, Any] | str:
        """Return a row's answer, domain and checks, or the reason why it is left out."""
        if options and self.domain == "choice":
            assert self.form
            if self.layout.correct:
                answer = str(cell(row, self.layout.correct)).strip()
            labels = self.layout.labels(row) if self.form == "label" else ()
            form = "text" if self.layout.correct else self.form
            letter = answer and choices.letter_of(answer, options, form, labels)
            if not letter:
                return f"whose {self.answer} is none of its options"
            return letter, "choice", options
        if self.options and self.layout.is_filled(row):
            return f"whose {', '.join(self.options)} cannot be split into options"
        if self.inline or self.domain == "choice":
            if isinstance(found := self._inline_choice(row, question), str):
                return found
            if found:
                return found[0], "choice", found[1]
        if self.domain == "choice":
            # Only where the other answers are letters can this one not be an option's.
            is_open = (
                self.form == "letter" and answer and not re.fullmatch(r"\W*[A-Z]+\W*|[a-z]", answer)
            )
            if not is_open or self.config.built_in != "auto":
                return "with no options"
        return self.answers.checked(number, row, question, answer, self.open_domain, self.form)

    def _inline_choice(self, row: Row, question: str) -> tuple[str, choices.Options] | str | None:
        letter = references.reference_of(cell(row, self.letter)) if self.letter else None
        return inline_choices.inline_choice(question, self.answers.of(row), letter)

    def _has_inline_options(self) -> bool:
        may_have = self.config.built_in in ("auto", "choice") and not self.options
        if not may_have or self.domain not in ("math", "text", "choice"):
            return False
        rows = list(self.table.rows.values())
        rows = rows[:: -(-len(rows) // ROWS_TO_DETECT_DOMAIN)]
        found = (self._inline_choice(row, text_of(self.prompts.of(row) or "")) for row in rows)
        least = 0 if self.domain == "choice" else inline_choices.LEAST_SHARE * len(rows)
        return sum(isinstance(each, tuple) for each in found) > least

    def _choice_form(self) -> str:
        rows = ((self.answers.of(row), row) for row in self.table.rows.values())
        read = [(a, self.layout.of(row), self.layout.labels(row)) for a, row in rows if a]
        return choices.answer_form(self.table.name, read)

    def _domain(self) -> str:
        if "gym_entry" in self.table.columns:
            return "gym"
        if self.tests:
            return "code"
        if self.prompts.is_puzzle:
            return "countdown"
        return "choice" if self.options else self._open_domain()

    def _open_domain(self) -> str:
        rows = (row for row in self.table.rows.values() if not self.layout.is_filled(row))
        cells = map(self.answers.cell, islice(rows, ROWS_TO_DETECT_DOMAIN))
        firsts = (value[0] if isinstance(value, list) and value else value for value in cells)
        found = list(filter(None, map(references.reference_of, firsts)))
        return "text" if self.answers.symbols or references.mostly_words(found) else "math"

    def _check_columns(self) -> None:
        table, rows = self.table, self.table.rows.values()
        if self.domain == "choice" and self.options and not any(map(self.layout.of, rows)):
            raise InputError(
                f"{table.name}: {', '.join(self.options)} cannot be split into options. Give a "
                f"list, or text such as `A) 4 B) 6`, or add --ignore-columns {self.options[0]}."
            )
        if self.domain in ("math", "text") and self.answer:
            is_chat = isinstance(self.prompts.of(next(iter(rows))), list)
            refuse_records(table.name, self.answer, self.answers.first_cells, is_chat)
        if self.layout.correct and not self.needs_prompt:
            logger.warning(
                f"{table.name} does not say in which order its options were shown. A response "
                f"that gives a letter is graded by the order that `outrider data` shows."
            )
        if self.prompts.is_puzzle and self.domain == "countdown":
            return
        if self.domain == "code" and not self.tests:
            raise missing(self.table, "tests", "Name it with --tests-column.")
        if self.domain == "choice" and not (self.options or self.inline):
            raise missing(self.table, "options", "Name it with --options-column.")
        if self.domain == "countdown" and "numbers" not in self.table.columns:
            raise missing(self.table, "numbers", "The countdown reward needs it.")
        if self.domain not in ("code", "own") and not self.answer:
            raise missing(self.table, "answer", "Name it with --answer-column, or give a --reward.")

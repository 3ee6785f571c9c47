"""Detecting what a table's columns mean, and reading each row as an example."""

import re
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, NamedTuple

from outrider.config.grading import GradingConfig
from outrider.data import choices, code_tasks, columns, references
from outrider.data.columns import cell, find, matching, missing
from outrider.data.files import Row
from outrider.data.prompt_columns import MEDIA_COLUMNS, TEMPLATE_COLUMNS, is_filled
from outrider.data.sources import Table
from outrider.errors import InputError
from outrider.rewards.gym import GymEntry
from outrider.rewards.notation import canonical
from outrider.types import Messages

PLACEHOLDER = re.compile(r"\{([\w. -]+)\}")
ROWS_TO_DETECT_DOMAIN = 500
LONGEST_PROMPT = 2_000_000
"""In characters, or about half a million tokens. A longer prompt is left out untokenised."""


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


def text_of(prompt: str | Messages) -> str:
    """Return a prompt's text. For a chat, this is the user's messages."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(message["content"] for message in prompt if message["role"] == "user")


def prompt_of(value: Any) -> str | Messages | None:
    """Return the text or chat messages in a cell, or None if it holds neither."""
    if isinstance(value, str) and not re.match(r"""\[\s*\{\s*["'](?:role|content)""", value):
        return value if value.strip() else None
    value = columns.structured(value.tolist() if hasattr(value, "tolist") else value)
    is_chat = isinstance(value, list) and all(
        isinstance(message, dict) and "role" in message and isinstance(message.get("content"), str)
        for message in value
    )
    return value if is_chat and value else None


def is_ignored(column: str, config: GradingConfig) -> bool:
    """Return whether --ignore-columns names the column."""
    return column.strip().lower() in (name.lower() for name in config.ignore_columns)


def _characters(prompt: str | Messages) -> int:
    return len(prompt) if isinstance(prompt, str) else sum(len(m["content"]) for m in prompt)


class ColumnMapping:
    """Which of a table's columns hold the prompt, the answer, the options and the tests.

    Columns that the config does not name are detected, and so is the `domain`, which selects the
    built-in verifier. The domain is `own` when only the user's rewards grade.
    """

    def __init__(self, table: Table, config: GradingConfig, needs_prompt: bool = True) -> None:
        self.table, self.config, self.needs_prompt = table, config, needs_prompt
        self.template, built_in = config.prompt_template, config.built_in
        self._find_prompt()
        self.media = [
            column
            for column in matching(table, MEDIA_COLUMNS if needs_prompt else ())
            if not is_ignored(column, config) and f"{{{column}}}" not in (self.template or "")
        ]
        self.options = self._option_columns()
        self.tests: list[str] = []
        if built_in in ("auto", "code"):
            self.tests = code_tasks.test_columns(table, config.tests_column)
        self.answer = None if self.tests else self._answer_column()
        self.domain = self._domain() if built_in == "auto" else built_in or "own"
        self._check_columns()
        self.form: str | None = config.answer_form
        if self.domain == "choice" and self.form not in choices.FORMS:
            pairs = ((self._reference(row), self._options(row)) for row in table.rows.values())
            self.form = choices.answer_form(table.name, [(a, o) for a, o in pairs if a])

    def describe(self) -> dict[str, str]:
        """Return the columns in use, by role, for showing to the user."""
        used = {
            "prompt": self.template or " + ".join(filter(None, [self.context, self.prompt])),
            "template": ", ".join(
                name
                for name in TEMPLATE_COLUMNS
                if name in self.table.columns and not is_ignored(name, self.config)
            ),
            "options": ", ".join(self.options),
            "answer": f"{self.answer} ({self.form})" if self.answer and self.form else self.answer,
            "tests": ", ".join(self.tests),
            "graded as": self.domain if self.domain != "own" else None,
        }
        return {key: value for key, value in used.items() if value}

    def read(self, number: int, row: Row) -> RawExample | str:
        """Return the row's example, or the reason why the row is left out."""
        prompt = self._prompt(row)
        if prompt is None and self.needs_prompt:
            return f"with no text or chat in {self.prompt or 'a column of the template'}"
        if prompt and _characters(prompt) > LONGEST_PROMPT:
            return f"whose prompt is past the limit of {LONGEST_PROMPT:,} characters"
        for column in self.media:
            if is_filled(cell(row, column)):
                return (
                    f"whose {column} a text model cannot be shown; --ignore-columns {column} "
                    f"would pose them without it"
                )
        checks: Any = None
        prompt, answer = prompt or "", self._reference(row)
        if options := self.options and self._options(row):
            prompt = extended(prompt, lambda question: choices.with_options(question, options))
        if self.domain in ("math", "text"):
            checks = self._alternatives(number, row) if answer is None else None
            if checks:
                if self.form == "any":
                    answer = checks[0]
                else:
                    answer, checks = ", ".join(checks), None
            if answer is None:
                return f"with no readable answer in {self.answer}"
            if self.domain == "math" and (
                reason := references.unreadable_as_math(answer, self.table.from_sheet)
            ):
                return reason
        elif self.domain == "choice":
            assert self.form
            answer, checks = answer and choices.letter_of(answer, options or (), self.form), options
            if not answer:
                return f"whose {self.answer} is none of its options"
        elif self.domain == "code":
            task = code_tasks.code_task(row, self.tests, text_of(prompt))
            if not task:
                return f"with no readable tests in {', '.join(self.tests)}"
            checks, addition = task
            prompt = extended(prompt, lambda question: question + addition)
        elif self.domain == "gym":
            answer, checks = row["answer"], GymEntry.of(row)
        return RawExample(prompt, answer, row, self.domain, checks, self.table.name, number)

    def _find_prompt(self) -> None:
        table, named = self.table, self.config.prompt_column
        self.prompt = self.context = None
        if self.template:
            if not any(name in table.columns for name in PLACEHOLDER.findall(self.template)):
                raise missing(table, "--prompt-template", "Write them as {column}.")
            # Refuse a placeholder that names no column. Braces that follow a command or another
            # group are LaTeX, and are not checked.
            for name in re.findall(r"(?:^|[\s(:\"'])\{(\w{2,})\}", self.template):
                find(table, (), name)
            return
        is_verl_format = "reward_model.ground_truth" in table.columns
        flag = None if is_verl_format or not self.needs_prompt else "--prompt-column"
        self.prompt = find(table, columns.PROMPT, named, flag, prompt_of)
        if self.prompt is None and self.needs_prompt:
            raise missing(table, "prompt", "Name it with --prompt-column or --prompt-template.")
        context = None if named or is_verl_format else find(table, columns.CONTEXT)
        self.context = context if context != self.prompt else None

    def _option_columns(self) -> list[str]:
        if self.config.built_in not in ("auto", "choice", None):
            return []
        if column := find(self.table, columns.OPTIONS, self.config.options_column):
            return [column]
        for prefix in "", "option_", "choice_":
            found = matching(self.table, [prefix + letter for letter in "abcdefghij"])
            if len(found) > 2 and self.config.built_in:
                return found
        return []

    def _answer_column(self) -> str | None:
        def value(cell: Any) -> str | None:
            return (reference := references.reference_of(cell)) and canonical(reference)

        flag = "--answer-column" if self.config.built_in else None
        tiers = [*columns.ANSWER]
        if self.options:
            tiers.insert(2, ("correct",))
            flag = None  # some datasets give both the letter and the index, which differ as text
        if self.prompt and self.prompt.lower() == "messages":
            tiers.append(("messages",))
        return find(self.table, tiers, self.config.answer_column, flag, value)

    def _domain(self) -> str:
        if "gym_entry" in self.table.columns:
            return "gym"
        rows = list(islice(self.table.rows.values(), ROWS_TO_DETECT_DOMAIN))
        if self.tests:
            return "code"
        if any(map(self._options, rows)):
            return "choice"
        cells = (cell(row, self.answer or "") for row in rows)
        firsts = (value[0] if isinstance(value, list) and value else value for value in cells)
        found = list(filter(None, map(references.reference_of, firsts)))
        return "text" if references.mostly_words(found) else "math"

    def _check_columns(self) -> None:
        if self.domain == "code" and not self.tests:
            raise missing(self.table, "tests", "Name it with --tests-column.")
        if self.domain == "choice" and not self.options:
            raise missing(self.table, "options", "Name it with --options-column.")
        if self.domain == "countdown" and "numbers" not in self.table.columns:
            raise missing(self.table, "numbers", "The countdown reward needs it.")
        if self.domain not in ("code", "own") and not self.answer:
            raise missing(self.table, "answer", "Name it with --answer-column, or give a --reward.")

    def _prompt(self, row: Row) -> str | Messages | None:
        if self.template:
            known = [
                name for name in PLACEHOLDER.findall(self.template) if name in self.table.columns
            ]
            values = {name: cell(row, name) for name in known}
            if None in values.values():
                return None
            return PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), self.template)
        prompt = prompt_of(cell(row, self.prompt)) if self.prompt else None
        if self.context and isinstance(context := cell(row, self.context), str):
            context, question = context.strip(), prompt or ""
            if isinstance(question, str) and context not in question:
                return (
                    f"{context} {question}" if question or self.context == "instruction" else None
                )
        if self.prompt and self.prompt.lower() == "messages" and _final_reply(prompt):
            return prompt[:-1] or None  # type: ignore[index]
        return prompt

    def _reference(self, row: Row) -> str | None:
        if not self.answer:
            return None
        value = cell(row, self.answer)
        return references.reference_of(
            _final_reply(prompt_of(value)) if self.answer == self.prompt else value
        )

    def _options(self, row: Row) -> choices.Options:
        values = [cell(row, column) for column in self.options]
        return choices.options_of(values[0] if len(values) == 1 else values)

    def _alternatives(self, number: int, row: Row) -> tuple[str, ...] | None:
        value = cell(row, self.answer or "")
        value = value.get("text") if isinstance(value, Mapping) else value  # as in SQuAD
        listed = map(references.reference_of, value if isinstance(value, list) else [])
        found = tuple(dict.fromkeys(filter(None, listed)))
        if len(found) > 1 and self.form not in ("any", "all"):
            raise InputError(
                f"{self.table.name}, row {number}: the answer is a list. Is any one of its members "
                f"right, or are all needed? Say which with --answer-form any or all."
            )
        return found


def _final_reply(prompt: str | Messages | None) -> str | None:
    """Return the content of a chat's last message if it is the assistant's, or else None.

    A conversation that was saved complete ends in its solution, which the model must not see.
    """
    ends_in_one = isinstance(prompt, list) and prompt[-1]["role"] == "assistant"
    return prompt[-1]["content"] if ends_in_one else None  # type: ignore[index]


def extended(prompt: str | Messages, change: Callable[[str], str]) -> str | Messages:
    """Return the prompt with `change` applied to its text, or to the user's last message."""
    if isinstance(prompt, str):
        return change(prompt)
    last = max((i for i, message in enumerate(prompt) if message["role"] == "user"), default=0)
    return [m | {"content": change(m["content"])} if i == last else m for i, m in enumerate(prompt)]

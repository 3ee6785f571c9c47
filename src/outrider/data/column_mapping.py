"""Detecting what a table's columns mean, and reading each row as an example."""

import logging
import re
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from outrider.config.grading import GradingConfig
from outrider.data import (
    accounting,
    choices,
    code_tasks,
    columns,
    countdown_rows,
    inline_choices,
    list_answers,
    references,
)
from outrider.data.answer_columns import answer_columns
from outrider.data.chat_markup import in_question, is_prefill
from outrider.data.columns import cell, find, is_blank, is_ignored, matching, missing
from outrider.data.files import Row
from outrider.data.missing_verifier import refuse_records
from outrider.data.option_columns import OptionColumns
from outrider.data.prompt_columns import MEDIA_COLUMNS, TEMPLATE_COLUMNS, is_filled
from outrider.data.sources import Table
from outrider.errors import InputError
from outrider.rewards.gym import GymEntry
from outrider.rewards.ordered_lists import OrderedList
from outrider.types import Messages

logger = logging.getLogger(__name__)

PLACEHOLDER = re.compile(r"\{([\w. -]+)\}")
ROWS_TO_DETECT_DOMAIN = 500
LONGEST_PROMPT = 2_000_000
"""In characters, or about half a million tokens. A longer prompt is left out untokenised."""
ROLES = {
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
    "system": "system",
}
"""The role for each `from` of a ShareGPT chat."""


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
    if isinstance(value, str) and not re.match(
        r"""\[\s*\{\s*["'](?:role|content|from|value)""", value
    ):
        return value if value.strip() else None
    value = columns.structured(value.tolist() if hasattr(value, "tolist") else value)
    value = list(map(_message, value)) if isinstance(value, list) else value
    is_chat = isinstance(value, list) and all(
        isinstance(message, dict) and "role" in message and isinstance(message.get("content"), str)
        for message in value
    )
    return value if is_chat and value else None


def _message(turn: Any) -> Any:
    """Return a `from` and `value` turn as a chat message, and anything else as it is."""
    if isinstance(turn, dict) and "role" not in turn and str(turn.get("from")).lower() in ROLES:
        return {"role": ROLES[turn["from"].lower()], "content": turn.get("value")}
    return turn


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
        self.layout = OptionColumns(table, config)
        self.options = self.layout.names
        self.tests: list[str] = []
        if built_in in ("auto", "code"):
            self.tests = code_tasks.test_columns(table, config.tests_column)
        self.spare_answer: str | None = None
        """The column that holds the answer in the rows where `answer` is blank."""
        self.answer = None if self.tests else self.layout.correct
        if not (self.tests or self.answer):
            found = answer_columns(table, config, self.prompt, bool(self.options))
            self.answer, self.spare_answer = found
        self.symbols = references.mostly_symbols(self._first_answers())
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
        answer = " or ".join(filter(None, [self.answer, self.spare_answer]))
        domain = self.domain
        if self.inline and domain != "choice":
            domain = f"choice where the answer is one of the options, and otherwise {domain}"
        used = {
            "prompt": self.template or " + ".join(filter(None, [self.context, self.prompt])),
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
        if self.context and _context_of(cell(row, self.context)) is None:
            return (
                f"whose {self.context} is not text; --ignore-columns {self.context} would pose "
                f"them without it"
            )
        checks: Any = None
        prompt, answer = prompt or "", self._reference(row)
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
        if self.domain == "countdown" and self.is_puzzle:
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
        return self._open_answer(number, row, question, answer)

    def _open_answer(
        self, number: int, row: Row, question: str, answer: str | None
    ) -> tuple[str, str, Any] | str:
        domain, value = self.open_domain, self._answer_cell(row)
        if answer is None and (members := list_answers.members_of(value)):
            form = list_answers.form_of(value, row, question, self.form) if members[1:] else "any"
            if form is None:
                raise InputError(
                    f"{self.table.name}, row {number}: the answer is a list. Is any one of its "
                    f"members right, or are all needed, perhaps in their order? Say which with "
                    f"--answer-form any, all or ordered."
                )
            if form != "any" and isinstance(value, list) and len(members) < len(value):
                return f"with a list in {self.answer} of which a member cannot be read"
            checks = tuple(dict.fromkeys(members)) if form == "any" else None
            answer = checks[0] if checks else ", ".join(members)
            if form == "ordered" and domain == "math":
                answer = f"[{answer}]"
                checks = OrderedList([answer])
        elif (
            answer and answer[0] == "[" and domain == "math" and list_answers.is_typed_as_list(row)
        ):
            checks = OrderedList([answer])
        else:
            checks = references.spellings(answer) if answer and self.symbols else None
        if answer is None:
            return f"with no readable answer in {self.answer}"
        if domain == "math":
            if (answer := accounting.signed(answer, question, self.table.from_sheet)) is None:
                return accounting.AMBIGUOUS
            if reason := references.unreadable_as_math(answer, self.table.from_sheet):
                return reason
        return answer, domain, checks

    def _inline_choice(self, row: Row, question: str) -> tuple[str, choices.Options] | str | None:
        letter = references.reference_of(cell(row, self.letter)) if self.letter else None
        return inline_choices.inline_choice(question, self._reference(row), letter)

    def _has_inline_options(self) -> bool:
        may_have = self.config.built_in in ("auto", "choice") and not self.options
        if not may_have or self.domain not in ("math", "text", "choice"):
            return False
        rows = list(self.table.rows.values())
        rows = rows[:: -(-len(rows) // ROWS_TO_DETECT_DOMAIN)]
        found = (self._inline_choice(row, text_of(self._prompt(row) or "")) for row in rows)
        least = 0 if self.domain == "choice" else inline_choices.LEAST_SHARE * len(rows)
        return sum(isinstance(each, tuple) for each in found) > least

    def _choice_form(self) -> str:
        rows = ((self._reference(row), row) for row in self.table.rows.values())
        read = [(a, self.layout.of(row), self.layout.labels(row)) for a, row in rows if a]
        return choices.answer_form(self.table.name, read)

    def _find_prompt(self) -> None:
        table, named = self.table, self.config.prompt_column
        self.prompt = self.context = None
        self.is_puzzle = self.config.built_in in ("auto", "countdown") and (
            countdown_rows.is_countdown(table, find(table, columns.PROMPT, named))
        )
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
        if self.prompt is None and self.needs_prompt and not self.is_puzzle:
            raise missing(table, "prompt", "Name it with --prompt-column or --prompt-template.")
        context = None if named or is_verl_format else find(table, columns.CONTEXT)
        is_used = context and context != self.prompt and not is_ignored(context, self.config)
        self.context = context if is_used else None

    def _answer_cell(self, row: Row) -> Any:
        value = cell(row, self.answer or "")
        return cell(row, self.spare_answer) if self.spare_answer and is_blank(value) else value

    def _first_answers(self) -> list[Any]:
        return list(map(self._answer_cell, islice(self.table.rows.values(), ROWS_TO_DETECT_DOMAIN)))

    def _domain(self) -> str:
        if "gym_entry" in self.table.columns:
            return "gym"
        if self.tests:
            return "code"
        if self.is_puzzle:
            return "countdown"
        return "choice" if self.options else self._open_domain()

    def _open_domain(self) -> str:
        rows = (row for row in self.table.rows.values() if not self.layout.is_filled(row))
        cells = map(self._answer_cell, islice(rows, ROWS_TO_DETECT_DOMAIN))
        firsts = (value[0] if isinstance(value, list) and value else value for value in cells)
        found = list(filter(None, map(references.reference_of, firsts)))
        return "text" if self.symbols or references.mostly_words(found) else "math"

    def _check_columns(self) -> None:
        table, rows = self.table, self.table.rows.values()
        if self.domain == "choice" and self.options and not any(map(self.layout.of, rows)):
            raise InputError(
                f"{table.name}: {', '.join(self.options)} cannot be split into options. Give a "
                f"list, or text such as `A) 4 B) 6`, or add --ignore-columns {self.options[0]}."
            )
        if self.domain in ("math", "text") and self.answer:
            is_chat = isinstance(self._prompt(next(iter(rows))), list)
            refuse_records(table.name, self.answer, self._first_answers(), is_chat)
        if self.layout.correct and not self.needs_prompt:
            logger.warning(
                f"{table.name} does not say in which order its options were shown. A response "
                f"that gives a letter is graded by the order that `outrider data` shows."
            )
        if self.is_puzzle and self.domain == "countdown":
            return
        if self.domain == "code" and not self.tests:
            raise missing(self.table, "tests", "Name it with --tests-column.")
        if self.domain == "choice" and not (self.options or self.inline):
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
        if not self.prompt and self.is_puzzle and (puzzle := countdown_rows.puzzle_of(row)):
            return countdown_rows.PROMPT.format(numbers=list(puzzle[0]), target=puzzle[1])
        context = _context_of(cell(row, self.context)) if self.context else None
        if context and not isinstance(prompt, list) and context not in (prompt or ""):
            return f"{context} {prompt or ''}" if prompt or self.context == "instruction" else None
        if (
            context
            and isinstance(prompt, list)
            and not any(context in m["content"] for m in prompt)
        ):
            prompt = extended(prompt, lambda question: f"{context} {question}")
        if self.prompt and self.prompt.lower() in columns.CHATS and _final_reply(prompt):
            return prompt[:-1] or None  # type: ignore[index]
        return prompt

    def _reference(self, row: Row) -> str | None:
        if not self.answer:
            return None
        value = self._answer_cell(row)
        if self.symbols and isinstance(value, str):
            return value.strip() or None  # here `-` and `?` are answers, and no placeholders
        return references.reference_of(
            _final_reply(prompt_of(value)) if self.answer == self.prompt else value
        )


def _context_of(value: Any) -> str | None:
    """Return the text of a passage, which may be a list of paragraphs, or None if it is no text."""
    if is_blank(value):
        return ""
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n".join(value).strip()
    return str(value).strip() if isinstance(value, str | int | float) else None


def _final_reply(prompt: str | Messages | None) -> str | None:
    """Return the content of a chat's last message if it is the assistant's, and no prefill.

    A conversation that was saved complete ends in its solution, which the model must not see.
    """
    ends_in_one = isinstance(prompt, list) and prompt[-1]["role"] == "assistant"
    reply = prompt[-1]["content"] if ends_in_one else None  # type: ignore[index]
    return None if reply and is_prefill(reply) else reply


def extended(prompt: str | Messages, change: Callable[[str], str]) -> str | Messages:
    """Return the prompt with `change` applied to its text, or to the user's last message."""
    if isinstance(prompt, str):
        return in_question(prompt, change)
    last = max((i for i, message in enumerate(prompt) if message["role"] == "user"), default=0)
    content = in_question(prompt[last]["content"], change)
    return [m | {"content": content} if i == last else m for i, m in enumerate(prompt)]

"""Finding the columns that make up a table's prompts, and reading each row's prompt."""

import re
from typing import Any

from outrider.config.episodes import EMPTY_PROMPT
from outrider.config.grading import GradingConfig
from outrider.data import columns, countdown_rows
from outrider.data.columns import cell, find, is_blank, is_ignored, matching, missing
from outrider.data.files import Row
from outrider.data.messages import ends_in_tool_call, extended, final_reply, media_in, prompt_of
from outrider.data.prompt_columns import MEDIA_COLUMNS, is_filled
from outrider.data.sources import Table
from outrider.types import Messages

PLACEHOLDER = re.compile(r"\{([\w. -]+)\}")
LONGEST_PROMPT = 2_000_000
"""In characters, or about half a million tokens. A longer prompt is left out untokenised."""


class RowPrompts:
    """A table's prompts: from a template, or from a `column` with an optional `context` before it.

    Unless they are `needed`, the table and its rows may have none.
    """

    def __init__(self, table: Table, config: GradingConfig, needed: bool) -> None:
        self.table, self.needed, self.template = table, needed, config.prompt_template
        self.column: str | None = None
        self.context: str | None = None
        self.optional = config.has_environment
        """Whether a row may leave its prompt to the environment's `reset`."""
        self.is_puzzle = config.built_in in ("auto", "countdown") and (
            countdown_rows.is_countdown(table, find(table, columns.PROMPT, config.prompt_column))
        )
        if self.template:
            self._check_template(self.template)
        else:
            self._find_columns(config)
        self.media = [
            column
            for column in matching(table, MEDIA_COLUMNS if needed else ())
            if not is_ignored(column, config) and f"{{{column}}}" not in (self.template or "")
        ]

    def describe(self) -> str:
        """Return the template or the columns, for showing to the user."""
        return self.template or " + ".join(filter(None, [self.context, self.column]))

    def of(self, row: Row) -> str | Messages | None:
        """Return the row's prompt, or None if it has none."""
        if self.template:
            known = [
                name for name in PLACEHOLDER.findall(self.template) if name in self.table.columns
            ]
            values = {name: cell(row, name) for name in known}
            if None in values.values():
                return None
            return PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), self.template)
        prompt = prompt_of(cell(row, self.column)) if self.column else None
        if not self.column and self.is_puzzle and (puzzle := countdown_rows.puzzle_of(row)):
            return countdown_rows.PROMPT.format(numbers=list(puzzle[0]), target=puzzle[1])
        if self.optional and (not self.column or is_blank(cell(row, self.column))):
            return EMPTY_PROMPT
        context = _context_of(cell(row, self.context)) if self.context else None
        if context and not isinstance(prompt, list) and context not in (prompt or ""):
            return f"{context} {prompt or ''}" if prompt or self.context == "instruction" else None
        if (
            context
            and isinstance(prompt, list)
            and not any(context in m["content"] for m in prompt)
        ):
            prompt = extended(prompt, lambda question: f"{context} {question}")
        is_conversation = self.column and self.column.lower() in columns.CHATS
        if is_conversation and (final_reply(prompt) or ends_in_tool_call(prompt)):
            return prompt[:-1] or None  # type: ignore[index]
        return prompt

    def obstacle(self, row: Row, prompt: str | Messages | None) -> str | None:
        """Return the reason why the row cannot be posed with its prompt, or None if it can."""
        if prompt is None and self.needed:
            if self.column and (kind := media_in(cell(row, self.column))):
                return f"whose chat has a part of type {kind:.40}, which a text model cannot read"
            return f"with no text or chat in {self.column or 'a column of the template'}"
        if prompt and _characters(prompt) > LONGEST_PROMPT:
            return f"whose prompt is past the limit of {LONGEST_PROMPT:,} characters"
        if self.needed and ends_in_tool_call(prompt):
            return "whose chat ends in a tool call that has no result"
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
        return None

    def _check_template(self, template: str) -> None:
        if not any(name in self.table.columns for name in PLACEHOLDER.findall(template)):
            raise missing(self.table, "--prompt-template", "Write them as {column}.")
        # Refuse a placeholder that names no column. Braces that follow a command or another group
        # are LaTeX, and are not checked.
        for name in re.findall(r"(?:^|[\s(:\"'])\{(\w{2,})\}", template):
            find(self.table, (), name)

    def _find_columns(self, config: GradingConfig) -> None:
        table, named = self.table, config.prompt_column
        is_verl_format = "reward_model.ground_truth" in table.columns
        flag = None if is_verl_format or not self.needed else "--prompt-column"
        self.column = find(table, columns.PROMPT, named, flag, prompt_of)
        if self.column is None and self.needed and not (self.is_puzzle or self.optional):
            raise missing(table, "prompt", "Name it with --prompt-column or --prompt-template.")
        context = None if named or is_verl_format else find(table, columns.CONTEXT)
        is_used = context and context != self.column and not is_ignored(context, config)
        self.context = context if is_used else None


def _characters(prompt: str | Messages) -> int:
    return len(prompt) if isinstance(prompt, str) else sum(len(m["content"]) for m in prompt)


def _context_of(value: Any) -> str | None:
    """Return the text of a passage, which may be a list of paragraphs, or None if it is no text."""
    if is_blank(value):
        return ""
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n".join(value).strip()
    return str(value).strip() if isinstance(value, str | int | float) else None

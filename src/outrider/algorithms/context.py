"""What a method can use beside its rollouts: new prompts, the frozen base, and the run folder."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from outrider import distributed
from outrider.data.column_mapping import RawExample
from outrider.data.overlap import LEAST_WORDS, Index
from outrider.models.reference import ReferenceModel
from outrider.rollouts.runtime import Runtime
from outrider.runs.folder import METHOD_LOGS, RunFolder
from outrider.storage import read_rows
from outrider.types import Kind, Messages, Problem


class MethodContext:
    def __init__(self, runtime: Runtime, base: ReferenceModel, folder: RunFolder) -> None:
        self.runtime, self.base, self.folder = runtime, base, folder
        self.problems, self.display = runtime.training, runtime.display
        self.step = 0
        self.tokens_beforehand = 0
        """What a method generated before the first step. It counts towards --total-tokens."""
        config = runtime.config
        limits = [runtime.source.context_length, runtime.room]
        self.room = min(filter(None, limits)) - config.max_new_tokens

    def pose(
        self, prompts: Sequence[tuple[str | Messages, Problem]], kind: Kind
    ) -> list[Problem | None]:
        """New prompts, each to be graded as the problem beside it is. None if one is too long."""
        items = [
            RawExample(text, p.answer, p.columns, p.domain, p.checks, "", 0) for text, p in prompts
        ]
        posed = []
        for new, (prompt, old) in zip(self.runtime.builder.problems(items), prompts, strict=True):
            # A reward function gets text for text, even where worked examples made a chat of it.
            shown = prompt if isinstance(prompt, type(old.prompt)) else old.prompt
            posed.append(self._fitting(replace(new, prompt=shown, kind=kind)))
        return posed

    def ask(self, conversations: Sequence[Messages]) -> list[Problem | None]:
        """Prompts that get no instruction or examples, and whose responses go ungraded."""
        builder = self.runtime.builder
        texts = list(map(builder.render_messages, conversations))
        return [
            self._fitting(
                Problem(
                    chat,
                    None,
                    tokens,
                    {},
                    text.rstrip().endswith("<think>"),
                    "own",
                    kind="synthesis",
                )
            )
            for chat, text, tokens in zip(conversations, texts, builder.encode(texts), strict=True)
        ]

    def is_held_out(self, text: str) -> bool:
        return bool(self._held_out.within(text))

    def log(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        """Add rows to method/NAME.jsonl. A resume removes those that it will repeat."""
        self.folder.log(f"{METHOD_LOGS}/{name}.jsonl", self.step, rows)

    @distributed.once
    def recall(self, name: str) -> list[dict[str, Any]]:
        """The rows that `log` added in earlier steps."""
        rows = read_rows(self.folder.path / METHOD_LOGS / f"{name}.jsonl")
        return [row for row in rows if row["step"] < self.step]

    @cached_property
    def _held_out(self) -> Index:
        return Index([item for each in self.runtime.held_out for item in each.items], LEAST_WORDS)

    def _fitting(self, problem: Problem) -> Problem | None:
        return problem if 0 < len(problem.tokens) <= self.room else None

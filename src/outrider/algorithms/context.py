"""What a method can use beside its rollouts: new prompts, the base model, and the run folder."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from outrider import distributed
from outrider.config.sampling import SamplingParams
from outrider.data.chat_markup import thinking_of
from outrider.data.column_mapping import RawExample
from outrider.data.overlap import LEAST_WORDS, Index
from outrider.rollouts.step import Rollouts
from outrider.runs.folder import METHOD_LOGS, RunFolder
from outrider.storage import read_rows
from outrider.types import Messages, Problem

if TYPE_CHECKING:
    from outrider.models.reference import ReferenceModel
    from outrider.rollouts.runtime import Runtime


class MethodContext:
    """What `Part.start` receives. It builds new prompts, embeds text and keeps logs."""

    def __init__(
        self, runtime: "Runtime", base: "ReferenceModel", folder: RunFolder, params: SamplingParams
    ) -> None:
        self.runtime, self.folder, self.params = runtime, folder, params
        self.base = base
        """The model as it was before training."""
        self.problems = runtime.problem_sets[0]
        """All the training problems."""
        self.step = 0
        """The number of the step that is under way."""
        self.tokens_beforehand = 0
        """The tokens generated before the first step, which count towards --total-tokens."""
        limits = [runtime.source.context_length, runtime.room]
        self.room = min(filter(None, limits)) - params.max_new_tokens
        """The length of the longest prompt that leaves room for a full response."""

    @contextmanager
    def sampling(self, *key: int) -> Iterator[Rollouts]:
        """Sample outside a step, such as before the first. Each `key` has its own random stream."""
        self.runtime.update_weights(self.base.policy, self.params)
        yield self.runtime.rollouts(*key)
        self.runtime.sampler.sleep()

    def pose(
        self, prompts: Sequence[tuple[str | Messages, Problem]], kind: str
    ) -> list[Problem | None]:
        """Make a problem of each new prompt, to be graded like the problem paired with it.

        The result has None for each prompt that is too long.
        """
        items = [
            RawExample(text, p.answer, p.columns, p.domain, p.checks, "", 0) for text, p in prompts
        ]
        posed = []
        for new, (prompt, old) in zip(self.runtime.builder.problems(items), prompts, strict=True):
            # Reward functions must get the type of prompt that the original had, string or chat.
            shown = prompt if isinstance(prompt, type(old.prompt)) else old.prompt
            posed.append(self._fitting(replace(new, prompt=shown, kind=kind)))
        return posed

    def ask(self, conversations: Sequence[Messages], kind: str = "request") -> list[Problem | None]:
        """Make an ungraded problem of each conversation, adding no instruction or examples.

        The result has None for each conversation that is too long.
        """
        builder = self.runtime.builder
        texts = list(map(builder.render_messages, conversations))
        asked = []
        for chat, text, tokens in zip(conversations, texts, builder.encode(texts), strict=True):
            opens, markers = thinking_of(chat, text, builder.markers)
            problem = Problem(chat, None, tokens, {}, opens, "own", kind=kind, graded=False)
            asked.append(self._fitting(replace(problem, thinking_markers=markers)))
        return asked

    def is_held_out(self, text: str) -> bool:
        """Whether the text contains a problem of an evaluation set."""
        return bool(self._held_out.within(text))

    def log(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        """Add rows to method/NAME.jsonl. A resume removes those that it will repeat."""
        self.folder.log(f"{METHOD_LOGS}/{name}.jsonl", self.step, rows)

    @distributed.once
    def recall(self, name: str) -> list[dict[str, Any]]:
        """Return the rows that `log` added in earlier steps."""
        rows = read_rows(self.folder.path / METHOD_LOGS / f"{name}.jsonl")
        return [row for row in rows if row["step"] < self.step]

    @cached_property
    def _held_out(self) -> Index:
        return Index(
            [example for each in self.runtime.problem_sets[1:] for example in each.items],
            LEAST_WORDS,
        )

    def _fitting(self, problem: Problem) -> Problem | None:
        return problem if 0 < len(problem.tokens) <= self.room else None

"""Problems as one model reads them. Most of a large set are tokenised only when they are drawn."""

import hashlib
from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from outrider import fingerprints
from outrider.data.column_mapping import RawExample
from outrider.data.dataset import LoadedDataset
from outrider.data.prompts import PromptBuilder
from outrider.errors import InputError
from outrider.types import Problem

CHECKED_AT_LOAD = 4096
"""So many of the longest prompts, and any other that might be too long."""
BYTES_PER_TURN = 256
"""More than a chat template or an instruction adds to a message."""


class ProblemSet(Sequence[Problem]):
    def __init__(self, reading: LoadedDataset, builder: PromptBuilder, context: int | None) -> None:
        self.builder = builder
        limit = _longest_prompt(builder, context)
        lengths = self._most_tokens(reading.items)
        doubtful = lengths > (limit or np.inf)
        doubtful[np.argsort(-lengths)[:CHECKED_AT_LOAD]] = True
        checked = np.flatnonzero(doubtful).tolist()
        built = dict(
            zip(checked, builder.problems([reading.items[i] for i in checked]), strict=True)
        )
        for index, problem in built.items():
            lengths[index] = length = len(problem.tokens)
            if not length:
                reading.leave_out(reading.items[index], "of which the tokenizer makes no token")
            elif limit and length > limit:
                reason = "the most that --max-prompt-tokens and the context allow"
                reading.leave_out(reading.items[index], f"over {limit} tokens, {reason}")
        kept = np.flatnonzero((lengths > 0) & (lengths <= (limit or np.inf))).tolist()
        self.items = reading.items = [reading.items[index] for index in kept]
        reading.require_items()
        self.built = {place: built[index] for place, index in enumerate(kept) if index in built}
        self.longest = int(lengths[kept].max())
        """No prompt has more tokens."""

    def __len__(self) -> int:
        return len(self.items)

    @overload
    def __getitem__(self, index: int) -> Problem: ...
    @overload
    def __getitem__(self, index: slice) -> list[Problem]: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        if index not in self.built:
            (self.built[index],) = self.builder.problems([self.items[index]])
        return self.built[index]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self[0].tokens.tobytes())  # which stands for the template
        for item in self.items:
            checks = getattr(item.checks, "job", item.checks)
            digest.update(f"{item.prompt}\0{item.answer}\0{checks}\0".encode(errors="replace"))
        return digest.hexdigest()

    def columns_fingerprint(self) -> str:
        return fingerprints.of_data([fingerprints.of_row(item.columns) for item in self.items])

    def _most_tokens(self, items: list[RawExample]) -> Any:
        """A token has at least one byte."""
        bare = items[0]._replace(prompt="?") if items else None
        frame = len(self.builder.render(bare).encode()) + BYTES_PER_TURN if bare else 0

        def size(prompt: Any) -> int:
            if isinstance(prompt, str):
                return len(prompt.encode(errors="replace"))
            return sum(size(message["content"]) + BYTES_PER_TURN for message in prompt)

        def whole_size(item: RawExample) -> int:
            if not (variables := self.builder.variables(item)):
                return size(item.prompt)
            # A template indents the tools' schemas, and explains them.
            return size(item.prompt) + 4 * size(str(variables)) + 8 * BYTES_PER_TURN

        return frame + np.fromiter(map(whole_size, items), np.int64, len(items))


def _longest_prompt(builder: PromptBuilder, context: int | None) -> int | None:
    config = builder.config
    if context is None:
        return config.max_prompt_tokens
    room = context - config.max_new_tokens
    if room < 1:
        raise InputError(
            f"--max-new-tokens {config.max_new_tokens} leaves no room for a prompt: "
            f"the model's context holds {context} tokens."
        )
    return min(room, config.max_prompt_tokens or room)

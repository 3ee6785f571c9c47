"""A dataset's problems, tokenised for one model."""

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
"""How many of the longest prompts are tokenised at load, beside any that might be too long."""
BYTES_PER_TURN = 256
"""An upper bound on what a chat template or an instruction adds to a message."""


class ProblemSet(Sequence[Problem]):
    """A sequence of tokenised problems. Most of a large set are tokenised on first access.

    Examples whose prompt has too many tokens, or none, are removed from `dataset` too.
    """

    def __init__(self, dataset: LoadedDataset, builder: PromptBuilder, context: int | None) -> None:
        self.builder = builder
        limit = _prompt_limit(builder, context)
        lengths = self._token_bounds(dataset.items)
        needs_check = lengths > (limit or np.inf)
        needs_check[np.argsort(-lengths)[:CHECKED_AT_LOAD]] = True
        checked = np.flatnonzero(needs_check).tolist()
        built = dict(
            zip(checked, builder.problems([dataset.items[i] for i in checked]), strict=True)
        )
        for index, problem in built.items():
            lengths[index] = length = len(problem.tokens)
            if not length:
                dataset.leave_out(dataset.items[index], "of which the tokenizer makes no token")
            elif limit and length > limit:
                reason = "the most that --max-prompt-tokens and the context allow"
                dataset.leave_out(dataset.items[index], f"over {limit} tokens, {reason}")
        kept = np.flatnonzero((lengths > 0) & (lengths <= (limit or np.inf))).tolist()
        self.items = dataset.items = [dataset.items[index] for index in kept]
        dataset.require_examples()
        self.built = {
            position: built[index] for position, index in enumerate(kept) if index in built
        }
        self.longest = int(lengths[kept].max())
        """An upper bound on the number of tokens in a prompt."""

    def __len__(self) -> int:
        return len(self.items)

    @overload
    def __getitem__(self, index: int) -> Problem: ...
    @overload
    def __getitem__(self, index: slice) -> list[Problem]: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        if index not in self.built:
            (self.built[index],) = self.builder.problems([self.items[index]])
        return self.built[index]

    def fingerprint(self) -> str:
        """Return a hash of the prompts, answers and checks, and of the prompt format."""
        # The first problem's tokens stand for the tokenizer and the chat template.
        digest = hashlib.sha256(self[0].tokens.tobytes())
        for example in self.items:
            checks = getattr(example.checks, "job", example.checks)
            digest.update(
                f"{example.prompt}\0{example.answer}\0{checks}\0".encode(errors="replace")
            )
        return digest.hexdigest()

    def columns_fingerprint(self) -> str:
        """Return a hash of all columns of the rows, any of which a user's reward may read."""
        return fingerprints.of_data(
            [fingerprints.of_row(example.columns) for example in self.items]
        )

    def _token_bounds(self, examples: list[RawExample]) -> Any:
        """Bound each prompt's token count by its size in bytes, as a token has at least one."""
        bare = examples[0]._replace(prompt="?") if examples else None
        overhead = len(self.builder.render(bare).encode()) + BYTES_PER_TURN if bare else 0

        def size(prompt: Any) -> int:
            if isinstance(prompt, str):
                return len(prompt.encode(errors="replace"))
            return sum(size(message["content"]) + BYTES_PER_TURN for message in prompt)

        def example_size(example: RawExample) -> int:
            if not (variables := self.builder.variables(example)):
                return size(example.prompt)
            # A chat template indents the tools' schemas and adds text that explains them.
            return size(example.prompt) + 4 * size(str(variables)) + 8 * BYTES_PER_TURN

        return overhead + np.fromiter(map(example_size, examples), np.int64, len(examples))


def _prompt_limit(builder: PromptBuilder, context: int | None) -> int | None:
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

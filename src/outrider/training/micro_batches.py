"""Examples cut into forward passes, and how each path runs one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from outrider.models.forward_passes import forward_passes
from outrider.models.policy import Policy
from outrider.types import Floats, Ints, TrainingSample


@dataclass
class MicroBatch:
    examples: list[TrainingSample]
    size: int
    """Tokens in the forward pass."""
    states: Callable[[Policy], Tensor]
    """Runs the forward pass: one row per token, hidden states if fast and else logits."""
    rows: Ints
    """For each response token of each example in turn, the row that predicts it."""

    def split(self, values: Floats) -> dict[TrainingSample, Floats]:
        """Cut one value for each response token into an array for each sample."""
        ends = np.cumsum([len(example.completion.tokens) for example in self.examples])
        return dict(zip(self.examples, np.split(values, ends[:-1]), strict=True))


def micro_batches(
    examples: Sequence[TrainingSample], budget: int, fast: bool
) -> Iterator[MicroBatch]:
    inputs = [np.concatenate([e.prompt, e.completion.tokens[:-1]]) for e in examples]
    for members, paths, size, states in forward_passes(inputs, budget, fast):
        chosen = [examples[member] for member in members]
        rows = [path[len(e.prompt) - 1 :] for e, path in zip(chosen, paths, strict=True)]
        yield MicroBatch(chosen, size, states, np.concatenate(rows))

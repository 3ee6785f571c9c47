"""Splitting training samples into micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from outrider.models.forward_passes import forward_passes
from outrider.models.policy import Policy
from outrider.types import Floats, Ints, TrainingSample


@dataclass
class MicroBatch:
    """The training samples of one forward pass."""

    samples: list[TrainingSample]
    size: int
    """The number of tokens in the forward pass."""
    states: Callable[[Policy], Tensor]
    """Runs the forward pass. It gives a row per token: hidden states on the fast path, else logits.
    """
    rows: Ints
    """For each response token of each sample in turn, the row of `states` that predicts it.

    A token that the policy did not write has no weight in the loss. It gets its sample's first row,
    so that no logits are computed for it, and its log-prob means nothing.
    """

    def split(self, values: Floats) -> dict[TrainingSample, Floats]:
        """Cut one value for each response token into an array for each sample."""
        ends = np.cumsum([len(sample.completion.tokens) for sample in self.samples])
        return dict(zip(self.samples, np.split(values, ends[:-1]), strict=True))


def micro_batches(
    samples: Sequence[TrainingSample], budget: int, fast: bool
) -> Iterator[MicroBatch]:
    """Pack samples into micro-batches of up to `budget` tokens. A longer sample exceeds it."""
    inputs = [np.concatenate([s.prompt, s.completion.tokens[:-1]]) for s in samples]
    for members, paths, size, states in forward_passes(inputs, budget, fast):
        chosen = [samples[member] for member in members]
        yield MicroBatch(chosen, size, states, np.concatenate(list(map(_rows, chosen, paths))))


def _rows(sample: TrainingSample, path: Ints) -> Ints:
    rows = path[len(sample.prompt) - 1 :]
    return np.where(sample.completion.written, rows, rows[0])

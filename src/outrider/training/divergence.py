"""Noticing that a step has ruined the weights, which may still be finite."""

from collections.abc import Callable
from itertools import chain

import numpy as np

from outrider import distributed
from outrider.errors import Diverged
from outrider.training.loss import Logprobs
from outrider.types import TrainingSample

LARGEST_GROWTH = 10.0
"""A step has diverged if the norm of the trained weights grows by more than this factor."""
LARGEST_FALL, CHECKED_SAMPLES = 2.5, 8
"""It has also diverged if the log-probs of its own rollouts fall by more than LARGEST_FALL nats per
token, in the median of about CHECKED_SAMPLES of them. A healthy step costs hundredths."""


def check_weight_norm(before: float, after: float) -> None:
    """Raise Diverged if the weights have exploded."""
    if not after <= LARGEST_GROWTH * before:
        raise Diverged(f"The weights' norm went from {before:.3g} to {after:.3g}.")


def check_likelihood(
    samples: list[TrainingSample],
    old: Logprobs,
    score: Callable[[list[TrainingSample]], Logprobs],
    temperature: float,
) -> None:
    """Raise Diverged if the step has made its own samples unlikely. Every rank must call it."""

    def fall(checked: list[TrainingSample]) -> float:
        new = score(checked)
        local = [
            np.nan_to_num(np.mean((old[s] - new[s])[s.completion.written]), nan=np.inf)
            for s in checked
        ]
        falls = list(chain.from_iterable(distributed.gather(local)))
        return float(np.median(falls)) * min(temperature, 1)

    # One sequence is enough to clear most steps, which keeps the check cheap.
    if fall(samples[:1]) < LARGEST_FALL / 8:
        return
    if (nats := fall(samples[:: max(1, len(samples) // CHECKED_SAMPLES)])) > LARGEST_FALL:
        how = f"fell by {nats:.3g} nats a token" if nats < 1e30 else "is no longer finite"
        raise Diverged(f"The log-probability of the step's own rollouts {how}.")

"""A model's result on one set of problems."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outrider.measure.pass_at_k import pass_at_k
from outrider.measure.rollout_metrics import every_rollout, failure_shares
from outrider.types import Group


@dataclass(frozen=True)
class Evaluation:
    step: int
    dataset: str
    problems: int
    samples: int
    pass_at: dict[int, float]
    """For every k up to `samples`."""
    no_answer: float
    cut_off: float
    timed_out: float
    unscored: float
    """These four are shares of all samples. An unscored sample counts as wrong."""


def summarise(dataset: str, step: int, groups: Sequence[Group]) -> Evaluation:
    rollouts = every_rollout(groups)
    samples = len(rollouts) // len(groups)
    curve = pass_at_k(np.array([group.successes for group in groups]), samples).mean(axis=0)
    return Evaluation(
        step=step,
        dataset=dataset,
        problems=len(groups),
        samples=samples,
        pass_at=dict(enumerate(curve.tolist(), 1)),
        unscored=sum(len(group.unscored) for group in groups) / len(rollouts),
        **failure_shares(rollouts),
    )

"""A model's result on one set of problems."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from outrider.evaluation.counts import FAILURES, ProblemCounts
from outrider.evaluation.intervals import share_interval

Interval = tuple[float, float]


@dataclass(frozen=True)
class Evaluation:
    """The pass@k and related statistics of one model on one evaluation set."""

    step: int
    dataset: str
    problems: int
    samples: int
    """The smallest number of samples that any problem has."""
    pass_at: dict[int, float]
    """pass@k for every k up to `samples`. It is empty if the rewards gave no verdicts."""
    pass_at_interval: dict[int, Interval]
    """The 95% interval of each pass@k. Like the other intervals, it is taken over problems."""
    avg: float | None
    """avg@n, the mean share of correct samples, which is also pass@1."""
    avg_interval: Interval | None
    majority: float | None
    """The accuracy of a majority vote among equivalent answers. It is None if answers cannot be
    compared, as with code."""
    majority_interval: Interval | None
    no_answer: float | None
    """None unless a built-in verifier gives the verdicts."""
    cut_off: float
    timed_out: float
    unscored: float
    """`no_answer`, `cut_off` (truncated), `timed_out` and `unscored` are fractions of all samples.
    An unscored sample counts as wrong."""
    protocol: dict[str, Any]
    """The settings that must agree for two evaluations to be comparable."""
    samples_file: str
    reward: float | None = None
    """The mean reward."""
    caveats: list[str] = field(default_factory=list)
    """Sentences that qualify the result."""
    folder: os.PathLike[str] | None = field(default=None, compare=False, repr=False)
    """The folder that holds `samples_file`. It is not stored, as folders move."""

    def _repr_html_(self) -> str:
        from outrider.evaluation.tables import evaluation_as_html  # it imports this module

        return evaluation_as_html(self)

    def as_row(self) -> dict[str, Any]:
        """Return the evaluation as a row of evals.jsonl."""
        return {name: value for name, value in vars(self).items() if name != "folder"}

    @property
    def when(self) -> str:
        """A label for the evaluated model: "step N", or "reference" for the reference model."""
        return "reference" if self.step < 0 else f"step {self.step}"

    @classmethod
    def of(cls, counts: ProblemCounts, votes: bool, **labels: Any) -> "Evaluation":
        """Compute an evaluation from per-problem counts.

        `votes` says whether a majority vote is meaningful. `labels` are the remaining fields.
        """
        values = np.column_stack([counts.majority, counts.pass_at()])
        low, high = share_interval(values)
        majority, *curve = values.mean(0).tolist()
        vote_interval, *intervals = zip(low.tolist(), high.tolist(), strict=True)
        labels |= {name: count / sum(counts.samples) for name, count in counts.failures.items()}
        rewards = [reward for reward in counts.rewards if reward is not None]
        evaluation = cls(
            reward=float(np.mean(rewards)) if rewards else None,
            problems=len(counts.keys),
            samples=len(curve),
            pass_at=dict(enumerate(curve, 1)),
            pass_at_interval=dict(enumerate(intervals, 1)),
            avg=curve[0],
            avg_interval=intervals[0],
            majority=majority if votes else None,
            majority_interval=vote_interval if votes else None,
            **labels,
        )
        return evaluation if counts.has_verdicts else evaluation.without_verdicts()

    def without_verdicts(self) -> "Evaluation":
        """Return a copy without the statistics that depend on which responses are correct."""
        absent: dict[str, Any] = dict.fromkeys(
            ("avg", "avg_interval", "majority", "majority_interval")
        )
        return replace(self, pass_at={}, pass_at_interval={}, **absent)

    def on(self, counts: ProblemCounts) -> "Evaluation":
        """Recompute the evaluation on a subset of its problems. Failure rates still cover all."""
        labels = {"step", "dataset", "protocol", "samples_file", "caveats"}
        own = {name: value for name, value in vars(self).items() if name in labels}
        shares: dict[str, Any] = {name: getattr(self, name) for name in FAILURES}
        return replace(self.of(counts, self.majority is not None, **own), **shares)

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> "Evaluation":
        """Restore an evaluation from JSON, which has neither integer keys nor tuples."""
        restored: dict[str, Any] = {
            "pass_at": {int(k): value for k, value in row["pass_at"].items()},
            "pass_at_interval": {int(k): tuple(v) for k, v in row["pass_at_interval"].items()},
            **{key: row[key] and tuple(row[key]) for key in ("avg_interval", "majority_interval")},
        }
        return cls(**row | restored)


class Evaluations(list[Evaluation]):
    """The list that `evaluate` returns, which a notebook shows as tables."""

    def _repr_html_(self) -> str:
        return "".join(evaluation._repr_html_() for evaluation in self)

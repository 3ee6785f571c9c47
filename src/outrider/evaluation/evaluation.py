"""A model's result on one set of problems."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from outrider.evaluation.counts import FAILURES, ProblemCounts
from outrider.evaluation.intervals import share_interval

Interval = tuple[float, float]


@dataclass(frozen=True)
class Evaluation:
    step: int
    dataset: str
    problems: int
    samples: int
    """The fewest that any problem has."""
    pass_at: dict[int, float]
    """For every k up to `samples`. It is empty if the rewards gave no verdicts."""
    pass_at_interval: dict[int, Interval]
    """95%, over problems, as are the other intervals."""
    avg: float | None
    """avg@n, the mean share of correct samples, which is also pass@1."""
    avg_interval: Interval | None
    majority: float | None
    """Of a vote among equivalent answers; None where answers are not comparable, as with code."""
    majority_interval: Interval | None
    no_answer: float | None
    """None unless a built-in verifier gives the verdicts."""
    cut_off: float
    timed_out: float
    unscored: float
    """These four are shares of all samples. An unscored sample counts as wrong."""
    protocol: dict[str, Any]
    """The settings that must agree for two evaluations to be comparable."""
    samples_file: str
    reward: float | None = None
    """The mean."""
    caveats: list[str] = field(default_factory=list)
    """Whatever qualifies the result, in whole sentences."""

    @property
    def when(self) -> str:
        return "reference" if self.step < 0 else f"step {self.step}"

    @classmethod
    def of(cls, tally: ProblemCounts, votes: bool, **labels: Any) -> "Evaluation":
        values = np.column_stack([tally.majority, tally.pass_at()])
        low, high = share_interval(values)
        majority, *curve = values.mean(0).tolist()
        vote_interval, *intervals = zip(low.tolist(), high.tolist(), strict=True)
        labels |= {name: count / sum(tally.samples) for name, count in tally.failures.items()}
        rewards = [reward for reward in tally.rewards if reward is not None]
        evaluation = cls(
            reward=float(np.mean(rewards)) if rewards else None,
            problems=len(tally.keys),
            samples=len(curve),
            pass_at=dict(enumerate(curve, 1)),
            pass_at_interval=dict(enumerate(intervals, 1)),
            avg=curve[0],
            avg_interval=intervals[0],
            majority=majority if votes else None,
            majority_interval=vote_interval if votes else None,
            **labels,
        )
        return evaluation if tally.has_verdicts else evaluation.without_verdicts()

    def without_verdicts(self) -> "Evaluation":
        absent: dict[str, Any] = dict.fromkeys(
            ("avg", "avg_interval", "majority", "majority_interval")
        )
        return replace(self, pass_at={}, pass_at_interval={}, **absent)

    def on(self, tally: ProblemCounts) -> "Evaluation":
        """On some of its problems. The four shares of failures stay those of all."""
        labels = {"step", "dataset", "protocol", "samples_file", "caveats"}
        own = {name: value for name, value in vars(self).items() if name in labels}
        shares: dict[str, Any] = {name: getattr(self, name) for name in FAILURES}
        return replace(self.of(tally, self.majority is not None, **own), **shares)

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> "Evaluation":
        """JSON has neither integer keys nor tuples."""
        restored: dict[str, Any] = {
            "pass_at": {int(k): value for k, value in row["pass_at"].items()},
            "pass_at_interval": {int(k): tuple(v) for k, v in row["pass_at_interval"].items()},
            **{key: row[key] and tuple(row[key]) for key in ("avg_interval", "majority_interval")},
        }
        return cls(**row | restored)

"""A study's statistics. Methods are compared where each first reaches the target pass@1."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from outrider.errors import InputError
from outrider.evaluation.comparison import on_shared_problems
from outrider.evaluation.history import StoredEvaluation
from outrider.evaluation.intervals import margin_over_seeds
from outrider.runs.folder import RunFolder


class Point(NamedTuple):
    """A point of a learning curve: an evaluation, and what was spent before it."""

    stored: StoredEvaluation
    tokens: int
    seconds: float
    rollouts: int = 0
    """The rollouts that the training steps sampled."""
    tokens_beforehand: int = 0
    """Those of `tokens` that were generated before the first step, as in PSRA's discovery."""

    def spent(self, budget: str) -> int:
        """Return how much of the budget, `total_tokens` or `steps`, had been used."""
        return self.tokens if budget == "total_tokens" else self.stored.evaluation.step

    @property
    def first_try(self) -> float:
        """The evaluation's pass@1."""
        return self.stored.evaluation.pass_at[1]

    @property
    def reach(self) -> float:
        """The evaluation's pass@k coverage, which is pass@k at its largest k."""
        return self.stored.evaluation.pass_at[self.stored.evaluation.samples]


LearningCurve = list[Point]


class Outcome(NamedTuple):
    """One run's learning curve, and its results at the start, the target pass@1 and the end."""

    curve: LearningCurve
    start: Point
    at_level: Point | None
    end: Point


def read_learning_curve(path: Path) -> LearningCurve:
    """Read a run's evaluations in order of step, without that of a reference model."""
    folder = RunFolder(path)
    steps = folder.read().metrics
    tokens = [0, *(step["total_tokens"] for step in steps)]
    seconds = np.cumsum([0, *(step["seconds"] for step in steps)]).tolist()
    rollouts = np.cumsum([0, *(step["rollouts"] for step in steps)]).tolist()
    beforehand = tokens[1] - steps[0]["generated_tokens"] if steps else 0
    (series,) = folder.history().by_set.values()
    return [
        Point(each, tokens[n], seconds[n], rollouts[n], beforehand if n else 0)
        for each in series
        if (n := each.evaluation.step) >= 0
    ]


def target_pass_at_1(curves: Sequence[LearningCurve], share: float) -> float:
    """Return the starting pass@1 plus `share` of the best gain that any of the curves makes.

    A share of 0 sets no target, so even a run whose pass@1 falls reaches it.
    """
    if not share:
        return 0.0
    start = float(np.mean([curve[0].first_try for curve in curves]))
    return start + share * (max(p.first_try for curve in curves for p in curve) - start)


def at_level(curve: LearningCurve, target: float) -> Point | None:
    """Return the first point after the start that reaches the target pass@1, if any does."""
    return next((point for point in curve[1:] if point.first_try >= target), None)


def search_score(outcome: Outcome) -> tuple[bool, float]:
    """Return the key by which the search ranks a run, where higher is better.

    Runs that reach the target pass@1 rank by their pass@k there, and above all other runs, which
    rank by their best pass@1.
    """
    if outcome.at_level:
        return True, outcome.at_level.reach
    return False, max(point.first_try for point in outcome.curve[1:])


def over_seeds(values: Sequence[float]) -> tuple[float, float | None]:
    """Return the mean, and the half-width of its 95% interval, which is None for one seed."""
    from scipy.special import stdtrit

    if (count := len(values)) < 2:
        return float(values[0]), None
    error = np.std(values, ddof=1) / np.sqrt(count)
    return float(np.mean(values)), float(stdtrit(count - 1, 0.975) * error)


def summary(points: Sequence[Point]) -> dict[str, Any]:
    """Average the pass@k and the costs of one point from each seed."""
    curves = [point.stored.evaluation.pass_at for point in points]
    estimates = {k: over_seeds([curve[k] for curve in curves]) for k in curves[0]}
    return {
        "seeds": len(points),
        "pass_at": {k: mean for k, (mean, _) in estimates.items()},
        "margin": {k: margin for k, (_, margin) in estimates.items()},
        "tokens": round(np.mean([point.tokens for point in points])),
        "tokens_beforehand": round(np.mean([point.tokens_beforehand for point in points])),
        "rollouts": round(np.mean([point.rollouts for point in points])),
        "seconds": round(np.mean([point.seconds for point in points]), 1),
    }


def change_in_reach(
    before: Sequence[Point], after: Sequence[Point], k: int | None = None
) -> dict[str, Any]:
    """Return the change in pass@k, by default at the largest common k, with its 95% margin.

    The change is paired by problem, and the interval covers both problems and seeds. The base model
    is not trained, so it adds no variance over seeds.
    """
    shared = on_shared_problems([point.stored.counts() for point in (*before, *after)])
    if not shared[0].keys:
        raise InputError(
            f"{before[0].stored.folder} and {after[0].stored.folder} share no problem, or "
            f"their counts were deleted."
        )
    ks = [k or min(point.stored.evaluation.samples for point in (*before, *after))]
    first, second = np.split(np.stack([counts.pass_at(ks) for counts in shared]), [len(before)])
    trained = [first, second] if before[0].tokens else [second]
    differences = second.mean(0) - first.mean(0)
    by_seed = (side.mean((1, 2)).tolist() for side in trained)
    margin = margin_over_seeds(differences, 1 / len(after), *by_seed)
    return {"change": float(differences.mean()), "change_margin": margin}


def standing(
    outcomes: Sequence[Outcome],
    base: Sequence[Point],
    rivals: Mapping[str, Sequence[Outcome]],
    marks: Sequence[float],
    budget: str = "total_tokens",
) -> dict[str, Any]:
    """Return one method's results for summary.json.

    They are taken at the end of training, at the target pass@1 over the seeds that reach it, and at
    each of `marks`, which are amounts of the budget.
    """

    def against_base(points: Sequence[Point]) -> dict[str, Any]:
        return summary(points) | change_in_reach(base, points)

    def against(theirs: Sequence[Point], ours: Sequence[Point]) -> dict[str, Any]:
        return change_in_reach(theirs, ours) | {"pass_at_1": change_in_reach(theirs, ours, 1)}

    reached, at_target = _reached(outcomes), None
    if reached:
        theirs = {name: points for name, each in rivals.items() if (points := _reached(each))}
        at_target = against_base(reached)
        at_target["against"] = {name: against(points, reached) for name, points in theirs.items()}
    along = [summary([_at(each.curve, mark, budget) for each in outcomes]) for mark in marks]
    ends = [each.end for each in outcomes]
    at_the_end = against_base(ends)
    at_the_end["against"] = {
        name: against([each.end for each in rival], ends) for name, rival in rivals.items()
    }
    caveats = (text for each in outcomes for text in each.end.stored.evaluation.caveats)
    at_the_end["caveats"] = list(dict.fromkeys(caveats))
    return at_the_end | {"reached": len(reached), "at_level": at_target, "along": along}


def _at(curve: LearningCurve, mark: float, budget: str) -> Point:
    return next((point for point in curve if point.spent(budget) >= mark), curve[-1])


def _reached(outcomes: Sequence[Outcome]) -> list[Point]:
    return [each.at_level for each in outcomes if each.at_level]

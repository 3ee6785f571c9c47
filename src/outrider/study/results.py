"""What a study's runs show. A method is judged at its first evaluation that reaches the level."""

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
    measured: StoredEvaluation
    tokens: int
    seconds: float

    @property
    def first_try(self) -> float:
        return self.measured.evaluation.pass_at[1]

    @property
    def reach(self) -> float:
        return self.measured.evaluation.pass_at[self.measured.evaluation.samples]


Course = list[Point]


class Outcome(NamedTuple):
    course: Course
    start: Point
    at_level: Point | None
    end: Point


def read_course(path: Path) -> Course:
    folder = RunFolder(path)
    steps = folder.read().metrics
    tokens = [0, *(step["total_tokens"] for step in steps)]
    seconds = np.cumsum([0, *(step["seconds"] for step in steps)]).tolist()
    (series,) = folder.history().by_set.values()
    return [Point(m, tokens[n], seconds[n]) for m in series if (n := m.evaluation.step) >= 0]


def level_of(courses: Sequence[Course], share: float) -> float:
    """The pass@1 at that share of the best gain that any of the courses makes."""
    start = float(np.mean([course[0].first_try for course in courses]))
    return start + share * (max(p.first_try for course in courses for p in course) - start)


def at_level(course: Course, level: float) -> Point | None:
    return next((point for point in course[1:] if point.first_try >= level), None)


def merit(outcome: Outcome) -> tuple[bool, float]:
    """The most pass@k at the level, or failing that the nearest approach to it."""
    if outcome.at_level:
        return True, outcome.at_level.reach
    return False, max(point.first_try for point in outcome.course[1:])


def over_seeds(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and half of its 95% interval."""
    from scipy.special import stdtrit

    if (count := len(values)) < 2:
        return float(values[0]), None
    error = np.std(values, ddof=1) / np.sqrt(count)
    return float(np.mean(values)), float(stdtrit(count - 1, 0.975) * error)


def summary(points: Sequence[Point]) -> dict[str, Any]:
    """Of one point from each seed."""
    curves = [point.measured.evaluation.pass_at for point in points]
    estimates = {k: over_seeds([curve[k] for curve in curves]) for k in curves[0]}
    return {
        "seeds": len(points),
        "pass_at": {k: mean for k, (mean, _) in estimates.items()},
        "margin": {k: margin for k, (_, margin) in estimates.items()},
        "tokens": round(np.mean([point.tokens for point in points])),
        "seconds": round(np.mean([point.seconds for point in points]), 1),
    }


def change_in_reach(before: Sequence[Point], after: Sequence[Point]) -> dict[str, Any]:
    """Paired by problem, with an interval over problems and seeds. The base model has no seed."""
    tallies = on_shared_problems([point.measured.tally() for point in (*before, *after)])
    if not tallies[0].keys:
        raise InputError(
            f"{before[0].measured.folder} and {after[0].measured.folder} share no problem, or "
            f"their counts were deleted."
        )
    k = [min(point.measured.evaluation.samples for point in (*before, *after))]
    first, second = np.split(np.stack([tally.pass_at(k) for tally in tallies]), [len(before)])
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
) -> dict[str, Any]:
    """At the end, at the level over the seeds that reach it, and at each mark of tokens."""

    def judged(points: Sequence[Point]) -> dict[str, Any]:
        return summary(points) | change_in_reach(base, points)

    reached, at_the_level = _reached(outcomes), None
    if reached:
        theirs = {name: points for name, each in rivals.items() if (points := _reached(each))}
        against = {name: change_in_reach(points, reached) for name, points in theirs.items()}
        at_the_level = judged(reached) | {"against": against}
    courses = [each.course for each in outcomes]
    along = [
        summary([next((p for p in course if p.tokens >= mark), course[-1]) for course in courses])
        for mark in marks
    ]
    at_the_end = judged([each.end for each in outcomes])
    caveats = (text for each in outcomes for text in each.end.measured.evaluation.caveats)
    at_the_end["caveats"] = list(dict.fromkeys(caveats))
    return at_the_end | {"reached": len(reached), "at_level": at_the_level, "along": along}


def _reached(outcomes: Sequence[Outcome]) -> list[Point]:
    return [each.at_level for each in outcomes if each.at_level]

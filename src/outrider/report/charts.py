"""The page's charts, as data for its script to draw."""

import fnmatch
import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from outrider.evaluation.comparison import pair
from outrider.evaluation.evaluation import Evaluation
from outrider.evaluation.history import StoredEvaluation, Trend, comparable
from outrider.evaluation.intervals import paired_margin
from outrider.report.run_data import RunData
from outrider.rollouts.buckets import EIGHTHS
from outrider.types import Metrics

MOST_POINTS, MOST_PANELS, DIVERSITY_BINS = 300, 12, 5
Panel = tuple[str, str, dict[str, str]]
"""A title, the y axis, and each line's metric and name."""
TRAINING: list[Panel] = [
    ("Reward", "mean", {"reward": "reward"}),
    ("Entropy", "nats per token", {"entropy": "entropy"}),
    (
        "Training problems",
        "share",
        {"accuracy": "accuracy", "all_wrong": "all wrong", "all_correct": "all correct"},
    ),
    ("Diversity of errors within a group", "nats", {"error_entropy": "entropy of error classes"}),
    ("Response length", "tokens", {"response_tokens": "mean"}),
    ("Episodes", "mean per episode", {"turns": "turns", "tool_calls": "calls"}),
    (
        "Failed calls, and episodes at a limit",
        "share",
        {
            "tool_failures": "failed calls",
            "out_of_turns": "out of turns",
            "out_of_observations": "out of observation tokens",
        },
    ),
    (
        "Responses that cannot earn a reward",
        "share",
        {"cut_off": "truncated", "no_answer": "no answer", "timed_out": "timed out"},
    ),
    ("Gap between sampler and learner", "nats per token", {"logprob_gap": "mean gap"}),
    (
        "Time per stage",
        "seconds",
        {
            "sample_seconds": "sampling",
            "grade_seconds": "of that, grading",
            "credit_seconds": "credit",
            "learn_seconds": "learning",
        },
    ),
]


@dataclass
class Chart:
    """A chart's title, axes and traces. A y axis whose title starts with "share" is in percent."""

    title: str
    x: str
    y: str
    note: str = ""
    log_x: bool = False
    percent_x: bool = False
    traces: list[dict[str, Any]] = field(default_factory=list)

    def add(self, name: str, x: Sequence[Any], y: Sequence[Any], **options: Any) -> "Chart":
        """Add a trace, unless it is empty. `plotted` in page.js reads the options."""
        # Plotly reads a subset of HTML in names, and sets and runs are named by the user.
        trace = {"name": html.escape(name, quote=False), "x": list(x), "y": _rounded(y)}
        bounds = {key: _rounded(options.pop(key)) for key in ("low", "high") if key in options}
        if len(y):
            self.traces.append(trace | bounds | options)
        return self


def across_runs(runs: list[RunData]) -> Iterator[Chart]:
    """The charts that set several folders side by side, on the problems that they share."""
    for found in _matching_sets(runs):
        name = " and ".join(dict.fromkeys(each[-1].evaluation.dataset for each in found.values()))
        shared = iter(comparable([each for series in found.values() for each in series]))
        series = {run: list(islice(shared, len(each))) for run, each in found.items()}
        if all(series.values()):
            ends = {run: each[-1] for run, each in series.items()}
            yield _curves(f"pass@k on {name}, at the end", ends)
            yield _trade(name, series)
    entropy = Chart("Entropy", "step", "nats per token")
    for run in runs:
        _add_metric(entropy, run.name, run.metrics, "entropy")
    yield entropy


def _matching_sets(runs: list[RunData]) -> list[dict[str, list[StoredEvaluation]]]:
    """Each folder's evaluations of one set. Sets are matched by their problems, not their names."""
    groups: dict[StoredEvaluation, dict[str, list[StoredEvaluation]]] = {}
    for run in runs:
        earlier, ends = list(groups), run.history.at(None)
        for series in run.history.by_set.values():
            match = series[-1].counterpart(earlier)
            if not match or match.counterpart(ends) is not series[-1]:
                match = series[-1]
            groups.setdefault(match, {})[run.name] = series
    return [group for group in groups.values() if len(group) > 1]


def of_evaluations(run: RunData) -> Iterator[Chart]:
    """The charts of pass@k on each held-out set."""
    alone = {n: s[-1].evaluation for n, s in run.history.by_set.items() if n not in run.trends}
    if alone:
        yield _curves("pass@k", alone)
    for name, trend in run.trends.items():
        ends = comparable([trend.first, trend.later[-1]])
        baseline = run.compared_with(name)
        names = (baseline.name, run.name) if baseline else ("before", ends[1].when)
        yield _curves(f"pass@k on {name}", dict(zip(names, ends, strict=True)), before=names[0])
        if not baseline:
            yield _trade(name, {"evaluations": comparable([trend.first, *trend.later]) or ends})
        yield _boundary(name, trend)
        yield _diversity(name, trend)


def of_training(run: RunData) -> Iterator[Chart]:
    """The charts of the training metrics that every method has."""
    if run.metrics:
        yield _by_difficulty(run.metrics)
        yield from (_panel(run.metrics, *panel) for panel in TRAINING)


def of_methods(run: RunData) -> Iterator[Chart]:
    """The parts' own panels, and one for each metric of a user's method or reward."""
    keys = list(dict.fromkeys(key for step in run.metrics for key in step))
    panels = run.method.panels
    for title, (y, lines) in (panel for each in panels.values() for panel in each.items()):
        named = {
            key: label or key.rpartition("/")[2]
            for pattern, label in lines.items()
            for key in fnmatch.filter(keys, pattern)
        }
        yield _panel(run.metrics, title, y, named)
    others = [key for key in keys if "/" in key and not panels.get(key.partition("/")[0])]
    for key in others[:MOST_PANELS]:
        chart = _panel(run.metrics, key, "value", {key: key})
        if key == others[:MOST_PANELS][-1] != others[-1]:
            chart.note += f" {len(others) - MOST_PANELS} more metrics are only in metrics.jsonl."
        yield chart


def _panel(metrics: list[Metrics], title: str, y: str, lines: dict[str, str]) -> Chart:
    chart = Chart(title, "step", y)
    for key, name in lines.items():
        _add_metric(chart, name, metrics, key)
    return chart


def _curves(title: str, evaluations: dict[str, Evaluation], before: str = "") -> Chart:
    counts = {each.problems for each in evaluations.values()}
    note = (
        f"Bands are 95% intervals over {f'{min(counts):,} ' if len(counts) == 1 else ''}problems."
    )
    chart = Chart(title, "k, the number of tries", "share solved", note, log_x=True)
    for name, each in evaluations.items():
        ks = np.unique(np.geomspace(1, each.samples, 60).round().astype(int)).tolist()
        low, high = zip(*(each.pass_at_interval[k] for k in ks), strict=True)
        chart.add(
            name, ks, [each.pass_at[k] for k in ks], low=low, high=high, before=name == before
        )
    return chart


def _trade(name: str, series: dict[str, list[Evaluation]]) -> Chart:
    k = min(each.samples for evaluations in series.values() for each in evaluations)
    note = "Each point is an evaluation, labelled by step. Down and to the right is collapse."
    chart = Chart(f"pass@{k} against pass@1 on {name}", "pass@1", f"share solved in {k}", note)
    chart.percent_x = True
    for run, evaluations in series.items():
        x, y = ([each.pass_at[at] for each in evaluations] for at in (1, k))
        steps = [each.when.removeprefix("step ") for each in evaluations]
        chart.add(run, _rounded(x), y, labels=steps if len(steps) > 1 else None)
    return chart


def _boundary(name: str, trend: Trend) -> Chart:
    note = (
        "The boundary is the set of problems that at least one sample solves. Each evaluation is "
        "compared with the first. An outline shows how many problems sampling noise alone would "
        "move."
    )
    chart = Chart(f"Boundary entries and exits on {name}", "step", "problems", note)
    steps, all_ = [str(each.evaluation.step) for each in trend.later], trend.comparisons
    chart.add("entered", steps, [len(c.entered) for c in all_], bars=True)
    chart.add("left", steps, [len(c.left) for c in all_], bars=True)
    chart.add("entered by noise", steps, [c.entered_by_noise for c in all_], over="entered")
    return chart.add("left by noise", steps, [c.left_by_noise for c in all_], over="left")


def _diversity(name: str, trend: Trend) -> Chart:
    note = (
        "Problems with two or more errors at the start, in up to five groups, with 95% intervals."
    )
    title = f"Initial error diversity against gain on {name}"
    chart = Chart(
        title, "entropy of error classes at the start, nats", "share gained at pass@1", note
    )
    first, last = trend.first.counts(), trend.later[-1].counts()
    in_first, in_last = pair(first, last)
    entropy = np.array(first.error_entropy, dtype=float)[in_first]
    gain = last.pass_at([1])[in_last] - first.pass_at([1])[in_first]
    entropy, gain = entropy[np.isfinite(entropy)], gain[np.isfinite(entropy)]
    if len(entropy) < 2 * DIVERSITY_BINS:
        return chart
    edges = np.quantile(entropy, np.linspace(0, 1, DIVERSITY_BINS + 1)[1:-1])
    bins = np.searchsorted(edges, entropy)
    members = [bins == each for each in np.unique(bins) if (bins == each).sum() > 1]
    means = np.array([gain[each].mean() for each in members])
    step = np.array([1 / min(last.samples)])
    margins = np.array([paired_margin(gain[each], step)[0] for each in members])
    x = _rounded([entropy[each].mean() for each in members])
    return chart.add("mean gain", x, means.tolist(), low=means - margins, high=means + margins)


def _by_difficulty(metrics: list[Metrics]) -> Chart:
    note = "Over the whole run. Gradient weight is the weighted sum of |advantage|."
    chart = Chart("Where the effort went", "a group's accuracy", "share", note)
    buckets = ["0", *(f"{i}/{EIGHTHS}" for i in range(1, EIGHTHS)), "1"]
    kinds = {"groups": "groups", "rollouts": "rollouts", "advantage": "gradient weight"}
    for key, name in kinds.items():
        if known := [row for step in metrics if (row := step[f"{key}_by_accuracy"])]:
            totals = np.sum(known, axis=0)
            chart.add(name, buckets, (totals / (totals.sum() or 1)).tolist(), bars=True)
    return chart


def _add_metric(chart: Chart, name: str, metrics: list[Metrics], key: str) -> None:
    """A long run is averaged over stretches of steps."""
    points = [(m["step"], m[key]) for m in metrics if isinstance(m.get(key), int | float)]
    if not points:
        return
    if len(points) > MOST_POINTS:
        chart.note = f"{len(points):,} steps are averaged into {MOST_POINTS} points."
    stretches: list[Any] = np.array_split(np.array(points), min(len(points), MOST_POINTS))
    chart.add(name, [int(s[-1, 0]) for s in stretches], [s[:, 1].mean() for s in stretches])


def _rounded(values: Any) -> list[float | None]:
    return [float(f"{v:.4g}") if v is not None and np.isfinite(v) else None for v in values]

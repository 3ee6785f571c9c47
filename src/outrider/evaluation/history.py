"""A run's evaluations over time, and comparisons between them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from outrider.evaluation.comparison import (
    Comparison,
    compare,
    differ,
    on_shared_problems,
    pair,
    same_text,
)
from outrider.evaluation.evaluation import Evaluation
from outrider.evaluation.finding import Finding, judge
from outrider.evaluation.samples import SampleFile

GRADING = (
    *("reward", "reward_weights", "verdict_from", "verdict_threshold", "score_column"),
    *("reward_code", "verifier_revision", "code"),
)
"""The protocol keys that describe grading. All other keys describe sampling."""


class StoredEvaluation:
    """An evaluation with access to its samples file and its per-problem counts."""

    def __init__(self, evaluation: Evaluation, folder: Path) -> None:
        self.evaluation, self.folder = evaluation, folder
        self.file = SampleFile(folder, evaluation.samples_file)
        self.counts = cache(self.file.counts)

    def shared(self, other: "StoredEvaluation") -> int:
        """Return the number of problems that the two evaluations share."""
        return len(pair(self.counts(), other.counts())[0])

    def differences(self, other: "StoredEvaluation") -> list[str]:
        """Return the keys that both protocols have with different values.

        An evaluation of responses from a file has few keys, as its sampling settings are unknown.
        """
        ours, theirs = self._protocol, other._protocol
        return [key for key in ours if key in theirs and ours[key] != theirs[key]]

    def compared(
        self, later: "StoredEvaluation", looks: int = 1, every_k: bool = True
    ) -> Comparison:
        """Compare this evaluation with a later one, as `compare` does, and add the caveats."""
        comparison = compare(self.counts(), later.counts(), looks, every_k)
        return replace(comparison, caveats=self.caveats(later))

    def caveats(self, other: "StoredEvaluation") -> list[str]:
        """Return the sentences that qualify a comparison of the two evaluations."""
        ours, theirs = self.evaluation.caveats, other.evaluation.caveats
        own = [text if text in theirs else f"In the first: {text}" for text in ours]
        own += [f"In the second: {text}" for text in theirs if text not in ours]
        return [*own, *self._protocol_caveats(other), *self.mismatches(other)]

    def mismatches(self, other: "StoredEvaluation") -> list[str]:
        """Return sentences that say how the problems of the two evaluations differ."""
        a, b = self.counts(), other.counts()
        if not (a.keys and b.keys):
            return ["The counts by problem were deleted, so the two cannot be compared."]
        both, shared = same_text(a, b), pair(a, b)
        lone = len(a.keys) + len(b.keys) - 2 * len(both)
        rekeyed = len(both) - len(shared[0])
        changed = sum(differ(a.columns, b.columns, i, j) for i, j in zip(*shared, strict=True))
        counted = {
            "are in only one of the two, and left out": lone,
            "have another answer key or other tests in the two, and are left out": rekeyed,
            "differ in columns that the reward may read": changed,
        }
        return [f"{count:,} problems {what}." for what, count in counted.items() if count]

    @property
    def _protocol(self) -> dict[str, Any]:
        """The protocol in full. One that has sampling settings and names no tools had none."""
        protocol = self.evaluation.protocol
        return (
            {"tools": [], "environment_factory": []} | protocol
            if "temperature" in protocol
            else protocol
        )

    def _protocol_caveats(self, other: "StoredEvaluation") -> list[str]:
        ours, theirs = self._protocol, other._protocol
        found: dict[str, list[str]] = {"sampled": [], "graded": []}
        for key in self.differences(other):
            text = f"{key.replace('_', '-')} {ours[key]!r:.60} against {theirs[key]!r:.60}"
            if key == "reward_code":
                text = "the reward's code differs"
            found["graded" if key in GRADING else "sampled"].append(text)
        return [
            f"The two were {done} under different settings: {'; '.join(texts)}."
            for done, texts in found.items()
            if texts
        ]

    def counterpart(self, others: list["StoredEvaluation"]) -> "StoredEvaluation | None":
        """Return the evaluation in `others` that best matches this one, if any shares a problem.

        The most shared problems decide, then the fewest differing settings, then an equal name.
        """

        def likeness(other: StoredEvaluation) -> tuple[int, int, bool]:
            same_name = other.evaluation.dataset == self.evaluation.dataset
            return self.shared(other), -len(self.differences(other)), same_name

        best = max(others, key=likeness, default=None)
        return best if best and self.shared(best) else None


def comparable(series: Sequence[StoredEvaluation]) -> list[Evaluation]:
    """Restrict the evaluations to the problems that all share, or return [] if they share none."""
    shared = on_shared_problems([each.counts() for each in series])
    if not shared[0].keys:
        return []
    return [
        stored.evaluation
        if len(counts.keys) == stored.evaluation.problems
        else stored.evaluation.on(counts)
        for stored, counts in zip(series, shared, strict=True)
    ]


class Summary(NamedTuple):
    """One set's first and last evaluation on their shared problems, or else only its last."""

    evaluations: list[Evaluation]
    caveats: list[str]
    on_all_problems: bool = True


class Trend(NamedTuple):
    """One set's later evaluations, each compared with its first."""

    first: StoredEvaluation
    later: list[StoredEvaluation]
    comparisons: list[Comparison]

    @property
    def finding(self) -> Finding:
        """The conclusion drawn from the comparison of the last evaluation with the first."""
        return judge(self.comparisons[-1])

    @property
    def first_fall(self) -> int | None:
        """The step since which some pass@k has stayed significantly below its start, if any."""
        since = None
        for stored, comparison in zip(self.later, self.comparisons, strict=True):
            if not comparison.fell:
                since = None
            elif since is None:
                since = stored.evaluation.step
        return since


class History:
    """A run's evaluations, grouped by evaluation set and ordered by step."""

    def __init__(self, evaluations: list[Evaluation], folder: Path) -> None:
        self.by_set: dict[str, list[StoredEvaluation]] = {}
        self.by_reward_alone: dict[str, list[StoredEvaluation]] = {}
        """The evaluations that have no verdicts, and so no pass@k."""
        for evaluation in sorted(evaluations, key=lambda each: each.step):
            sets = self.by_set if evaluation.pass_at else self.by_reward_alone
            sets.setdefault(evaluation.dataset, []).append(StoredEvaluation(evaluation, folder))

    def at(self, step: int | None) -> list[StoredEvaluation]:
        """Return each set's evaluation at that step, or each set's last if `step` is None."""
        if step is None:
            return [series[-1] for series in self.by_set.values()]
        return [
            stored
            for series in self.by_set.values()
            for stored in series
            if stored.evaluation.step == step
        ]

    def trends(self, baseline: "History | None" = None) -> dict[str, Trend]:
        """Return the trend of each set that has evaluations to compare.

        A set with only one evaluation is compared with the first evaluation in `baseline`.
        """
        starts = [series[0] for series in baseline.by_set.values()] if baseline else []
        found = {}
        for name, (first, *later) in self.by_set.items():
            if not later and (start := first.counterpart(starts)):
                first, later = start, [first]
            if later := [each for each in later if first.shared(each)]:
                found[name] = first, later
        looks = sum(len(later) for _, later in found.values())
        return {
            name: Trend(
                first, later, [first.compared(stored, looks, every_k=False) for stored in later]
            )
            for name, (first, later) in found.items()
        }

    def findings(self) -> dict[str, Finding]:
        """Return the finding for each set that has a trend."""
        return {name: trend.finding for name, trend in self.trends().items()}

    def summaries(self) -> list[Summary]:
        """Return a summary of each set, including the sets that have no verdicts."""
        found = []
        for first, *later in (*self.by_set.values(), *self.by_reward_alone.values()):
            last = later[-1] if later else first
            if not later:
                found.append(Summary([last.evaluation], last.evaluation.caveats))
            elif ends := comparable([first, last]):
                complete = ends[0] is first.evaluation and ends[1] is last.evaluation
                found.append(Summary(ends, first.caveats(last), complete))
            else:
                when = first.evaluation.when, last.evaluation.when
                apart = "No change is shown, as {} and {} share no problem.".format(*when)
                caveats = [*last.evaluation.caveats, apart, *first.mismatches(last)]
                found.append(Summary([last.evaluation], caveats))
        return found

"""A folder, read for the report."""

from collections.abc import Iterator
from pathlib import Path

from outrider.report.methods import DescribeMethod
from outrider.runs.folder import RunFolder


class RunData:
    """The settings, metrics and evaluations of a run or an evaluation.

    `baseline` is the first folder of a report on several. A set that was evaluated only once here
    is compared with it.
    """

    def __init__(
        self, path: Path, name: str, baseline: "RunData | None", describe: DescribeMethod
    ) -> None:
        folder = RunFolder.existing(path)
        self.path, self.name, self.settings = path, name, folder.settings()
        self.metrics, self.history = folder.metrics(), folder.history()
        self.trends = self.history.trends(baseline.history if baseline else None)
        self.baseline, self.changes = baseline, folder.changes()
        self.is_training = "steps" in self.settings
        self.parts: list[str] = self.settings["method"].split("+") if self.is_training else []
        self.method = describe(path, self.parts, self.metrics, self.trends)

    @property
    def description(self) -> str:
        """One line on what was trained or evaluated."""
        if not self.is_training:
            sources = self.settings.get("model") or self.settings["responses"]
            return f"Evaluation of {sources if isinstance(sources, str) else ', '.join(sources)}"
        tokens = sum(step["generated_tokens"] for step in self.metrics)
        minutes = sum(step["seconds"] for step in self.metrics) / 60
        return (
            f"{self.settings['method']} on {self.settings['model']}: {len(self.metrics):,} steps, "
            f"{tokens:,} generated tokens, {minutes:,.1f} minutes of training"
        )

    def compared_with(self, dataset: str) -> "RunData | None":
        """The baseline, if the set's trend starts there and not in this folder."""
        borrowed = dataset in self.trends and len(self.history.by_set[dataset]) == 1
        return self.baseline if borrowed else None

    def caveats(self) -> Iterator[str]:
        """Whatever qualifies the results, in whole sentences."""
        for summary in self.history.summaries():
            name = summary.evaluations[0].dataset
            trend = self.trends.get(name)
            caveats = trend.comparisons[-1].caveats if trend else summary.caveats
            yield from (f"{name}: {text}" for text in caveats)
        for name, series in self.history.by_set.items() if self.baseline else ():
            assert self.baseline
            ends = self.baseline.history.at(None)
            if other := series[-1].counterpart(ends):
                found = other.caveats(series[-1]) if len(series) > 1 else []
            else:
                other = next((m for m in ends if m.evaluation.dataset == name), None)
                found = ["No problem is shared.", *(other.mismatches(series[-1]) if other else [])]
            if ends:
                yield from (f"{name}, against {self.baseline.name}: {text}" for text in found)
        for change in self.changes:
            if change["setting"].startswith(("verdict_", "inputs.")):
                yield (
                    f"The grading changed after step {change['step']}. The evaluations before it "
                    f"were graded again, and the training metrics were not."
                )

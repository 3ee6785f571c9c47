"""A folder, read for the report, and the conclusion that the page opens with."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from outrider.evaluation.finding import Name, describe_boundary
from outrider.evaluation.history import Trend
from outrider.report.diagnostics import Diagnostics
from outrider.report.methods import COVERAGE, UNSOLVED_PROBLEMS, DescribeMethod
from outrider.runs.folder import RunFolder

WANTED_MARGIN = 0.05


class Conclusion(NamedTuple):
    name: str
    meaning: str
    evidence: list[str]
    advice: str
    caveats: Sequence[str] = ()


class RunData:
    def __init__(
        self, path: Path, name: str, baseline: "RunData | None", describe: DescribeMethod
    ) -> None:
        folder = RunFolder.existing(path)
        self.path, self.name, self.settings = path, name, folder.settings()
        self.metrics, self.history = folder.metrics(), folder.history()
        self.trends = self.history.trends(baseline.history if baseline else None)
        self.baseline, self.changes = baseline, folder.changes()
        self.parts: list[str] = self.settings["method"].split("+") if self.metrics else []
        self.method = describe(path, self.parts, self.metrics, self.trends)

    @property
    def description(self) -> str:
        if not self.metrics:
            return (
                f"Evaluation of {', '.join(self.settings['model'] or self.settings['responses'])}"
            )
        tokens = sum(step["generated_tokens"] for step in self.metrics)
        minutes = sum(step["seconds"] for step in self.metrics) / 60
        return (
            f"{self.settings['method']} on {self.settings['model']}: {len(self.metrics):,} steps, "
            f"{tokens:,} generated tokens, {minutes:,.1f} minutes of training"
        )

    def conclusion(self) -> Conclusion:
        found = self._of_trends() if self.trends else self._without_comparison()
        return found._replace(caveats=list(dict.fromkeys(self._caveats())))

    def _caveats(self) -> Iterator[str]:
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

    def _of_trends(self) -> Conclusion:
        # The worst news on any set comes first.
        trend = min(self.trends.values(), key=lambda t: get_args(Name).index(t.finding.name))
        evidence = []
        for name, each in self.trends.items():
            fall = f" The fall shows from step {each.first_fall}." * (each.first_fall is not None)
            verdict = f" ({each.finding.name})" * (len(self.trends) > 1)
            evidence.append(
                f"{name}{verdict}: {each.finding.evidence}{fall * (len(each.later) > 1)}"
            )
            evidence.append(describe_boundary(each.comparisons[-1]))
        return Conclusion(trend.finding.name, trend.finding.meaning, evidence, self._advice(trend))

    def _without_comparison(self) -> Conclusion:
        results = [each.evaluation for each in self.history.at(None)]
        by_reward = any(m["accuracy"] is None and m["reward"] is not None for m in self.metrics)
        if not results and (by_reward or self.history.by_reward_alone):
            return self._without_verdicts()
        evidence = [
            f"{e.dataset}: {' and '.join(scores)}, on {e.problems:,} problems."
            for e in results
            for scores in [(f"pass@{k} is {e.pass_at[k]:.1%}" for k in sorted({1, e.samples}))]
        ]
        if obstacle := self._obstacles().get("no signal"):
            last = self.metrics[-1]
            causes = {} if (last["accuracy"] or 0) > 0.5 else self._obstacles()
            advice = causes.get("cut off") or causes.get("no answer")
            return Conclusion(
                "no signal", "Training had little to learn from.", evidence, advice or obstacle
            )
        if self.metrics and not results:
            meaning = "There are no held-out problems, and reward alone says nothing of reach."
            return Conclusion("too few problems to tell", meaning, [], "Give --eval-data.")
        advice = "Evaluate another checkpoint, and give both folders to outrider report."
        several = any(len(series) > 1 for series in self.history.by_set.values())
        meaning = "Its evaluations share no problem." if several else "Each set has one evaluation."
        return Conclusion("nothing to compare yet", meaning, evidence, advice)

    def _without_verdicts(self) -> Conclusion:
        evidence = [
            f"{e.dataset}, {e.when}: the mean reward is {e.reward:.4g}, on {e.problems:,} problems."
            for summary in self.history.summaries()
            for e in summary.evaluations
            if e.reward is not None
        ]
        return Conclusion(
            "no verdicts",
            "The rewards do not say which responses are correct, so there is no pass@k.",
            evidence,
            "Name the reward that does with --verdict-from, and its lowest correct value with "
            "--verdict-threshold. The stored responses are then graded again.",
        )

    def _obstacles(self) -> dict[str, str]:
        if not self.metrics:
            return {}
        diagnostics = Diagnostics(self.settings, self.method.suggestions)
        diagnostics.recent.extend(self.metrics)
        return diagnostics.findings()

    def _advice(self, trend: Trend) -> str:
        c, name = trend.comparisons[-1], trend.finding.name
        lower = f"--lr {self.settings['lr'] / 4:.2g}" if self.metrics else "a lower learning rate"
        if name == "trade-off":
            return f"If pass@{c.fell[0]} matters to you, do not train on as it is: try {lower}."
        if name == "collapsing" and 1 in c.fell:
            return f"Try {lower}, and read the rollouts below for a reward that misleads."
        if name == "collapsing":
            steps = [
                m.evaluation.step
                for m in trend.later
                if m.evaluation.step < (trend.first_fall or 0)
            ]
            stop = f"stop by step {steps[-1]}" if steps else "evaluate more often and stop earlier"
            part = self.method.suggestions.get(UNSOLVED_PROBLEMS)
            deeper = f"--method {part}, which samples hard problems more, or " if part else ""
            return f"Try {deeper}{lower}; or {stop}. --keep-best {c.top} keeps the widest model."
        if name == "sharpening":
            if c.before[c.top] > 0.97:
                return "Use harder --eval-data to see whether reach grows."
            part = self.method.suggestions.get(COVERAGE)
            return f"To widen its reach, add {part} to --method." if part else "Use harder --data."
        if name == "gaining":
            return f"Go on with more --steps, and watch pass@{c.top}."
        if obstacles := self._obstacles():
            return next(iter(obstacles.values()))
        if name == "no signal":
            return "Train for more --steps, or with a higher --lr."
        if c.top == 1:
            return "Draw 32 or more samples of each problem."
        needed = math.ceil(c.problems * (c.margin[c.top] / WANTED_MARGIN) ** 2 / 50) * 50
        return f"About {min(needed, 1000):,} held-out problems would narrow it to ± 5 points."

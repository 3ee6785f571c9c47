"""The conclusion that a report opens with."""

from typing import NamedTuple, get_args

from outrider.evaluation.evaluation import Evaluation
from outrider.evaluation.finding import Name, describe_boundary
from outrider.report import advice
from outrider.report.advice import Advice
from outrider.report.run_data import RunData


class Conclusion(NamedTuple):
    """A folder's finding, what is certain, what that means, the numbers, and the next step."""

    name: str
    headline: str
    meaning: str
    evidence: list[str]
    advice: Advice | None


def conclude(run: RunData, others: list[RunData]) -> Conclusion:
    """The conclusion on one folder, in a report that also covers `others`."""
    if run.trends:
        return _of_trends(run)
    results = [each.evaluation for each in run.history.at(None)]
    by_reward = any(m["accuracy"] is None and m["reward"] is not None for m in run.metrics)
    if not results and (by_reward or run.history.by_reward_alone):
        return _without_verdicts(run)
    evidence = [f"{e.dataset}: {_scores(e)}, on {e.problems:,} problems." for e in results]
    if "no signal" in (obstacles := advice.obstacles(run)):
        causes = () if (run.metrics[-1]["accuracy"] or 0) > 0.5 else ("cut off", "no answer")
        kind = next(kind for kind in (*causes, "no signal") if kind in obstacles)
        step = Advice(obstacles[kind], advice.remedy(run, kind))
        meaning = "A group of rollouts teaches nothing when all of them get the same reward."
        return Conclusion("no signal", "Training had little to learn from", meaning, evidence, step)
    if not results:
        repeat = advice.again(run, "held-out", "--eval-data", "HELD_OUT.jsonl")
        step = Advice("Give --eval-data.", repeat)
        meaning = "The training reward alone says nothing of pass@k."
        headline = "No held-out problems were evaluated"
        return Conclusion("too few problems to tell", headline, meaning, [], step)
    headline = _on(results[0].dataset, len(results)) + _scores(results[0])
    if any(each.compared_with(name) is run for each in others for name in each.trends):
        return Conclusion("baseline", headline, "The others are compared with it.", evidence, None)
    return Conclusion("nothing to compare yet", headline, _why_alone(run), evidence, _second(run))


def _of_trends(run: RunData) -> Conclusion:
    def rank(name: str) -> tuple[bool, int]:
        """What is certain comes first, and of that the worst news."""
        trend = run.trends[name]
        c = trend.comparisons[-1]
        return not (c.rose or c.fell), get_args(Name).index(trend.finding.name)

    names, evidence = sorted(run.trends, key=rank), []
    for name in names:
        trend, label = run.trends[name], name
        if baseline := run.compared_with(name):
            label += f", against {baseline.name} at {trend.first.evaluation.when}"
        if len(names) > 1:
            label += f" ({trend.finding.name})"
        line = f"{label}: {trend.finding.evidence}"
        if trend.first_fall is not None and len(trend.later) > 1:
            line += f" The fall shows from step {trend.first_fall}."
        evidence += [line, describe_boundary(trend.comparisons[-1])]
    finding, headline, meaning, _ = run.trends[names[0]].finding
    headline = _on(names[0], len(run.history.by_set)) + headline
    return Conclusion(finding, headline, meaning, evidence, advice.after_comparison(run, names[0]))


def _without_verdicts(run: RunData) -> Conclusion:
    evidence = [
        f"{e.dataset}, {e.when}: the mean reward is {e.reward:.4g}, on {e.problems:,} problems."
        for summary in run.history.summaries()
        for e in summary.evaluations
        if e.reward is not None
    ]
    flags = "--verdict-from", "NAME", "--verdict-threshold", "VALUE"
    of_files = "responses" in run.settings  # whose folder cannot be resumed
    step = Advice(
        "Name the reward that does with --verdict-from, and its lowest correct value with "
        "--verdict-threshold. The stored responses are then graded again.",
        advice.again(run, "graded", *flags) if of_files else advice.resumed(run, *flags),
    )
    meaning = "The rewards do not say which responses are correct."
    return Conclusion("no verdicts", "There are rewards, but no pass@k", meaning, evidence, step)


def _on(dataset: str, sets: int) -> str:
    return f"On {dataset}, " if sets > 1 else ""


def _scores(e: Evaluation) -> str:
    return " and ".join(f"pass@{k} is {e.pass_at[k]:.1%}" for k in sorted({1, e.samples}))


def _why_alone(run: RunData) -> str:
    if any(len(series) > 1 for series in run.history.by_set.values()):
        return "Its evaluations share no problem."
    if run.baseline:
        return f"It shares no problem with {run.baseline.name}."
    return "Each set has one evaluation."


def _second(run: RunData) -> Advice:
    if run.is_training:
        return Advice("The run is evaluated again as it trains.", advice.resumed(run))
    flag = "--responses" if "responses" in run.settings else "--model"
    other = advice.again(run, "other", flag, f"OTHER_{flag[2:].upper()}")
    both = advice.command("outrider", "report", run.path, advice.beside(run, "other"))
    return Advice("Evaluate another checkpoint, and report on both.", f"{other} && {both}")

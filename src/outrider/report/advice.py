"""What to do after a run or an evaluation, with the command that does it."""

import math
import shlex
from pathlib import Path
from typing import NamedTuple

from outrider.evaluation.finding import CEILING
from outrider.report.diagnostics import Diagnostics
from outrider.report.methods import COVERAGE, UNSOLVED_PROBLEMS
from outrider.report.run_data import RunData
from outrider.runs.folder import ROLLOUTS
from outrider.storage import CONFIG_FILE

WANTED_MARGIN = 0.05
ENOUGH_PROBLEMS = 1550
"""So many give the wanted margin whatever the results are."""


class Advice(NamedTuple):
    """A next step, and its shell command. The user fills in the words in capitals."""

    text: str
    command: str


def after_comparison(run: RunData, dataset: str) -> Advice:
    """The advice that follows from the verdict on one set."""
    trend = run.trends[dataset]
    c, verdict = trend.comparisons[-1], trend.finding.name
    if c.top == 1 and not c.fell:
        text = "Draw 32 or more samples of each problem."
        if "responses" in run.settings:
            return Advice(text, again(run, "32", "--samples", 32, "--responses", "MORE.jsonl"))
        flag = "--eval-samples" if run.is_training else "--samples"
        return Advice(text, again(run, "32", flag, 32))
    if verdict in ("no signal", "too few problems to tell") and not c.rose:
        for kind, text in obstacles(run).items():
            return Advice(text, remedy(run, kind))
    if verdict == "too few problems to tell":
        needed = math.ceil(c.problems * (c.margin[c.top] / WANTED_MARGIN) ** 2 / 50) * 50
        needed = min(needed, ENOUGH_PROBLEMS)
        text = f"About {needed:,} held-out problems would narrow pass@{c.top} to ± 5 points."
        if not run.is_training:
            return Advice(f"{text} To see each k on the present ones:", _compare(run, dataset))
        limited = c.problems == run.settings.get("eval_limit")
        flags = ("--eval-limit", needed) if limited else ("--eval-data", "MORE_PROBLEMS.jsonl")
        return Advice(f"{text} To repeat the run with more:", again(run, "more", *flags))
    if not run.is_training:
        return Advice(f"{_stop(run, dataset)}See the change at each k:", _compare(run, dataset))
    return _for_training(run, dataset)


def _for_training(run: RunData, dataset: str) -> Advice:
    trend = run.trends[dataset]
    c, verdict = trend.comparisons[-1], trend.finding.name
    if verdict == "trade-off":
        text = f"If pass@{c.fell[0]} matters to you, train again with a lower learning rate."
        return Advice(text, _slower(run))
    if 1 in c.fell:
        text = "Read the responses below for a reward that misleads, or lower the learning rate."
        return Advice(text, _slower(run))
    if verdict == "collapsing":
        keep = "--keep-best", c.top
        text = f"--keep-best keeps the model with the best pass@{c.top}."
        if part := run.method.suggestions.get(UNSOLVED_PROBLEMS):
            text = f"Train again with {part}, which samples hard problems more. {text}"
            return Advice(_stop(run, dataset) + text, _with_part(run, part, *keep))
        text = f"Train again with a lower learning rate. {text}"
        return Advice(_stop(run, dataset) + text, _slower(run, *keep))
    if c.after[1] > CEILING or (verdict == "sharpening" and c.before[c.top] > CEILING):
        text = f"Use harder --eval-data, on which pass@{c.top} has room to rise."
        return Advice(text, again(run, "harder", "--eval-data", "HARDER_PROBLEMS.jsonl"))
    if verdict == "sharpening":
        if part := run.method.suggestions.get(COVERAGE):
            return Advice(f"To raise pass@{c.top}, add {part} to --method.", _with_part(run, part))
        return Advice("Use harder --data.", _harder(run))
    if verdict == "gaining":
        return Advice(f"Go on with more --steps, and watch pass@{c.top}.", _longer(run))
    return Advice("Train for more --steps, or with a higher --lr.", _longer(run))


def obstacles(run: RunData) -> dict[str, str]:
    """What held training back in its last steps, by kind."""
    if not run.metrics:
        return {}
    diagnostics = Diagnostics(run.settings, run.method.suggestions)
    diagnostics.recent.extend(run.metrics)
    return diagnostics.findings()


def remedy(run: RunData, obstacle: str) -> str:
    """The command that trains again without an obstacle, or else shows the last rollouts."""
    if obstacle == "cut off":
        return again(run, "longer", "--max-new-tokens", 2 * run.settings["max_new_tokens"])
    if obstacle == "no signal" and "harder --data" in obstacles(run)[obstacle]:
        return _harder(run)
    if obstacle == "no signal":
        return again(run, "groups", "--group-size", max(8, 2 * run.settings["group_size"]))
    if obstacle == "discarded":
        return _slower(run)
    if obstacle == "gap":
        return again(run, "fp32", "--precision", "fp32")
    return command("tail", "-n", 1, run.path / ROLLOUTS)


def command(*words: object) -> str:
    """A shell command, quoted. A path that starts with a dash is kept from reading as a flag."""
    return shlex.join(
        f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word)
        for word in words
    )


def again(run: RunData, suffix: str, *flags: object) -> str:
    """The command that repeats the work with other flags, in a folder beside this one."""
    verb, config = "train" if run.is_training else "eval", run.path / CONFIG_FILE
    # The config of stored responses has the default of --samples, however many they had.
    if "responses" in run.settings and "--samples" not in flags:
        counts = (each.evaluations[-1].samples for each in run.history.summaries())
        flags = ("--samples", min(counts, default=1), *flags)
    return command("outrider", verb, config, "--out", beside(run, suffix), *flags)


def beside(run: RunData, suffix: str) -> Path:
    """A name for a new folder beside the run's."""
    path = run.path.resolve() if run.path.name in ("", "..") else run.path
    return path.with_name(f"{path.name}-{suffix}")


def resumed(run: RunData, *flags: object) -> str:
    """The command that continues the work in its folder."""
    verb = "train" if run.is_training else "eval"
    return command("outrider", verb, "--out", run.path, "--resume", *flags)


def _longer(run: RunData) -> str:
    """Each limit that could end the resumed run at once is raised."""
    settings, steps = run.settings, 2 * len(run.metrics)
    flags: list[object] = ["--steps", steps] if steps > settings["steps"] else []
    if tokens := settings.get("total_tokens"):
        flags += ["--total-tokens", 2 * tokens]
    if settings.get("patience"):
        flags += ["--patience", 0]
    if "stop_at" in settings:
        flags += ["--stop-at", 1]
    return resumed(run, *flags)


def _slower(run: RunData, *flags: object) -> str:
    return again(run, "slower", "--lr", f"{run.settings['lr'] / 4:.2g}", *flags)


def _harder(run: RunData) -> str:
    return again(run, "harder", "--data", "HARDER_PROBLEMS.jsonl")


def _with_part(run: RunData, part: str, *flags: object) -> str:
    return again(run, part, "--method", "+".join([*run.parts, part]), *flags)


def _compare(run: RunData, dataset: str) -> str:
    if not (baseline := run.compared_with(dataset)):
        return command("outrider", "compare", run.path)
    step = run.trends[dataset].first.evaluation.step
    several = any(len(series) > 1 for series in baseline.history.by_set.values())
    start = Path(f"{baseline.path}@{max(step, 0)}") if several else baseline.path
    return command("outrider", "compare", start, run.path)


def _stop(run: RunData, dataset: str) -> str:
    trend = run.trends[dataset]
    steps = [m.evaluation.step for m in trend.later if m.evaluation.step < (trend.first_fall or 0)]
    return f"To limit the fall, stop by step {steps[-1]}. " if steps else ""

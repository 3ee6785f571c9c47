"""`outrider compare`."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from outrider import console
from outrider.config.commands import CompareConfig
from outrider.errors import InputError
from outrider.evaluation.comparison import Comparison
from outrider.evaluation.evaluation import Evaluation
from outrider.evaluation.finding import describe_boundary, judge
from outrider.evaluation.history import History, StoredEvaluation
from outrider.evaluation.tables import Comparisons, comparison_table
from outrider.runs.folder import RunFolder
from outrider.runs.results import Selection
from outrider.storage import FORMAT_VERSION, check_new_file, write_atomically

logger = logging.getLogger(__name__)

PROBLEMS_SHOWN = 3


def compare_runs(config: CompareConfig, chosen: Sequence[Selection]) -> Comparisons:
    """Compare each pair of matching evaluations, print the results, and return them by set.

    `chosen` says which evaluations of each of the runs are meant.
    """
    check_new_file(config.out)
    pairs = _pairs(config.runs, chosen)
    comparisons, stored = Comparisons(), []
    for a, b in pairs:
        name = " and ".join(dict.fromkeys(each.evaluation.dataset for each in (a, b)))
        comparisons[name] = c = a.compared(b, looks=len(pairs))
        side_a, side_b = (f"{each.folder} at step {each.evaluation.step}" for each in (a, b))
        logger.info(f"\n{name}: A is {side_a}, and B is {side_b}")
        _show(c)
        for caveat in c.caveats:
            logger.warning(f"{name}: {caveat}")
        moved = {"entered": c.entered, "left": c.left}
        for verb, keys in moved.items():
            for prompt in _prompts(a, keys[:PROBLEMS_SHOWN]):
                logger.info(f"  {verb}: {' '.join(str(prompt).split()):.100}")
        if config.out:
            prompts = {verb: _prompts(a, keys) for verb, keys in moved.items()}
            summary = {"dataset": name, "verdict": judge(c).name, "crossing": c.crossing}
            change = {"difference": {k: c.change(k) for k in c.before}}
            stored.append(summary | asdict(c) | change | prompts)
    if config.out:
        write_atomically(config.out, json.dumps({"format_version": FORMAT_VERSION, "sets": stored}))
    return comparisons


def _show(c: Comparison) -> None:
    console.table(*comparison_table(c))
    finding = judge(c)
    logger.info(f"From A to B: {finding.name}. {finding.meaning}")
    crossing = f"cross at k = {c.crossing}" if c.crossing else f"do not cross up to k = {c.top}"
    logger.info(f"The curves {crossing}, on {c.problems:,} problems.\n{describe_boundary(c)}")


def _pairs(
    runs: list[str], chosen: Sequence[Selection]
) -> list[tuple[StoredEvaluation, StoredEvaluation]]:
    sides = [_open(run, each.evaluations) for run, each in zip(runs, chosen, strict=True)]
    if len(sides) == 1:
        history, step = sides[0]
        ends = [(history.by_set[b.evaluation.dataset][0], b) for b in history.at(step)]
        if not (pairs := [(a, b) for a, b in ends if a is not b and a.shared(b)]):
            a, b = ends[0]
            why = "" if a is b else "".join(f" {text}" for text in a.mismatches(b))
            raise InputError(f"{runs[0]} has one evaluation of its problems.{why} Name a second.")
        return pairs
    first, second = (history.at(step) for history, step in sides)
    if not (pairs := [(a, other) for a in first if (other := a.counterpart(second))]):
        why = " ".join(first[0].mismatches(second[0]))
        raise InputError(f"{runs[0]} and {runs[1]} have no problem in common. {why}")
    return pairs


def _open(run: str, only: list[Evaluation] | None) -> tuple[History, int | None]:
    """Open DIR or DIR@STEP, and return its evaluations and the step, if one is named."""
    path, step = Path(run), None
    if not path.exists() and (match := re.fullmatch(r"(.+)@(\d+)", run)):
        path, step = Path(match[1]), int(match[2])
    history = History(only, path) if only else RunFolder.existing(path).history()
    if history.by_reward_alone and not history.by_set:
        raise InputError(
            f"{run} has no pass@k, as its rewards did not say what is correct. Run it again with "
            f"--resume, and --verdict-from or --verdict-threshold."
        )
    if not history.at(step):
        steps = sorted({m.evaluation.step for series in history.by_set.values() for m in series})
        advice = f"It has steps {', '.join(map(str, steps))}." if steps else "Run outrider eval."
        raise InputError(f"{run} holds no such evaluation. {advice}")
    return history, step


def _prompts(stored: StoredEvaluation, keys: list[str]) -> list[object]:
    """Return the prompts of these problems, or their keys if the samples were deleted."""
    if not stored.file.path.exists():
        return list(keys)
    offsets = dict(zip(stored.counts().keys, stored.counts().offsets, strict=True))
    return [stored.file.row_at(offsets[key])["prompt"] for key in keys]

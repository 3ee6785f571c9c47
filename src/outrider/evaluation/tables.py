"""Evaluations as lines and tables in the terminal, and as tables in a notebook."""

import logging

from outrider import console
from outrider.evaluation import notebook
from outrider.evaluation.comparison import Comparison
from outrider.evaluation.evaluation import Evaluation, Interval
from outrider.evaluation.finding import judge
from outrider.evaluation.history import History, Summary
from outrider.evaluation.pass_at_k import doublings

logger = logging.getLogger(__name__)

RARE = ("timed out", "unscored")
"""The rows that are hidden while their value is zero."""


def _reward(result: Evaluation) -> str:
    return "none" if result.reward is None else f"{result.reward:.3f}"


def _change_table(
    first: Evaluation, last: Evaluation, with_failures: bool
) -> tuple[list[str], list[list[str]]]:
    before, after = _rows(first, with_failures), _rows(last, with_failures)
    rows = []
    for label in before:
        if label in after:
            a, b = before[label][0], after[label][0]
            if a or b or label not in RARE:
                rows.append([label, f"{a:.1%}", f"{b:.1%}", f"{100 * (b - a):+.1f}"])
    return ["", "reference" if first.step < 0 else "before", f"step {last.step}", "change"], rows


def _interval_table(result: Evaluation) -> tuple[list[str], list[list[str]]]:
    rows = [
        [label, f"{value:.1%}", " to ".join(f"{end:.1%}" for end in interval or ())]
        for label, (value, interval) in _rows(result).items()
        if value or label not in RARE
    ]
    return ["", "share", "95% interval"], rows


def _rows(
    result: Evaluation, with_failures: bool = True
) -> dict[str, tuple[float, Interval | None]]:
    n, correct_if_answered = result.samples, None
    if result.no_answer is not None:
        correct_if_answered = result.pass_at[1] / ((1 - result.no_answer) or 1)
    rows: dict[str, tuple[float | None, Interval | None]] = {
        **{f"pass@{k}": (result.pass_at[k], result.pass_at_interval[k]) for k in doublings(n)},
        f"avg@{n}": (result.avg, result.avg_interval),
        "majority vote": (result.majority, result.majority_interval),
    }
    if with_failures:
        rows |= {
            "no answer": (result.no_answer, None),
            "correct, of those with an answer": (correct_if_answered, None),
            "timed out": (result.timed_out, None),
            "unscored": (result.unscored, None),
        }
    return {label: (value, ends) for label, (value, ends) in rows.items() if value is not None}


def show_evaluation(result: Evaluation) -> None:
    """Log one line with an evaluation's pass@1 and its largest pass@k."""
    ks = sorted({1, result.samples} & result.pass_at.keys())
    scores = (
        "  ".join(f"pass@{k} {result.pass_at[k]:.1%}" for k in ks) or f"reward {_reward(result)}"
    )
    logger.info(f"{result.when}  {result.dataset}  {scores}")


def show_history(history: History) -> None:
    """Log a table for each evaluation set, its caveats, and what its change means."""
    for summary in history.summaries():
        title, header, rows = _summary_table(summary)
        logger.info(f"\n{title}")
        console.table(header, rows)
        last = summary.evaluations[-1]
        if last.pass_at and last.no_answer is None:
            logger.info("Only a built-in verifier tells a wrong answer from no answer.")
        for caveat in summary.caveats:
            logger.warning(f"{last.dataset}: {caveat}")
    for text in _findings(history):
        logger.info(text)


def history_as_html(history: History) -> str:
    """Return the tables, caveats and findings of `show_history`, for a notebook."""
    tables = (
        notebook.table(*_summary_table(summary)) + notebook.paragraphs(summary.caveats)
        for summary in history.summaries()
    )
    return "".join(tables) + notebook.paragraphs(_findings(history))


def evaluation_as_html(result: Evaluation) -> str:
    """Return an evaluation's table and caveats, for a notebook."""
    title, header, rows = _summary_table(Summary([result], result.caveats))
    table = notebook.table(f"{title}, at {result.when}", header, rows)
    return table + notebook.paragraphs(result.caveats)


def comparison_table(c: Comparison) -> tuple[list[str], list[list[str]]]:
    """Return the header and rows of a comparison: both sides' pass@k, and their difference."""
    rows = []
    significant = dict.fromkeys(c.rose, "rose") | dict.fromkeys(c.fell, "fell")
    for k in doublings(c.top):
        change, margin = c.change(k), c.margin[k]
        values = f"{c.before[k]:.1%}", f"{c.after[k]:.1%}", f"{100 * change:+.1f}"
        low, high = max(change - margin, -1), min(change + margin, 1)
        interval = f"{100 * low:+.1f} to {100 * high:+.1f}"
        rows.append([f"pass@{k}", *values, interval, significant.get(k, "")])
    return ["", "A", "B", "B − A", "95% interval", "beyond noise"], rows


class Comparisons(dict[str, Comparison]):
    """What `compare` returns: a comparison for each set, which a notebook shows as tables."""

    def _repr_html_(self) -> str:
        html = ""
        for name, c in self.items():
            finding = judge(c)
            html += notebook.table(f"{name}: {c.problems} shared problems", *comparison_table(c))
            html += notebook.paragraphs([f"Finding: {finding.name}. {finding.meaning}", *c.caveats])
        return html


def _summary_table(summary: Summary) -> tuple[str, list[str], list[list[str]]]:
    evaluations, _, on_all_problems = summary
    first, last = evaluations[0], evaluations[-1]
    problems = "problems" if on_all_problems else "shared problems"
    title = f"{last.dataset}: {last.problems} {problems}, {last.samples} samples each"
    if not last.pass_at:
        return title, ["", "mean reward"], [[e.when, _reward(e)] for e in evaluations]
    if first is last:
        return title, *_interval_table(last)
    return title, *_change_table(first, last, on_all_problems)


def _findings(history: History) -> list[str]:
    return [
        f"{dataset}: {finding.headline}.\n  Finding: {finding.name}. {finding.meaning}"
        for dataset, finding in history.findings().items()
    ]

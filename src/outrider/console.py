"""The terminal: a line a step, a progress bar where there is a screen, and the closing table."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from statistics import fmean
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

from outrider import distributed
from outrider.errors import first_line, printable
from outrider.evaluation.evaluation import Evaluation, Interval
from outrider.evaluation.finding import Finding
from outrider.evaluation.history import Summary
from outrider.evaluation.pass_at_k import doublings
from outrider.types import Metrics

STEPS_FOR_ETA = 20
RARE = ("timed out", "unscored")


class _Output:
    """A stream that may be closed at its other end. From then on, what is written is dropped."""

    def __init__(self, stream: Any, on_closed_pipe: Callable[[], None]) -> None:
        self.stream = getattr(stream, "rich_proxied_file", stream)
        self.on_closed_pipe = on_closed_pipe

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> None:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError as error:
            # Else the next print would fail too, be it the user's or Python's own at exit.
            with suppress(OSError), open(os.devnull, "w") as null:  # noqa: PTH123
                os.dup2(null.fileno(), self.stream.fileno())
            if isinstance(error, BrokenPipeError):
                self.on_closed_pipe()

    def flush(self) -> None:
        """`write` has done it."""


class Display:
    def __init__(self, quiet: bool) -> None:
        silent = not distributed.is_first()
        quiet = quiet or silent
        # Names of files and data sets are the user's text, and must not be read as markup.
        options: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
        self.on_closed_pipe: Callable[[], None] = lambda: None
        out: Any = _Output(sys.stdout, lambda: self.on_closed_pipe())
        err: Any = _Output(sys.stderr, lambda: self.on_closed_pipe())
        self.console = Console(file=out, quiet=quiet, **options)
        self.errors = Console(file=err, quiet=silent, **options)
        self.alerts = Console(file=err, **options)
        self.bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=self.console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=3600,
            disable=quiet or not (self.console.is_terminal or self.console.is_jupyter),
        )
        self.said: set[str] = set()
        self.recent_seconds: deque[float] = deque(maxlen=STEPS_FOR_ETA)

    def __enter__(self) -> None:
        self.bars.start()

    def __exit__(self, *_: object) -> None:
        if not self.bars.disable:
            self.bars.stop()

    def say(self, text: str, once: bool = False) -> None:
        if not once or self._is_new(text):
            self.console.print(printable(text), soft_wrap=True)

    def warn(self, text: str) -> None:
        console = self.console if self.bars.live.is_started else self.errors
        if self._is_new(text):
            console.print(f"warning: {printable(text)}", style="yellow", soft_wrap=True)

    def alert(self, text: str) -> None:
        """A warning from any rank, and each time."""
        console = self.console if self.bars.live.is_started else self.alerts
        console.print(f"warning: {printable(text)}", style="yellow", soft_wrap=True)

    @contextmanager
    def tolerating(self, what: str) -> Iterator[None]:
        """For work that only shows results, and so must not end the run that makes them."""
        try:
            yield
        except Exception as error:
            self.warn(
                f"{what} failed, and was skipped: {type(error).__name__}: {first_line(error)}"
            )

    def _is_new(self, text: str) -> bool:
        new = text not in self.said
        self.said.add(text)
        return new

    @contextmanager
    def activity(self, name: str, rollouts: int | None = None) -> Iterator[None]:
        self.activity_bar = self.bars.add_task(printable(name), total=rollouts)
        try:
            yield
        finally:
            self.bars.remove_task(self.activity_bar)

    def add_rollouts(self, count: int) -> None:
        self.bars.advance(self.activity_bar, count)

    def start_steps(self, done: int, total: int, tokens: int | None = None) -> None:
        self.steps, self.tokens = total, tokens
        self.steps_bar = self.bars.add_task("steps", total=total, completed=done)

    def finish_step(self, m: Metrics) -> None:
        self.bars.advance(self.steps_bar)
        self.recent_seconds.append(m["seconds"])
        steps = self.steps
        if self.tokens:
            by_tokens = math.ceil((self.tokens - m["total_tokens"]) / m["generated_tokens"])
            steps = min(steps, m["step"] + max(by_tokens, 0))
            self.bars.update(self.steps_bar, total=steps)
        left = timedelta(seconds=round(fmean(self.recent_seconds) * (steps - m["step"])))
        reward = "none" if m["reward"] is None else f"{m['reward']:.3f}"
        self.say(
            f"step {m['step']}/{steps}  reward {reward}  entropy {m['entropy']:.2f}  "
            f"trained {m['trained_rollouts']}/{m['rollouts']}  {m['seconds']:.1f} s  ETA {left}"
        )

    def evaluation(self, result: Evaluation) -> None:
        ks = sorted({1, result.samples} & result.pass_at.keys())
        scores = "  ".join(f"pass@{k} {result.pass_at[k]:.1%}" for k in ks)
        self.say(f"{result.when}  {result.dataset}  {scores or f'reward {_reward(result)}'}")

    def results(self, summaries: Sequence[Summary]) -> None:
        for evaluations, caveats, on_all_problems in summaries:
            first, last = evaluations[0], evaluations[-1]
            shared = "" if on_all_problems else " shared"
            self.say(
                f"\n{last.dataset}: {last.problems}{shared} problems, {last.samples} samples each"
            )
            if not last.pass_at:
                self.table(["", "mean reward"], [[e.when, _reward(e)] for e in evaluations])
            elif first is last:
                self.table(*_interval_table(last))
            else:
                self.table(*_change_table(first, last, on_all_problems))
            if last.pass_at and last.no_answer is None:
                self.say("Only a built-in verifier tells a wrong answer from no answer.")
            for caveat in caveats:
                self.warn(f"{last.dataset}: {caveat}")

    def findings(self, findings: Mapping[str, Finding]) -> None:
        for dataset, finding in findings.items():
            self.say(f"{dataset}: {finding.name}. {finding.meaning}")

    def table(self, headings: list[str], rows: list[list[str]]) -> None:
        table = Table(box=box.SIMPLE_HEAD, collapse_padding=True)
        table.add_column(headings[0], no_wrap=True)
        for heading in headings[1:]:
            table.add_column(heading, justify="right", overflow="fold")  # no digit is cut off
        for row in rows:
            table.add_row(*map(printable, row))
        self.console.print(table)


def _reward(result: Evaluation) -> str:
    return "none" if result.reward is None else f"{result.reward:.3f}"


def _change_table(
    first: Evaluation, last: Evaluation, with_failures: bool
) -> tuple[list[str], list[list[str]]]:
    before, after = _rows(first, with_failures), _rows(last, with_failures)
    rows = [
        [label, f"{a:.1%}", f"{b:.1%}", f"{100 * (b - a):+.1f}"]
        for label in before
        if label in after
        for a, b in [(before[label][0], after[label][0])]
        if a or b or label not in RARE
    ]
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
    failures = {
        "no answer": (result.no_answer, None),
        "correct, of those with an answer": (correct_if_answered, None),
        "timed out": (result.timed_out, None),
        "unscored": (result.unscored, None),
    }
    rows |= failures if with_failures else {}
    return {label: (value, ends) for label, (value, ends) in rows.items() if value is not None}

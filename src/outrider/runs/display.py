"""The terminal: a line a step, a progress bar where there is a screen, and the closing table."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean

from rich import box, progress
from rich.console import Console
from rich.table import Table

from outrider.measure.evaluation import Evaluation
from outrider.types import Metrics

STEPS_FOR_ETA = 20


class Display:
    def __init__(self, quiet: bool) -> None:
        # Names of files and data sets are the user's text, and must not be read as markup.
        self.console = Console(markup=False, emoji=False, highlight=False, quiet=quiet)
        self.errors = Console(markup=False, emoji=False, highlight=False, stderr=True)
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
        self.recent_seconds: deque[float] = deque(maxlen=STEPS_FOR_ETA)

    def __enter__(self) -> None:
        self.bars.start()

    def __exit__(self, *_: object) -> None:
        if not self.bars.disable:
            self.bars.stop()

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)

    def warn(self, text: str) -> None:
        console = self.console if self.bars.live.is_started else self.errors
        console.print(f"warning: {text}", style="yellow", soft_wrap=True)

    @contextmanager
    def activity(self, name: str, rollouts: int | None = None) -> Iterator[None]:
        self.activity_bar = self.bars.add_task(name, total=rollouts)
        try:
            yield
        finally:
            self.bars.remove_task(self.activity_bar)

    def add_rollouts(self, count: int) -> None:
        self.bars.advance(self.activity_bar, count)

    def start_steps(self, done: int, total: int) -> None:
        self.steps = total
        self.steps_bar = self.bars.add_task("steps", total=total, completed=done)

    def finish_step(self, m: Metrics) -> None:
        self.bars.advance(self.steps_bar)
        self.recent_seconds.append(m["seconds"])
        left = timedelta(seconds=round(fmean(self.recent_seconds) * (self.steps - m["step"])))
        reward = "none" if m["reward"] is None else f"{m['reward']:.3f}"
        self.say(
            f"step {m['step']}/{self.steps}  reward {reward}  entropy {m['entropy']:.2f}  "
            f"trained {m['trained_rollouts']}/{m['rollouts']}  {m['seconds']:.1f} s  ETA {left}"
        )

    def evaluation(self, result: Evaluation) -> None:
        scores = "  ".join(f"pass@{k} {result.pass_at[k]:.1%}" for k in sorted({1, result.samples}))
        self.say(f"step {result.step}  {result.dataset}  {scores}")

    def results(self, evaluations: Sequence[Evaluation]) -> None:
        for dataset in dict.fromkeys(each.dataset for each in evaluations):
            first, *later = (each for each in evaluations if each.dataset == dataset)
            self.say(f"\n{dataset}: {first.problems} problems, {first.samples} samples each")
            self.console.print(_table([first, *later[-1:]]))


def _table(columns: list[Evaluation]) -> Table:
    compared = len(columns) == 2
    table = Table("", box=box.SIMPLE_HEAD)
    for heading in ("before", f"step {columns[-1].step}", "change") if compared else ("share",):
        table.add_column(heading, justify="right")
    for label, before in _rows(columns[0]).items():
        after = _rows(columns[-1])[label]
        if before or after or label not in ("timed out", "unscored"):
            cells = [f"{after:.1%}", f"{100 * (after - before):+.1f}"] if compared else []
            table.add_row(label, f"{before:.1%}", *cells)
    return table


def _rows(result: Evaluation) -> dict[str, float]:
    ks = sorted({2**i for i in range(result.samples.bit_length())} | {result.samples})
    answered = 1 - result.no_answer
    return {
        **{f"pass@{k}": result.pass_at[k] for k in ks},
        "no answer": result.no_answer,
        "correct, of those with an answer": result.pass_at[1] / answered if answered else 0.0,
        "cut off": result.cut_off,
        "timed out": result.timed_out,
        "unscored": result.unscored,
    }

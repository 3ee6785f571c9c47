"""The terminal. Outrider's output goes to the `outrider` logger, and this module shows it.

A program that gives that logger a handler of its own gets the messages there, and no progress bars.
"""

import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

from outrider import distributed
from outrider.errors import first_line, printable

logger = logging.getLogger("outrider")
FROM_ANY_RANK = {"from_any_rank": True}
"""As a record's `extra`, it is shown from every rank. Other records show on the first."""
# Names of files and data sets are the user's text, and must not be read as markup.
PLAIN: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
closed_pipe_listeners: list[Callable[[], None]] = []


class _Output:
    """A stream that may be closed at its other end. From then on, what is written is dropped."""

    def __init__(self, stream: Any) -> None:
        self.stream = getattr(stream, "rich_proxied_file", stream)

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
                for listener in closed_pipe_listeners:
                    listener()

    def flush(self) -> None:
        """`write` has done it."""


class _Terminal(logging.Handler):
    """Prints information to stdout and each distinct warning to stderr, above any progress bars."""

    def __init__(self, quiet: bool) -> None:
        super().__init__()
        streams: list[Any] = [_Output(sys.stdout), _Output(sys.stderr)]
        self.out, self.err = (Console(file=stream, **PLAIN) for stream in streams)
        has_screen = self.out.is_terminal or self.out.is_jupyter
        self.bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=self.out,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=3600,
            disable=quiet or not has_screen or not distributed.is_first(),
        )
        self.warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage())
        if record.levelno < logging.WARNING:
            self.out.print(text, soft_wrap=True)
        elif text not in self.warned:
            self.warned.add(text)
            stream = self.out if self.bars.live.is_started else self.err
            stream.print(f"warning: {text}", style="yellow", soft_wrap=True)

    def filter(self, record: logging.LogRecord) -> bool:
        return distributed.is_first() or hasattr(record, "from_any_rank")


@contextmanager
def showing(quiet: bool) -> Iterator[None]:
    """Show Outrider's messages while a command runs: all of them, or with `quiet` the warnings."""
    before = logger.level, logger.propagate, logger.handlers
    logger.setLevel(logging.WARNING if quiet else logger.level or logging.INFO)
    if not logger.handlers:
        logger.handlers, logger.propagate = [_Terminal(quiet)], False
    try:
        yield
    finally:
        level, logger.propagate, logger.handlers = before
        logger.setLevel(level)
        closed_pipe_listeners.clear()


@contextmanager
def activity(name: str, total: int | None = None, done: int = 0) -> Iterator[None]:
    """Show a progress bar, where there is a screen. `advance` moves the newest one."""
    if not (bars := _bars()):
        yield
        return
    task = bars.add_task(printable(name), total=total, completed=done)
    bars.start()
    try:
        yield
    finally:
        bars.remove_task(task)
        if not bars.tasks:
            bars.stop()


def advance(count: int, total: int | None = None) -> None:
    """Move the newest progress bar on, and give it a new total if there is one."""
    if (bars := _bars()) and bars.task_ids:
        bars.update(bars.task_ids[-1], advance=count, total=total)


def table(headings: list[str], rows: list[list[str]]) -> None:
    """Log a table, with its first column to the left and the others to the right."""
    grid = Table(box=box.SIMPLE_HEAD, collapse_padding=True)
    grid.add_column(headings[0], no_wrap=True)
    for heading in headings[1:]:
        grid.add_column(heading, justify="right", overflow="fold")  # no digit is cut off
    for row in rows:
        grid.add_row(*map(printable, row))
    Console(file=(text := io.StringIO()), force_jupyter=False, **PLAIN).print(grid)
    logger.info("\n".join(line.rstrip() for line in text.getvalue().splitlines()))


@contextmanager
def tolerating(what: str) -> Iterator[None]:
    """Turn an error into a warning, for work that only shows results and must not end a run."""
    try:
        yield
    except Exception as error:
        logger.warning(
            f"{what} failed, and was skipped: {type(error).__name__}: {first_line(error)}"
        )


def _bars() -> progress.Progress | None:
    terminals = (handler for handler in logger.handlers if isinstance(handler, _Terminal))
    return next((each.bars for each in terminals if not each.bars.disable), None)

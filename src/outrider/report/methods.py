"""What the report shows of a run's method. The method's parts supply it, as plain data."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from outrider.evaluation.history import Trend
from outrider.storage import read_rows
from outrider.types import Metrics

UNSOLVED_PROBLEMS, COVERAGE = "unsolved problems", "coverage"
"""What a part may be suggested for: groups that are all wrong, and a pass@k that does not rise."""
MOST_ROWS, LONGEST_CELL = 20, 500
Panels = dict[str, tuple[str, dict[str, str]]]
"""Charts by title: the y axis, and a name for each metric, or pattern of metrics, to draw."""


class ReportTable(NamedTuple):
    """A table of text on a page."""

    title: str
    headings: list[str]
    rows: list[list[str]]


def cell_text(value: Any) -> str:
    """A table's text for a value: a share as a percentage, and a long text shortened."""
    if isinstance(value, float):
        return f"{value:.0%}"
    return "" if value is None else shortened(value, LONGEST_CELL)


def shortened(text: Any, most: int | None) -> str:
    """A text or a chat as text. Past `most` characters, a count takes the place of its middle."""
    if isinstance(text, list):
        text = "\n\n".join(f"{message['role']}: {message['content']}" for message in text)
    text = str(text)
    if most is None or len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


class MethodReport(NamedTuple):
    """The share of a run's page that its method's parts supply."""

    panels: dict[str, Panels]
    """By the name under which each part logs its metrics."""
    tables: list[ReportTable]
    suggestions: dict[str, str]
    """A part that could be added to the method, by what it helps with."""


DescribeMethod = Callable[[Path, list[str], list[Metrics], dict[str, Trend]], MethodReport]
"""From a run's folder, the names of its parts, its metrics and its trends."""


def log_table(title: str, log: Path, columns: dict[str, str]) -> ReportTable:
    """A table of rows from all over a log, with a heading for each of the keys in `columns`."""
    rows = read_rows(log)
    spread = rows[:: max(1, len(rows) // MOST_ROWS)][:MOST_ROWS]
    title += f": {len(spread)} of the {len(rows):,} in {log.parent.name}/{log.name}"
    return ReportTable(
        title, [*columns.values()], [[cell_text(r[k]) for k in columns] for r in spread]
    )

"""Tables of what a method wrote or found."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from outrider.report.browser import shortened
from outrider.report.run_data import RunData
from outrider.runs.folder import METHOD_LOGS
from outrider.storage import read_rows

MOST_ROWS, LONGEST_CELL = 20, 500


class ReportTable(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]


def of(subject: RunData) -> list[ReportTable]:
    def table(title: str, file: str, columns: dict[str, str]) -> ReportTable:
        rows = read_rows(subject.path / METHOD_LOGS / file)
        spread = rows[:: max(1, len(rows) // MOST_ROWS)][:MOST_ROWS]
        return ReportTable(
            title, list(columns.values()), [[_cell(row[k]) for k in columns] for row in spread]
        )

    shared = {"step": "Step", "source": "Original", "prompt": "Variant"}
    found = [
        table(
            "Accepted variants",
            "variants.jsonl",
            shared | {"answer": "Answer", "accuracy": "Solved"},
        ),
        table("Variants that earned nothing", "rejected.jsonl", shared | {"fate": "Why"}),
        *_strategies(subject),
    ]
    return [exhibit for exhibit in found if exhibit.rows]


def _strategies(subject: RunData) -> Iterator[ReportTable]:
    last = subject.metrics[-1] if subject.metrics else {}
    if not (arms := last.get("psra/arms")):
        return
    columns = {"success": "Success", "budget": "Budget share", "steerability": "Steerability"}
    columns |= {"occupancy": "Unguided occupancy", "status": "Status"}
    rows = [
        [arm, text, *(last.get(f"psra/{c}/{arm}") for c in columns)] for arm, text in arms.items()
    ]
    headings = ["Arm", "Instruction", *columns.values()]
    yield ReportTable(
        "Strategies at the last step", headings, [list(map(_cell, row)) for row in rows]
    )

    counts = [last[f"psra/{key}"] for key in ("unsolved", "recovered", "recovered_by_switching")]
    recovery: list[list[Any]] = [["training problems, once met again", *counts]]
    for name, trend in subject.trends.items():
        unsolved = trend.first.tally().correct.count(0)
        recovery.append([name, unsolved, len(trend.comparisons[-1].entered), None])
    headings = [
        "Problems",
        "Unsolved at first",
        "Recovered",
        "Share",
        "First solved by another strategy",
    ]
    rows = [[name, a, b, b / a if a else None, other] for name, a, b, other in recovery]
    yield ReportTable(
        "Recovery, without guidance", headings, [list(map(_cell, row)) for row in rows]
    )


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0%}"
    return "" if value is None else shortened(value, LONGEST_CELL)

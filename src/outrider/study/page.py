"""A study's page and table."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outrider import console
from outrider.report.charts import Chart
from outrider.report.methods import ReportTable
from outrider.report.page import drawn, write_page
from outrider.study.plan import ONLY_TASK

logger = logging.getLogger(__name__)

Row = dict[str, Any]


def write_study(rows: list[Row], out: Path) -> None:
    """Write a study's page to the folder `out`, and log its tables."""
    tasks = []
    for name in dict.fromkeys(row["task"] for row in rows):
        title = out.resolve().name if name == ONLY_TASK else name
        base, *methods = (row for row in rows if row["task"] == name and row["seeds"])
        k = max(base["pass_at"])
        methods.sort(key=_rank, reverse=True)
        facts = (
            f"The base model has pass@1 {base['pass_at'][1]:.1%} and pass@{k} "
            f"{base['pass_at'][k]:.1%}. Methods are compared where they first reach the "
            f"target pass@1 of {methods[0]['level']:.1%}, and at the end of the budget."
        )
        tables = [_at_level(methods, k), _at_the_end(methods, k)]
        if len(methods) > 1:
            tables.append(_against_the_baseline(methods, k))
        failures = [
            f"{r['method']} {r['failure']}" for r in rows if r["task"] == name and not r["seeds"]
        ]
        caveats = [f"{row['method']}: {text}" for row in methods for text in row["caveats"]]
        caveats += [
            f"{row['method']}: the search chose {key} = {row['chosen'][key]}, at the edge of what "
            f"it tried. A better value may lie beyond."
            for row in methods
            for key in row["at_edge"]
        ]
        charts = drawn([_as_in_tables(base, methods, k), *_along(methods)])
        tasks.append(
            {
                "name": title,
                "facts": [facts, *failures, *caveats],
                "tables": tables,
                "charts": charts,
            }
        )
        logger.info(f"\n{title}: {facts}")
        for table in tables:
            logger.info(table.title)
            console.table(table.headings, table.rows)
        for caveat in caveats:
            logger.warning(caveat)
    write_page(
        out / "report.html",
        Path(__file__).with_name("page.html"),
        name=out.resolve().name,
        tasks=tasks,
    )
    logger.info(f"The report is in {out / 'report.html'}")


def _rank(row: Row) -> tuple[float, float]:
    curve = row["at_level"]["pass_at"] if row["at_level"] else {1: row["pass_at"][1]}
    return row["reached"] / row["seeds"], curve[max(curve)]


def _at_level(methods: list[Row], k: int) -> ReportTable:
    rows = [
        [
            row["method"],
            f"{row['reached']}/{row['seeds']}",
            *(_cells(row["at_level"], k) if row["at_level"] else [""] * len(_headings(k))),
        ]
        for row in methods
    ]
    title = "At the first evaluation that reaches the target pass@1"
    return ReportTable(title, ["", "seeds there", *_headings(k)], rows)


def _at_the_end(methods: list[Row], k: int) -> ReportTable:
    rows = [
        [
            row["method"],
            ", ".join(f"{key} {value}" for key, value in row["chosen"].items()),
            *_cells(row, k),
        ]
        for row in methods
    ]
    return ReportTable("At the end of the budget", ["", "chosen", *_headings(k)], rows)


def _against_the_baseline(methods: list[Row], k: int) -> ReportTable:
    baseline, rows = methods[0]["baseline"], []
    for row in methods:
        against = row["against"].get(baseline)
        changes = [_change(against["pass_at_1"]), _change(against)] if against else ["", ""]
        costs = row["rollouts"], row["tokens"] - row["tokens_beforehand"], row["tokens_beforehand"]
        rows.append([row["method"], *changes, *(f"{cost:,}" for cost in costs)])
    headings = ["", "pass@1", f"pass@{k}", "rollouts", "tokens in training", "tokens before it"]
    return ReportTable(f"Against {baseline}, at the end of the budget", headings, rows)


def _change(paired: Row) -> str:
    change, margin = f"{100 * paired['change']:+.1f}", paired["change_margin"]
    return change + (" (one seed)" if margin is None else f" ± {100 * margin:.1f}")


def _headings(k: int) -> list[str]:
    return ["pass@1", f"pass@{k}", f"pass@{k} against base", "tokens", "seconds"]


def _cells(summary: Row, k: int) -> list[str]:
    cost = [f"{summary['tokens']:,}", f"{summary['seconds']:,.0f}"]
    return [_share(summary, 1), _share(summary, k), _change(summary), *cost]


def _share(summary: Row, k: int) -> str:
    margin = summary["margin"][k]
    return f"{100 * summary['pass_at'][k]:.1f}" + (
        "" if margin is None else f" ± {100 * margin:.1f}"
    )


def _band(points: list[Row], k: int) -> dict[str, list[float]]:
    pairs = [(point["pass_at"][k], point["margin"][k] or 0) for point in points]
    low, high = zip(*((max(m - e, 0), min(m + e, 1)) for m, e in pairs), strict=True)
    return {"y": [mean for mean, _ in pairs], "low": list(low), "high": list(high)}


def _trade(when: str, note: str, lines: dict[str, list[Row]], k: int) -> Chart:
    title, note = f"pass@{k} against pass@1, {when}", f"{note} Up and to the right is better."
    chart = Chart(title, "pass@1", f"share solved in {k}", note, percent_x=True)
    for name, points in lines.items():
        chart.add(name, _band(points, 1)["y"], **_band(points, k))
    return chart


def _as_in_tables(base: Row, methods: list[Row], k: int) -> Chart:
    lines = {row["method"]: [base, *filter(None, [row["at_level"]]), row] for row in methods}
    return _trade("as in the tables", "At the start, the target and the end.", lines, k)


def _along(methods: list[Row]) -> Iterator[Chart]:
    lines = {row["method"]: row["along"] for row in methods}
    k = max(methods[0]["along"][0]["pass_at"])
    yield _trade("along training", "Bands are 95% intervals over seeds.", lines, k)
    for cost in "tokens", "seconds":
        chart = Chart(f"pass@1 against {cost}", cost, "share solved")
        for name, points in lines.items():
            chart.add(name, [point[cost] for point in points], **_band(points, 1))
        yield chart

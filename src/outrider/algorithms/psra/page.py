"""The page and the summary of a repertoire."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from outrider import distributed
from outrider.algorithms.psra.repertoire import PAGE_FILE, Repertoire
from outrider.evaluation.history import Trend
from outrider.report.charts import Chart
from outrider.report.methods import ReportTable, cell_text, shortened
from outrider.report.page import drawn, write_page
from outrider.types import Metrics

logger = logging.getLogger(__name__)

CONDITIONS = ("unguided", "placebo", "instruction", "exemplars")


@distributed.once
def write_strategies(repertoire: Repertoire, folder: Path) -> None:
    """Write a repertoire's page to its folder, and log its summary."""
    found, scores = repertoire.findings, repertoire.findings["predictor"]
    passed, tested = len(repertoire.strategies), len(repertoire.candidates)
    headline = f"{passed} of {tested} candidates passed" if passed else "No strategy passed"
    evidence = [
        _origin(found, tested),
        f"A candidate passes if its instruction and its exemplars each raise the share of "
        f"responses in its components above both controls, on {found['trial_problems']} separate "
        f"problems.",
        f"The coverage predictor {'beats' if scores['beats'] else 'does not beat'} its early-layer "
        f"baseline: a log score of {scores['score']:.3f} against {scores['early_layer']:.3f} "
        f"(± {scores['margin']:.3f}).",
        f"Unguided accuracy is {found['unguided_accuracy']:.1%}. All this took "
        f"{found['search_tokens'] + found['trial_tokens']:,} generated tokens.",
    ]
    verdicts = _verdicts(repertoire)
    exemplars = [
        [each.name, shortened(exemplar.problem, None), exemplar.solution]
        for each in repertoire.candidates
        for exemplar in each.exemplars
    ]
    write_page(
        folder / PAGE_FILE,
        Path(__file__).with_name("page.html"),
        model=repertoire.model,
        passed=passed,
        headline=headline,
        evidence=evidence,
        verdicts=verdicts,
        charts=drawn(_charts(repertoire)),
        exemplars=ReportTable("Exemplars", ["Candidate", "Problem", "Solution"], exemplars),
    )
    logger.info("\n  ".join([f"{headline}.", *evidence]))
    for name, instruction, *shares, lift, p, _, verdict in verdicts.rows:
        logger.info(f"{name} {verdict}, {shares[0]} → {shares[2]} ({lift}, p = {p}): {instruction}")
    logger.info(f"The page is in {folder / PAGE_FILE}")


def _origin(found: dict[str, Any], tested: int) -> str:
    if "given" in found:
        return f"Of the {found['given']} instructions given, {tested} changed some responses."
    return (
        f"The mixture has {found['components']} components. {found['worded']} could be worded, "
        f"and they merge into {found['merged']} groups, of which {found['stable']} proved stable."
    )


def _verdicts(repertoire: Repertoire) -> ReportTable:
    rows = [
        [
            each.name,
            each.instruction,
            *(f"{c.occupancy[name]:.1%}" for name in CONDITIONS),
            f"{100 * (c.occupancy['instruction'] - c.occupancy['unguided']):+.1f} points",
            f"{c.p_value:.2g}",
            f"{c.accuracy:.1%}",
            "passed" if c.passed else "failed",
        ]
        for each in repertoire.candidates
        if (c := each.certificate)
    ]
    under = ["Unguided", "Placebo", "Instructed", "Shown"]
    headings = ["", "Instruction", *under, "Lift", "Corrected p", "Accuracy", "Verdict"]
    return ReportTable("Candidates, and the share of responses in their components", headings, rows)


def _charts(repertoire: Repertoire) -> Iterator[Chart]:
    space, found = repertoire.space, repertoire.findings
    centred = space.means - space.means.mean(0)
    plane = np.pad(centred @ np.linalg.svd(centred)[2][:2].T, ((0, 0), (0, 1)))
    note = "Each circle is a component, and its area the share of the fitted responses in it."
    chart = Chart("The components", "first principal axis", "second principal axis", note)
    groups = {each.name: each.components for each in repertoire.candidates}
    groups["in no candidate"] = sorted(set(range(len(plane))).difference(*groups.values()))
    for name, members in groups.items():
        sizes = (8 + 70 * np.sqrt(space.weights[members])).round().tolist()
        x, y = plane[members, :2].round(9).T.tolist()
        chart.add(name, x, y, sizes=sizes, before=name == "in no candidate")
    yield chart

    coverage = found["coverage"]
    note = (
        "Gap mass is the predicted probability of the components that a problem's unguided "
        "responses missed. The band holds 95% of random sets."
    )
    counts = range(1, len(coverage["strategies"]) + 1)
    chart = Chart("Coverage", "number of strategies", "share of the gap mass", note)
    chart.add("their footprints", counts, coverage["strategies"])
    band = {"low": coverage["random_low"], "high": coverage["random_high"]}
    yield chart.add("as many random components", counts, coverage["random"], before=True, **band)

    rescue = found["rescue"]
    note = f"Of {rescue['problems']} all-wrong problems. Switched is an oracle's best choice."
    chart = Chart("Rescue@B", "B, further rollouts", "share solved", note)
    for key, name in {
        "unguided": "unguided",
        "same": "same strategy",
        "switched": "switched",
    }.items():
        curve = rescue.get(key, [])
        chart.add(name, range(1, len(curve) + 1), curve, before=key == "unguided")
    yield chart


def run_tables(metrics: list[Metrics], trends: dict[str, Trend]) -> Iterator[ReportTable]:
    """The tables in a PSRA run's report: its strategies, and the problems that it recovered."""
    last = metrics[-1] if metrics else {}
    if not (arms := last.get("psra/arms")):
        return
    columns = {"success": "Success", "budget": "Budget share", "steerability": "Steerability"}
    columns |= {"occupancy": "Unguided occupancy", "status": "Status"}
    rows = [
        [arm, text, *(last.get(f"psra/{c}/{arm}") for c in columns)] for arm, text in arms.items()
    ]
    headings = ["Arm", "Instruction", *columns.values()]
    yield ReportTable(
        "Strategies at the last step", headings, [list(map(cell_text, row)) for row in rows]
    )

    counts = [last[f"psra/{key}"] for key in ("unsolved", "recovered", "recovered_by_switching")]
    recovery: list[list[Any]] = [["training problems, once met again", *counts]]
    for name, trend in trends.items():
        unsolved = trend.first.counts().correct.count(0)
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
        "Recovery, without guidance", headings, [list(map(cell_text, row)) for row in rows]
    )

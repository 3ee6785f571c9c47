"""Putting a page together."""

import base64
import hashlib
import logging
import os
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2

from outrider import distributed
from outrider.errors import InputError
from outrider.report import charts
from outrider.report.browser import browsable
from outrider.report.conclusion import conclude
from outrider.report.methods import DescribeMethod
from outrider.report.run_data import RunData
from outrider.storage import write_atomically

logger = logging.getLogger(__name__)

ASSETS = Path(__file__).with_name("assets")
MARK = '<meta name="generator" content="Outrider">'
BROWSER_BYTES = 3_000_000
"""The plotting library takes 5 MB, and a page must stay under 10."""


@distributed.once
def write_report(
    paths: Sequence[Path], describe: DescribeMethod, out: Path | None = None, say: bool = False
) -> Path:
    """Write one page on the folders, and return its path. With `say`, log its conclusions too."""
    out = out or (paths[0] if len(paths) == 1 else Path()) / "report.html"
    runs: list[RunData] = []
    common = os.path.commonpath([path.resolve().parent for path in paths])
    for path in paths:
        name = str(path.resolve().relative_to(common))
        runs.append(RunData(path, name, runs[0] if runs else None, describe))
    pages: list[dict[str, Any]] = [
        {
            "run": run,
            "conclusion": conclude(run, runs),
            "caveats": list(dict.fromkeys(run.caveats())),
            "sections": {
                "Evaluation": drawn(charts.of_evaluations(run)),
                "Training": drawn(charts.of_training(run)),
                "The method": drawn(charts.of_methods(run)),
            },
            "browser": browsable(run, BROWSER_BYTES // len(runs)),
        }
        for run in runs
    ]
    pages.sort(key=lambda page: not page["run"].trends)  # comparisons come first
    together = drawn(charts.across_runs(runs)) if len(runs) > 1 else []
    write_page(out, ASSETS / "report.html", pages=pages, together=together)
    for page in pages if say else ():
        finding, headline, meaning, evidence, advice = page["conclusion"]
        lines = [f"{page['run'].name}: {headline}.", f"Finding: {finding}. {meaning}", *evidence]
        logger.info("\n  ".join([*lines, *(advice or ())]))
        for caveat in page["caveats"]:
            logger.warning(caveat)
    return out


def drawn(found: Iterable[charts.Chart]) -> list[dict[str, Any]]:
    """The charts that have something to draw, as plain data."""
    return [vars(chart) for chart in found if chart.traces]


def write_page(out: Path, template: Path, **values: Any) -> None:
    """Render a template to `out`, which must be new or a page that Outrider wrote."""
    try:
        if out.exists():
            with out.open("rb") as file:
                if MARK.encode() not in file.read(1000):
                    raise InputError(f"{out} exists, and is not a report. Choose another --out.")
        page = (
            _templates(template.parent)
            .get_template(template.name)
            .render(scripts=_scripts(), mark=MARK, **values)
        )
        write_atomically(out, page.encode(errors="replace").decode())
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from error


@cache
def _templates(folder: Path) -> jinja2.Environment:
    loader = jinja2.FileSystemLoader([folder, ASSETS])
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)


@cache
def _scripts() -> dict[str, str]:
    """The page's scripts, by hash. Its policy lets no other script run, and nothing be fetched."""
    plotly = find_spec("plotly")  # importing it would take longer than the whole report
    assert plotly and plotly.origin
    files = Path(plotly.origin).with_name("package_data") / "plotly.min.js", ASSETS / "page.js"
    texts = [file.read_text(encoding="utf-8") for file in files]
    return {base64.b64encode(hashlib.sha256(t.encode()).digest()).decode(): t for t in texts}

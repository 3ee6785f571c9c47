"""Showing a run's results in the terminal and as a page. A failure here never ends a run."""

import logging
from pathlib import Path

from outrider import console, distributed
from outrider.algorithms.reporting import describe_method
from outrider.config.commands import ReportConfig
from outrider.evaluation.tables import show_history
from outrider.report.page import write_report
from outrider.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def report_on(config: ReportConfig) -> Path:
    """Run `outrider report`: write the page, print its findings, and return its path."""
    path = write_report(config.runs, describe_method, config.out, say=True)
    logger.info(f"The report is in {path}")
    return path


@distributed.once
def show_results(folder: RunFolder) -> None:
    """Print the table of each evaluation set in the folder."""
    with console.tolerating("The table of results"):
        show_history(folder.history())


@distributed.once
def update_report(folder: RunFolder, announce: bool = False) -> None:
    """Write the folder's report.html anew."""
    with console.tolerating("Writing the report"):
        path = write_report([folder.path], describe_method)
        if announce:
            logger.info(f"The report is in {path}")

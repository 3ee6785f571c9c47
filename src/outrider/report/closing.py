"""What a command shows of its folder. None of it can end the command."""

from outrider import distributed
from outrider.console import Display
from outrider.report.page import write_report
from outrider.runs.folder import RunFolder


@distributed.once
def show_results(folder: RunFolder, display: Display) -> None:
    with display.tolerating("The table of results"):
        history = folder.history()
        display.results(history.summaries())
        display.findings(history.findings())


@distributed.once
def update_report(folder: RunFolder, display: Display, announce: bool = False) -> None:
    with display.tolerating("Writing the report"):
        path = write_report([folder.path])
        if announce:
            display.say(f"The report is in {path}")

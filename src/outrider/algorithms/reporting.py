"""What the built-in parts add to a run's report. It runs none of the user's code."""

from contextlib import suppress
from pathlib import Path

from outrider.algorithms.registry import PARTS, table_name
from outrider.algorithms.settings import train_config
from outrider.errors import InputError
from outrider.evaluation.history import Trend
from outrider.report.methods import MethodReport
from outrider.types import Metrics


def describe_method(
    folder: Path, names: list[str], metrics: list[Metrics], trends: dict[str, Trend]
) -> MethodReport:
    """Return the named parts' panels and tables, and suggestions of parts to add."""
    parts = {name: PARTS[name] for name in names if name in PARTS}
    tables = [table for part in parts.values() for table in part.tables(folder, metrics, trends)]
    panels = {table_name(name): part.panels for name, part in parts.items()}
    return MethodReport(panels, [table for table in tables if table.rows], suggestions(names))


def suggestions(names: list[str]) -> dict[str, str]:
    """Map each symptom of a run to the first part that helps and combines with the named ones."""
    built_in, found = [name for name in names if name in PARTS], dict[str, str]()
    for name, part in PARTS.items():
        if part.helps_with and name not in built_in:
            with suppress(InputError):
                method = [*built_in, name]
                train_config(None, {"model": "-", "data": "-", "out": "-", "method": method})
                found = dict.fromkeys(part.helps_with, name) | found
    return found

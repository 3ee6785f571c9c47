"""The Python API. Its keywords are the settings that the command line has as flags.

Each command is imported only when it is called, because importing torch takes seconds, and a typo
should be reported without that wait.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from outrider import console
from outrider.algorithms.settings import train_config
from outrider.config import commands as schemas
from outrider.config.grading import Output
from outrider.errors import InputError
from outrider.runs.folder import Run, RunFolder
from outrider.runs.invocation import invocation
from outrider.runs.settings import command_config
from outrider.training.callbacks import Callback
from outrider.user_code.references import restoring_import_path

if TYPE_CHECKING:
    from outrider.data.dataset import LoadedDataset
    from outrider.evaluation.comparison import Comparison
    from outrider.evaluation.evaluation import Evaluation

C = TypeVar("C", bound=Output)
T = TypeVar("T")


@restoring_import_path()
def train(
    config: str | Path | None = None, /, callbacks: Sequence[Callback] = (), **settings: Any
) -> Run:
    """Train a model on problems with verifiable answers.

    `config` is a TOML file of settings, and keywords override it. Tables are dicts, as in
    `lora={"rank": 16}`. `data` and `eval_data` also take a list of dicts or a `datasets.Dataset`,
    `reward` takes functions, and `method` takes a list of names and `Part` classes.
    """
    if not all(isinstance(callback, Callback) for callback in callbacks):
        raise InputError("Each of `callbacks` must be an instance of outrider.Callback.")
    checked = train_config(config, settings)
    folder = RunFolder(checked.out)
    if checked.dry_run:
        from outrider.commands.dry_run import dry_run

        with console.showing(checked.quiet):
            return dry_run(checked, folder)
    with invocation(checked):
        with folder.claimed(checked):
            from outrider.training.run import run_training

            run_training(checked, folder, callbacks)
        return folder.read()


@restoring_import_path()
def evaluate(config: str | Path | None = None, /, **settings: Any) -> "list[Evaluation]":
    """Measure the pass@k of models, of an endpoint or of existing responses.

    It takes settings as `train` does, and returns one evaluation for each model and set.
    """
    from outrider.commands.evaluate import run_evaluation

    return _run(run_evaluation, command_config(schemas.EvalConfig, config, settings))


def inspect_data(*sources: Any, **settings: Any) -> "LoadedDataset":
    """Show how problems are read, and what is left out."""
    from outrider.commands.data import show_data

    return _run(show_data, _config(schemas.DataConfig, "data", sources, settings))


@restoring_import_path()
def grade(*responses: Any, **settings: Any) -> list[dict[str, Any]]:
    """Grade existing responses, with no model loaded.

    It returns their rows, with `correct`, `verdict`, `error_class` and `reward` added.
    """
    from outrider.commands.grade import grade_responses

    return _run(grade_responses, _config(schemas.GradeConfig, "responses", responses, settings))


def compare(*runs: str | Path, **settings: Any) -> "dict[str, Comparison]":
    """Compare two runs or evaluations, problem by problem.

    It returns a comparison for each set that they share.
    """
    from outrider.commands.compare import compare_runs

    return _run(compare_runs, _config(schemas.CompareConfig, "runs", runs, settings))


def write_report(*runs: str | Path, **settings: Any) -> Path:
    """Write one offline page on one or several runs, and say what it finds."""
    from outrider.training.reporting import report_on

    return _run(report_on, _config(schemas.ReportConfig, "runs", runs, settings))


@restoring_import_path()
def run_study(*study: str | Path, **settings: Any) -> list[dict[str, Any]]:
    """Compare methods over seeds, at equal budgets of generated tokens.

    It returns the rows of summary.json.
    """
    from outrider.commands import study as command

    return _run(command.run_study, _config(schemas.StudyConfig, "study", study, settings))


def export(*checkpoint: str | Path, **settings: Any) -> Path:
    """Turn any checkpoint into a model that loads with from_pretrained."""
    config = _config(schemas.ExportConfig, "checkpoint", checkpoint, settings)
    from outrider.commands.export import export_checkpoint

    return _run(export_checkpoint, config)


def check(config: str | Path | None = None, /, **settings: Any) -> dict[str, str]:
    """Test this machine, or these ranks, before a long run."""
    checked = command_config(schemas.CheckConfig, config, settings)
    from outrider.commands.check import run_checks

    return _run(run_checks, checked)


def _config(schema: type[C], key: str, arguments: Sequence[Any], settings: dict[str, Any]) -> C:
    """Build the settings of a command whose positional arguments give the setting `key`."""
    if arguments:
        settings = {key: list(arguments), **settings}
    return command_config(schema, None, settings)


def _run(command: Callable[[C], T], config: C) -> T:
    with invocation(config):
        return command(config)

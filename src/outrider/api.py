"""The Python API. Its keywords are the settings that the command line has as flags.

Each command is imported only when it is called, because importing torch takes seconds, and a typo
should be reported without that wait.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrider import console, signatures
from outrider.algorithms.settings import train_config
from outrider.config import commands as schemas
from outrider.config.grading import Output
from outrider.errors import InputError
from outrider.evaluation.evaluation import Evaluation, Evaluations
from outrider.evaluation.tables import Comparisons
from outrider.runs.folder import RunFolder
from outrider.runs.invocation import invocation
from outrider.runs.loaded_models import LoadedModels
from outrider.runs.results import selections
from outrider.runs.run import Run
from outrider.runs.settings import command_config
from outrider.training.callbacks import Callback
from outrider.user_code.references import restoring_import_path

if TYPE_CHECKING:
    from outrider.data.dataset import LoadedDataset

Results = str | Path | Run | Evaluation | Sequence[Evaluation]


def _with_signature[T](function: T) -> T:
    """Show `help` and notebooks the signature that lists the function's settings."""
    listed = getattr(signatures, function.__name__)  # type: ignore[attr-defined]
    function.__signature__ = inspect.signature(listed)  # type: ignore[attr-defined]
    return function


@_with_signature
@restoring_import_path()
def train(
    config: str | Path | None = None, /, callbacks: Sequence[Callback] = (), **settings: Any
) -> Run:
    """Train a model on problems with verifiable answers.

    `config` is a TOML file of settings, and keywords override it. Tables are dicts, as in
    `lora={"rank": 16}`. Several settings also take objects: `model` a loaded model, with its
    `tokenizer`; `lora` peft's `LoraConfig`; `data` and `eval_data` a list of dicts, a DataFrame or
    a `Dataset`; `reward` functions and reward models; and `method` `Part` classes and instances.
    """
    if not all(isinstance(callback, Callback) for callback in callbacks):
        raise InputError("Each of `callbacks` must be an instance of outrider.Callback.")
    loaded = LoadedModels(config, settings, training=True)
    checked = train_config(config, loaded.settings)
    folder = RunFolder(checked.out)
    if checked.dry_run:
        from outrider.commands.dry_run import dry_run

        with console.showing(checked.quiet), loaded.saved(folder):
            return dry_run(checked, folder)
    with invocation(checked):
        with folder.claimed(checked), loaded.saved(folder):
            from outrider.training.run import run_training

            run_training(checked, folder, callbacks)
        return folder.read()


@_with_signature
@restoring_import_path()
def evaluate(config: str | Path | None = None, /, **settings: Any) -> Evaluations:
    """Measure the pass@k of models, of an endpoint or of existing responses.

    It takes settings as `train` does, and returns one evaluation for each model and set.
    """
    from outrider.commands.evaluate import run_evaluation

    loaded = LoadedModels(config, settings, training=False)
    checked = command_config(schemas.EvalConfig, config, loaded.settings)
    return _run(partial(run_evaluation, loaded=loaded), checked)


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


def compare(*runs: Results, **settings: Any) -> Comparisons:
    """Compare two runs or evaluations, problem by problem.

    Each is a folder, or what `train` or `evaluate` returned. It returns a comparison for each set
    that they share.
    """
    from outrider.commands.compare import compare_runs

    chosen = selections(settings.pop("runs", runs))
    config = _config(schemas.CompareConfig, "runs", [each.folder for each in chosen], settings)
    return _run(partial(compare_runs, chosen=chosen), config)


def write_report(*runs: Results, **settings: Any) -> Path:
    """Write one offline page on one or several runs, and say what it finds.

    Each is a folder, or what `train` or `evaluate` returned, which stands for its whole folder.
    """
    from outrider.training.reporting import report_on

    chosen = selections(settings.pop("runs", runs))
    folders = [each.folder for each in chosen]
    folders = [each for index, each in enumerate(folders) if each not in folders[:index]]
    if any(each.is_temporary for each in chosen):
        settings["out"] = settings.get("out") or "report.html"
    return _run(report_on, _config(schemas.ReportConfig, "runs", folders, settings))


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


def _config[C: Output](
    schema: type[C], key: str, arguments: Sequence[Any], settings: dict[str, Any]
) -> C:
    """Build the settings of a command whose positional arguments give the setting `key`."""
    if arguments:
        settings = {key: list(arguments), **settings}
    return command_config(schema, None, settings)


def _run[C: Output, T](command: Callable[[C], T], config: C) -> T:
    with invocation(config):
        return command(config)

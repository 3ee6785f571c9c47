"""Outrider from Python. Keywords are the settings that the command line has as flags.

Each command is imported when it is called: torch takes seconds, and a typo should not wait.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrider import config as schemas
from outrider import distributed
from outrider.errors import InputError
from outrider.runs.folder import RunFolder
from outrider.runs.settings import command_config, train_config
from outrider.training.callbacks import Callback

if TYPE_CHECKING:
    from outrider.algorithms.psra.repertoire import Repertoire
    from outrider.data.dataset import LoadedDataset
    from outrider.evaluation.comparison import Comparison
    from outrider.evaluation.evaluation import Evaluation
    from outrider.runs.folder import Run


def train(
    config: str | Path | None = None, /, callbacks: Sequence[Callback] = (), **settings: Any
) -> "Run":
    """Train a model on problems with verifiable answers.

    `config` is a TOML file of settings, and keywords override it. Tables are dicts, as in
    `lora={"rank": 16}`. `data` and `eval_data` also take a list of dicts or a `datasets.Dataset`,
    `reward` takes functions, and `method` takes a list of names and `Part` classes.
    """
    if not all(isinstance(callback, Callback) for callback in callbacks):
        raise InputError("Each of `callbacks` must be an instance of outrider.Callback.")
    checked = train_config(Path(config) if config else None, settings)
    folder = RunFolder(checked.out)
    if checked.dry_run:
        from outrider.commands.dry_run import dry_run

        return dry_run(checked, folder)
    with _joined(checked, even_alone=checked.offload):
        with folder.claimed(checked):
            from outrider.training.trainer import Trainer

            Trainer(checked, folder, callbacks).run()
        return folder.read()


def evaluate(config: str | Path | None = None, /, **settings: Any) -> "list[Evaluation]":
    """Measure the pass@k of models, of an endpoint or of existing responses.

    Takes settings as `train` does, and returns one evaluation for each model and set.
    """
    checked = command_config(schemas.EvalConfig, Path(config) if config else None, settings)
    from outrider.commands.evaluate import run_evaluation

    with _joined(checked):
        return run_evaluation(checked)


def inspect_data(*sources: Any, **settings: Any) -> "LoadedDataset":
    """Show how problems are read, and what is left out."""
    from outrider.commands.data import show_data

    return show_data(command_config(schemas.DataConfig, None, _with("data", sources, settings)))


def grade(*responses: Any, **settings: Any) -> list[dict[str, Any]]:
    """Grade existing responses, with no model loaded.

    Returns their rows, with `correct`, `verdict`, `error_class` and `reward` added.
    """
    from outrider.commands.grade import grade_responses

    settings = _with("responses", responses, settings)
    return grade_responses(command_config(schemas.GradeConfig, None, settings))


def compare(*runs: str | Path, **settings: Any) -> "dict[str, Comparison]":
    """Compare two runs or evaluations, problem by problem.

    Returns a comparison for each set that they share.
    """
    from outrider.commands.compare import compare_runs

    return compare_runs(command_config(schemas.CompareConfig, None, _with("runs", runs, settings)))


def write_report(*runs: str | Path, **settings: Any) -> Path:
    """Write one offline page on one or several runs, and say what it finds."""
    from outrider.console import Display
    from outrider.report import page

    config = command_config(schemas.ReportConfig, None, _with("runs", runs, settings))
    display = Display(config.quiet)
    path = page.write_report(config.runs, config.out, display)
    display.say(f"The report is in {path}")
    return path


def find_strategies(config: str | Path | None = None, /, **settings: Any) -> "Repertoire":
    """Find and certify a model's strategies, for --method psra."""
    checked = command_config(schemas.StrategiesConfig, Path(config) if config else None, settings)
    folder = RunFolder(checked.out)
    with _joined(checked), folder.claimed(checked):
        from outrider.algorithms.psra.command import run_discovery

        return run_discovery(checked, folder)


def run_study(*study: str | Path, **settings: Any) -> list[dict[str, Any]]:
    """Compare methods over seeds, at equal budgets of generated tokens.

    Returns the rows of summary.json.
    """
    from outrider.commands import study as command

    return command.run_study(
        command_config(schemas.StudyConfig, None, _with("study", study, settings))
    )


def export(*checkpoint: str | Path, **settings: Any) -> Path:
    """Turn any checkpoint into a model that loads with from_pretrained."""
    config = command_config(schemas.ExportConfig, None, _with("checkpoint", checkpoint, settings))
    from outrider.commands.export import export_checkpoint

    return export_checkpoint(config)


def check(config: str | Path | None = None, /, **settings: Any) -> dict[str, str]:
    """Test this machine, or these ranks, before a long run."""
    checked = command_config(schemas.CheckConfig, Path(config) if config else None, settings)
    from outrider.commands.check import run_checks

    with _joined(checked, even_alone=checked.offload):
        return run_checks(checked)


def _joined(config: schemas.EngineConfig, even_alone: bool = False) -> AbstractContextManager[None]:
    return distributed.joined(config.device, config.rank_timeout, even_alone)


def _with(key: str, arguments: Sequence[Any], settings: dict[str, Any]) -> dict[str, Any]:
    return {key: list(arguments), **settings} if arguments else settings

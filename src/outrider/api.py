"""Outrider from Python. Keywords are the settings that the command line has as flags."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrider.callbacks import Callback
from outrider.errors import InputError
from outrider.runs.folder import RunFolder
from outrider.settings import eval_config, train_config

if TYPE_CHECKING:
    from outrider.measure.evaluation import Evaluation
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
    with folder.claimed(checked):
        from outrider.trainer import Trainer  # torch takes seconds, and a typo should not wait

        Trainer(checked, folder, callbacks).run()
    return folder.read()


def evaluate(config: str | Path | None = None, /, **settings: Any) -> "list[Evaluation]":
    """Measure a model's pass@k.

    Takes settings as `train` does, and returns one evaluation for each source in `data`.
    """
    checked = eval_config(Path(config) if config else None, settings)
    from outrider.evaluator import run_evaluation

    return run_evaluation(checked)

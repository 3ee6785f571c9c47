"""The model that a command's settings name, checked and set up as they ask, but not loaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from outrider.config.commands import EvalConfig
from outrider.config.training import TrainConfig
from outrider.errors import InputError
from outrider.models.folders import ADAPTER_FILE
from outrider.models.lora_checks import check_adapter
from outrider.models.source import ModelSource, inspect_adapter, inspect_model
from outrider.runs.folder import RunFolder
from outrider.runs.inputs import check_base
from outrider.runs.series import run_of


def start_of_run(
    settings: Mapping[str, Any], base_model: str | None = None, revision: str | None = None
) -> ModelSource:
    """Inspect the model that a run with these stored settings started from.

    `base_model` and `revision` say where it is now. If it was an adapter, they may instead name the
    base of that adapter.
    """
    name, revision = settings["model"], revision if base_model else settings.get("revision")
    if base_model and (_is_adapter(base_model) or not _is_adapter(name)):
        name, base_model = base_model, None
    source = inspect_model(name, revision, base_model or settings.get("base_model"))
    return source.in_four_bits(settings.get("load_in_4bit"))


def evaluated_source(name: str, config: EvalConfig) -> ModelSource:
    """Inspect a model or an adapter that is to be evaluated.

    The base model of a run's adapters, and the first model of a run's series, must be the model
    that the run started from. They are in 4 bits if it was.
    """
    runs = (Path(each) for each in config.model if run_of(Path(each)) == Path(each).absolute())
    starts = {RunFolder(run).settings()["model"]: run for run in runs}
    if run := starts.get(name) or (run_of(Path(name)) if _is_adapter(name) else None):
        source = start_of_run(RunFolder(run).settings(), config.base_model, config.revision)
        check_base(run, source.name, source.fingerprint(), "--base-model")
        if name not in starts:
            source = inspect_adapter(Path(name), source.name, source.revision)
    else:
        source = inspect_model(name, config.revision, config.base_model)
    return as_configured(source, config)


def as_configured(source: ModelSource, config: TrainConfig | EvalConfig) -> ModelSource:
    """Apply the settings that say how a model is held, and where its responses end."""
    source = source.in_four_bits(config.load_in_4bit)
    if source.four_bit and config.sampler == "vllm":
        raise InputError("A 4-bit model needs the built-in sampler. Leave out --sampler vllm.")
    if source.four_bit and config.precision == "fp64":
        raise InputError("A 4-bit model cannot compute in --precision fp64.")
    if source.four_bit and source.adapter:
        check_adapter(source)
    by_template = config.end_at_turn and config.chat_template
    return source if by_template else source.without_turn_end()


def _is_adapter(name: str) -> bool:
    return Path(name, ADAPTER_FILE).is_file()

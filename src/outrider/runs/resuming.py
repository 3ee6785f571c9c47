"""Which settings may differ when work in a folder is continued."""

from pathlib import Path
from typing import Any

from outrider.config.commands import EvalConfig
from outrider.config.engine import RunConfig
from outrider.config.episodes import without_file
from outrider.config.grading import GradingConfig
from outrider.config.secrets import masked
from outrider.config.training import TrainConfig
from outrider.config.values import SOURCES, Values, changeable, flag, flatten, setting_paths
from outrider.errors import InputError
from outrider.runs.inputs import INPUTS_FILE
from outrider.runs.settings import plain_values
from outrider.user_code.references import short_name

BY_CONTENT = {*SOURCES, "revision", "keep_overlap"}
"""Settings whose effect is compared by its fingerprint, so that a file or a model may move."""


def check_settings(folder: Path, stored: Values, config: RunConfig) -> None:
    """Raise InputError if `config` differs from the stored settings where it must not."""
    free = changeable(type(config)) | BY_CONTENT
    if isinstance(config, TrainConfig):
        if (folder / INPUTS_FILE).exists():
            free |= {"model", "base_model"}  # the models are compared by their stored fingerprints
            if "reference" in stored and config.reference:
                free |= {"reference"}
        elif not Path(stored["model"]).exists() and Path(config.model).is_dir():
            free |= {"model"}  # format version 1 kept no fingerprint, and the model has moved
    else:  # stored responses are graded again
        free |= {*GradingConfig.model_fields, "base_model"}
    old, new = _old_and_new(stored, config)
    for key in sorted(old.keys() | new.keys()):
        adds_samples = isinstance(config, EvalConfig) and key.rpartition(".")[2] == "samples"
        if old.get(key) != new.get(key) and not (_is_among(key, free) or adds_samples):
            raise InputError(
                f"Cannot resume {folder} with {flag(key)} {new.get(key)!r}: "
                f"it was started with {old.get(key)!r}."
            )


def changed_settings(stored: Values, config: TrainConfig) -> list[dict[str, Any]]:
    """Return a row with the old and new value of each changeable setting that differs."""
    old, new = _old_and_new(stored, config)
    return [
        {"setting": key, "from": old.get(key), "to": new.get(key)}
        for key in sorted((old.keys() | new.keys()) - {"out", "quiet"})
        if _is_among(key, changeable(type(config))) and old.get(key) != new.get(key)
    ]


def _old_and_new(stored: Values, config: RunConfig) -> tuple[Values, Values]:
    """Return both sets of settings, flat. One that is newer than the folder had its default."""
    old, new = _comparable(stored), _comparable(plain_values(config))
    fields = setting_paths(type(config))
    for key in (new.keys() & fields.keys()) - old.keys():
        old[key] = fields[key].default
    return old, new


def _is_among(key: str, names: set[str]) -> bool:
    return key in names or key.partition(".")[0] in names


def _comparable(values: Values) -> Values:
    """Flatten the settings, and reduce the user's code to names, since its files may have moved."""
    flat = {"verdict_from": [], **flatten(masked(values))}
    flat["reward"] = list(map(short_name, flat["reward"]))
    for key in flat.keys() & {"tools", "environment_factory"}:
        flat[key] = list(map(without_file, flat[key]))
    if "method" in flat:
        flat["method"] = "+".join(map(short_name, flat["method"].split("+")))
    return flat

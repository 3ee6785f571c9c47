"""From TOML files, flags and keywords to one checked config, and back to TOML's terms."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError, create_model

from outrider.algorithms.registry import PARTS, find_parts, find_recipe, table_name
from outrider.config import SamplingConfig, TrainConfig
from outrider.config.secrets import HIDDEN, is_secret, masked
from outrider.data.tasks import task_defaults
from outrider.errors import InputError, did_you_mean
from outrider.rewards.verdicts import verdict_names
from outrider.runs.migrations import read_settings
from outrider.runs.paths import SOURCES, anchored
from outrider.storage import CONFIG_FILE
from outrider.user_code.references import describe_object

Values = dict[str, Any]
NEVER_ECHOED = ("endpoint", "writer_endpoint", "api_key_env", "options")
"""What is wrong with one of these may be that it holds a key."""
C = TypeVar("C", bound=BaseModel)


def merge(*layers: Mapping[str, Any]) -> Values:
    """Later layers win, table by table. Keys may use hyphens, and dots for tables."""
    merged: Values = {}
    for layer in layers:
        for path, value in layer.items():
            key, _, inner = path.replace("-", "_").partition(".")
            value = {inner: value} if inner else value
            if isinstance(value, Mapping) and key not in SOURCES:
                below = merged.get(key)
                value = merge(below if isinstance(below, dict) else {}, value)
            merged[key] = value
    return merged


def flatten(values: Values, prefix: str = "") -> Values:
    flat: Values = {}
    for key, value in values.items():
        is_table = isinstance(value, dict)
        flat |= flatten(value, f"{prefix}{key}.") if is_table else {f"{prefix}{key}": value}
    return flat


def flag(path: str) -> str:
    return "--" + path.replace("_", "-")


def command_config(schema: type[C], file: Path | None, overrides: Values) -> C:
    values = _given(file, overrides)
    return validate(schema, merge(_task_defaults(schema, values), values))


def train_config(file: Path | None, overrides: Values) -> TrainConfig:
    """It has a table for each part of the method, which is that part."""
    values = _given(file, overrides)
    method = values.get("method", TrainConfig.model_fields["method"].default)
    named, recipe = find_parts(method), find_recipe(method)
    values["method"] = "+".join(named)
    parts = {table_name(name): part for name, part in named.items()}
    for name in PARTS:
        if table_name(name) in values.keys() - parts.keys():
            raise InputError(f"There are settings for {name}, but --method is {values['method']}.")
    tables: Values = {name: (part, ...) for name, part in parts.items()}
    schema = create_model("TrainConfig", __base__=TrainConfig, **tables)
    defaults: list[Values] = [part.defaults | {name: {}} for name, part in parts.items()]
    preferred = merge(*defaults, recipe.settings if recipe else {}, _task_defaults(schema, values))
    minibatches = preferred.pop("minibatches", 1)
    config = validate(schema, merge(preferred, values))
    if "minibatches" not in values:  # only the user's own count is refused for being too high
        config.minibatches = min(minibatches, config.prompts_per_step)
    for name in parts:
        getattr(config, name).prepare(config)
    return config


def setting_paths(schema: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    """Each setting's dotted name and pydantic field."""
    paths: dict[str, Any] = {}
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            paths |= setting_paths(field.annotation, f"{prefix}{name}.")
        else:
            paths[prefix + name] = field
    return paths


def plain_values(config: SamplingConfig) -> Values:
    """The config as TOML can hold it, less its secrets and its data, which may be in memory."""
    objects = {*SOURCES, "reward", "verdict_from"}
    values = config.model_dump(mode="json", exclude_none=True, exclude=objects)
    values["reward"] = [r if isinstance(r, str) else describe_object(r) for r in config.reward]
    values["verdict_from"] = verdict_names(config)
    return anchored({key: value for key, value in masked(values).items() if value != {}})


def _given(file: Path | None, overrides: Values) -> Values:
    values = _with_stored(file, overrides)
    for path, value in flatten(values).items():
        if isinstance(value, str) and value == HIDDEN:
            if path == "vllm.options.hf_token":  # vLLM then takes the user's login
                del values["vllm"]["options"]["hf_token"]
            else:
                raise InputError(f"{flag(path)} is a secret, and was not stored. Give it again.")
    return values


def _with_stored(file: Path | None, overrides: Values) -> Values:
    values = merge(read_settings(file) if file else {}, overrides)
    stored = Path(values.get("out") or "", CONFIG_FILE)
    if not (values.get("out") and stored.is_file()):
        return values
    earlier = read_settings(stored)
    if values.get("resume"):
        return merge(earlier, values)
    # An evaluation is continued without --resume, and its prompts must stay the same.
    lasting = earlier.keys() & {"template_date"} if "method" not in earlier else ()
    return merge({key: earlier[key] for key in lasting}, values)


def _task_defaults(schema: type[BaseModel], values: Values) -> Values:
    defaults = task_defaults(values.get("data"))
    return {key: value for key, value in defaults.items() if key in schema.model_fields}


def validate(schema: type[C], values: Values) -> C:
    try:
        return schema.model_validate(values)
    except ValidationError as invalid:
        # A misspelt name also shows up as a missing one, so it is the better clue.
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
    path = ".".join(str(key) for key in error["loc"] if isinstance(key, str))
    if error["type"] == "extra_forbidden":
        raise InputError(f"Unknown setting {path}.{did_you_mean(path, setting_paths(schema))}")
    if error["type"] == "missing":
        raise InputError(f"{flag(path)} is required.")
    message = error["msg"].removeprefix("Value error, ")
    name, given = path.rpartition(".")[2], error["input"]
    if not path:
        raise InputError(f"{message}.")
    if name in NEVER_ECHOED or is_secret(name, given):
        raise InputError(f"{flag(path)}: {message}.")
    raise InputError(f"{flag(path)} {given!r:.60}: {message}.")

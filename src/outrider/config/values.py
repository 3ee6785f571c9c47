"""Settings as nested dicts: merging them, naming them and checking them against a schema."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from outrider.config.foreign_names import translation
from outrider.config.secrets import is_secret
from outrider.errors import InputError, did_you_mean

Values = dict[str, Any]
NEVER_ECHOED = ("endpoint", "writer_endpoint", "api_key_env", "options")
"""Settings whose invalid values are never shown, because the mistake may be an API key in them."""
SOURCES = ("data", "eval_data", "exclude_data", "responses")
"""Settings that hold data. A dict in one of them is a value, and is not merged as a table."""


def merge(*layers: Mapping[str, Any]) -> Values:
    """Merge layers of settings recursively, with later layers overriding earlier ones.

    A key may have hyphens for underscores, and dots to name a setting inside a table.
    """
    merged: Values = {}
    for layer in layers:
        for path, value in layer.items():
            key, _, inner = path.replace("-", "_").partition(".")
            value = {inner: value} if inner else value
            if isinstance(value, Mapping) and key not in (*SOURCES, "environment_factory"):
                below = merged.get(key)
                value = merge(below if isinstance(below, dict) else {}, value)
            merged[key] = value
    return merged


def flatten(values: Values, prefix: str = "") -> Values:
    """Turn nested settings into one dict with dotted keys."""
    flat: Values = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def flag(path: str) -> str:
    """Return the command-line flag for a setting's dotted name."""
    return "--" + path.replace("_", "-")


def setting_paths(schema: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    """Map the dotted name of each setting in the schema to its pydantic field."""
    paths: dict[str, Any] = {}
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            paths |= setting_paths(field.annotation, f"{prefix}{name}.")
        else:
            paths[prefix + name] = field
    return paths


def validate[C: BaseModel](schema: type[C], values: Values) -> C:
    """Build the settings from the values, or raise an InputError that names one wrong flag."""
    known = setting_paths(schema)
    for path in flatten(values):
        if advice := translation(path, known):
            raise InputError(f"Unknown setting {path}. {advice}")
    try:
        return schema.model_validate(values)
    except ValidationError as invalid:
        # A misspelt name also shows up as a missing one, so it is the better clue.
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
    path = ".".join(str(key) for key in error["loc"] if isinstance(key, str))
    if error["type"] == "extra_forbidden":
        raise InputError(f"Unknown setting {path}.{did_you_mean(path, known)}")
    if error["type"] == "missing":
        raise InputError(f"{flag(path)} is required.")
    message = error["msg"].removeprefix("Value error, ")
    name, given = path.rpartition(".")[2], error["input"]
    if not path:
        raise InputError(f"{message}.")
    if name in NEVER_ECHOED or is_secret(name, given):
        raise InputError(f"{flag(path)}: {message}.")
    raise InputError(f"{flag(path)} {given!r:.60}: {message}.")


def changeable(schema: type[BaseModel], prefix: str = "") -> set[str]:
    """Return the dotted names of the settings and tables that a resume may change."""
    names = {prefix + name for base in schema.__mro__ for name in vars(base).get("may_change", ())}
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            names |= changeable(field.annotation, f"{prefix}{name}.")
    return names

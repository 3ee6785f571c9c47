"""Settings as nested dicts: merging them, naming them and checking them against a schema."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from outrider.config.secrets import is_secret
from outrider.errors import InputError, did_you_mean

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


def setting_paths(schema: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    """Each setting's dotted name and pydantic field."""
    paths: dict[str, Any] = {}
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            paths |= setting_paths(field.annotation, f"{prefix}{name}.")
        else:
            paths[prefix + name] = field
    return paths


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


SOURCES = ("data", "eval_data", "exclude_data", "responses")


def changeable(schema: type[BaseModel], prefix: str = "") -> set[str]:
    """The dotted names of the settings, or whole tables of them, that a resume may change."""
    names = {prefix + name for base in schema.__mro__ for name in vars(base).get("may_change", ())}
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            names |= changeable(field.annotation, f"{prefix}{name}.")
    return names

"""Keeping the paths in stored settings valid from any working directory and after a run moves."""

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from outrider.config.episodes import NAMED
from outrider.config.fields import BUILT_IN_REWARDS
from outrider.config.values import SOURCES, Values

CODE = ("reward", "method", "tools", "environment_factory")
PATHS = (*SOURCES, "model", "base_model", "reference", *CODE)


def anchored(values: Values) -> Values:
    """Return the settings with existing paths made absolute. Hub and task names are unchanged."""

    def absolute(path: str) -> str:
        return os.path.abspath(path) if _exists(path) else path  # noqa: PTH100

    return _with_paths(values, absolute)


def relocated(values: Values, folder: Path) -> Values:
    """Return the settings of a run that is now in `folder`, with the paths that moved with it."""
    old = str(values.get("out", folder))

    def find(path: str) -> str:
        if Path(path).is_absolute() != Path(old).is_absolute():
            return path
        relative = os.path.relpath(path, old)
        moved = os.path.abspath(folder / relative)  # noqa: PTH100
        stayed = Path(path).is_absolute() and relative.startswith("..") and _exists(path)
        return moved if not stayed and _exists(moved) else path

    return anchored(_with_paths(values, find))


def _exists(path: str) -> bool:
    return os.path.exists(path) or next(glob.iglob(path), None) is not None  # noqa: PTH110, PTH207


def _with_paths(values: Values, change: Callable[[str], str]) -> Values:
    def changed(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [changed(key, each) for each in value]
        if not isinstance(value, str):
            return value
        if key == "method" and "+" in value:
            return "+".join(changed(key, value.split("+")))
        if key == "environment_factory" and (named := NAMED.fullmatch(value)):
            return f"{named[1]}={changed(key, named[2])}"
        is_reward_model = key == "reward" and ":" not in value and value not in BUILT_IN_REWARDS
        if is_reward_model or key not in CODE:
            return change(value)
        file, _, name = value.rpartition(":")
        new = change(file) if file.endswith(".py") else None
        # A plus sign in a method's path would be read as joining two parts.
        return f"{new}:{name}" if new and (key != "method" or "+" not in new) else value

    keys = values.keys() & PATHS
    if "endpoint" in values:
        keys -= {"model"}  # with an endpoint, the model is a name on the server
    return values | {key: changed(key, values[key]) for key in keys}

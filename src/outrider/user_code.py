"""FILE.py:NAME, the way users point at their own code."""

import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any

from outrider.errors import InputError, did_you_mean, first_line


def load_object(reference: str) -> Any:
    file, _, name = reference.rpartition(":")
    path = Path(file)
    if path.suffix != ".py":
        raise InputError(f"{reference} does not have the form FILE.py:NAME.")
    if not path.is_file():
        raise InputError(f"{reference}: there is no file {path}.")
    spec = importlib.util.spec_from_file_location(f"outrider_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Like a script, the file may import its neighbours.
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        kind = type(error).__name__
        raise InputError(f"{path} fails on import: {kind}: {first_line(error)}") from error
    if not hasattr(module, name):
        raise InputError(f"{path} defines no {name}.{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def describe_object(value: Any) -> str:
    """The reference that would load `value`, as far as there is one."""
    named = value if hasattr(value, "__qualname__") else type(value)
    file = getattr(inspect.getmodule(named), "__file__", None)
    return f"{file}:{named.__qualname__}" if file else named.__qualname__

"""References to a user's functions and classes: FILE.py:NAME, or MODULE:NAME if installed."""

import ast
import importlib
import inspect
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from outrider.errors import InputError, did_you_mean, first_line

IN_MEMORY = "python"
"""Replaces the file in the reference to an object that cannot be loaded again."""
COMMANDS = {"train", "evaluate", "find_strategies", "run_study"}
MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


_added_to_path: list[str] = []
_shared: dict[Path, ModuleType] = {}
"""The files that are run only once in the present command."""


@contextmanager
def restoring_import_path() -> Iterator[None]:
    """Take the folders of the user's files off `sys.path` again, once a command has ended."""
    count = len(_added_to_path)
    try:
        yield
    finally:
        sys.path[:] = [each for each in sys.path if each not in _added_to_path[count:]]
        del _added_to_path[count:]
        _shared.clear()


def load_object(reference: str, share: bool = False) -> Any:
    """Load the object that FILE.py:NAME or MODULE:NAME refers to, or raise InputError.

    With `share`, what the command later loads from the same file has the same global variables.
    """
    location, _, name = reference.rpartition(":")
    if location == IN_MEMORY or "<" in name:
        raise InputError(
            f"{name} was passed in from Python, and cannot be loaded without running the script "
            f"that made it. Run that script again with resume=True, or give the function or "
            f"class as FILE.py:NAME."
        )
    is_file = location.endswith(".py")
    if not (is_file or all(map(str.isidentifier, location.split(".")))):
        raise InputError(f"{reference} does not have the form FILE.py:NAME.")
    try:
        if is_file:
            module = _shared.get(Path(location).resolve()) or _run_file(Path(location), name)
        else:
            module = importlib.import_module(location)
    except InputError:
        raise
    except Exception as error:
        if getattr(error, "code", None) == "model-field-missing-annotation":  # from pydantic
            setting = first_line(error).partition(". All model fields")[0]
            raise InputError(
                f"{location}: {setting}. Give each setting a type, as in `power: float = 1.0`."
            ) from error
        kind = type(error).__name__
        raise InputError(f"{location} fails on import: {kind}: {first_line(error)}") from error
    if share and is_file:
        _shared[Path(location).resolve()] = module
    if not hasattr(module, name):
        raise InputError(f"{location} defines no {name}.{did_you_mean(name, dir(module))}")
    return getattr(module, name)


def describe_object(value: Any) -> str:
    """Return the reference that loads `value`.

    If there is none, return `python:NAME`, which `load_object` refuses with an explanation.
    """
    named = value if hasattr(value, "__qualname__") else type(value)
    name, module = named.__qualname__, inspect.getmodule(named)
    file = getattr(module, "__file__", None)
    if not (module and file and getattr(module, name, None) is value) or _is_running(module):
        return f"{IN_MEMORY}:{name}"
    if is_installed(file) and module.__name__ != "__main__":
        return f"{module.__name__}:{name}"
    return f"{file}:{name}"


def short_name(reference: str) -> str:
    """Return the last name in a reference, such as `Judge` for `rewards.py:Judge`.

    For a model, which has no colon or has a slash after it, this is the last part of its path.
    """
    _, colon, name = reference.rpartition(":")
    if not colon or "/" in name:
        return Path(name).name
    return re.split(r"[:.]", reference)[-1]


@cache
def is_installed(file: str) -> bool:
    """Whether the file belongs to Python, to a library or to Outrider, and not to the user."""
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    folders = [Path(folder).resolve() for folder in libraries]
    folders.append(Path(__file__).resolve().parents[1])
    return file.startswith("<frozen") or any(map(Path(file).resolve().is_relative_to, folders))


def is_users(value: type | ModuleType) -> bool:
    """Whether a class or module is the user's own."""
    module = inspect.getmodule(value)
    if file := getattr(module, "__file__", None):
        return not is_installed(file)
    return module is None or module.__name__ == "__main__"  # as in a notebook


def _run_file(path: Path, name: str) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path}:{name}: there is no file {path}.")
    # Compile from source, because Python's bytecode cache misses an edit within the same second.
    tree = ast.parse(path.read_bytes(), path)
    if _starts_work(tree):
        raise InputError(
            f"Importing {path} for {name} would run it, and it calls Outrider itself. Put that "
            f"call under `if __name__ == '__main__':`, or run the script again with resume=True."
        )
    module = ModuleType(f"outrider_user_{path.stem}")
    module.__file__ = str(path.absolute())
    folder = root = path.resolve().parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    module.__package__ = ".".join(folder.relative_to(root).parts)  # for relative imports
    # Like a script, the file may import its neighbours.
    for each in map(str, (folder, root)):
        if each not in sys.path:
            sys.path.append(each)
            _added_to_path.append(each)
    sys.modules[module.__name__] = module
    exec(compile(tree, module.__file__, "exec", dont_inherit=True), vars(module))
    return module


def _is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) in MAIN_GUARDS


def _is_running(module: ModuleType) -> bool:
    """Whether the present call comes from the module's top level, outside a main guard."""
    frame = inspect.currentframe()
    while frame and not (frame.f_globals is vars(module) and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    if not frame:
        return False
    try:
        statements = ast.parse(inspect.getsource(module)).body
    except (OSError, SyntaxError):
        return True
    guards = (range(s.lineno, (s.end_lineno or 0) + 1) for s in statements if _is_guard(s))
    return not any(frame.f_lineno in lines for lines in guards)


def _starts_work(tree: ast.Module) -> bool:
    """Whether importing the file would call one of Outrider's commands."""
    starters = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            packages = (a.asname or a.name for a in node.names if a.name == "outrider")
            starters |= {f"{package}.{command}" for package in packages for command in COMMANDS}
        elif isinstance(node, ast.ImportFrom) and node.module in ("outrider", "outrider.api"):
            starters |= {a.asname or a.name for a in node.names if a.name in COMMANDS}

    def calls_one(statement: ast.stmt) -> bool:
        calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
        return any(ast.unparse(call.func) in starters for call in calls)

    kinds = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
    definitions = [statement for statement in tree.body if isinstance(statement, kinds)]
    while callers := {d.name for d in definitions if d.name not in starters and calls_one(d)}:
        starters |= callers
    return any(calls_one(s) for s in tree.body if s not in definitions and not _is_guard(s))

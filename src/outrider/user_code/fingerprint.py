"""Fingerprints of the user's code, by which a resume notices that a reward has been edited."""

import dis
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from outrider.fingerprints import of_data, of_files
from outrider.user_code.references import is_installed, is_users

DEEPEST = 40
PLAIN = (str, bytes, int, float, complex, type(None), np.generic)
_before_use: dict[str, str] = {}
"""Maps a fingerprint that code had after a run in this process to the one that it had before."""


class CodeFingerprint:
    """A hash of a function or class: its bytecode, and the user's code and values that it names.

    Comments, the file's location and the rest of the file do not count. What the code reads from
    files, servers or the environment while it runs cannot be seen.
    """

    def __init__(self, code: Any) -> None:
        self.code = code
        now = self._now()
        self.value = _before_use.get(now, now)

    def close(self) -> None:
        """Remember the code's state after use, in case this process uses the code again.

        What the code did to its own caches and counters then does not count as an edit.
        """
        _before_use[self._now()] = self.value

    def _now(self) -> str:
        return of_data(_Walk().describe(self.code, 0, wanted=True))


class _Walk:
    """A traversal of an object and of what it refers to, which stops at cycles."""

    def __init__(self) -> None:
        self.seen: dict[int, Any] = {}

    def describe(self, value: Any, depth: int, wanted: bool = False) -> Any:
        """Return plain data that describes `value`.

        A library's objects are described by name alone, unless `wanted` is set.
        """
        if isinstance(value, PLAIN):
            return repr(value)
        if isinstance(value, re.Pattern):
            return repr(value.pattern), value.flags
        if isinstance(value, PurePath):
            return value.name
        if isinstance(value, np.ndarray):
            return self.describe(value.tolist(), depth)
        if isinstance(value, set | frozenset):
            return sorted(repr(_Walk().describe(each, depth + 1)) for each in list(value))
        if depth > DEEPEST or (id(value) in self.seen and not isinstance(value, tuple)):
            return "again"
        self.seen[id(value)] = value  # keeps it alive, so that its id is not reused
        inner = list(self._contents(value, wanted))
        wraps = wanted and isinstance(value, partial | MethodType)
        return _name(value), [self.describe(each, depth + 1, wraps) for each in inner]

    def _contents(self, value: Any, wanted: bool) -> Iterator[Any]:
        if isinstance(value, dict):
            yield from value.items()
        elif isinstance(value, list | tuple):
            yield from value
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, staticmethod | classmethod | property):
            yield value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, FunctionType):
            if wanted or not is_installed(value.__code__.co_filename):
                yield from _of_function(value)
            yield getattr(value, "__wrapped__", None)
        elif isinstance(value, type):
            for each in filter(is_users, value.__mro__):
                yield [pair for pair in vars(each).items() if _is_users_attribute(*pair)]
        elif not isinstance(value, ModuleType):
            attributes = getattr(value, "__dict__", {})
            if wanted or is_users(type(value)):
                yield from (type(value), attributes)
            # These identify a cached function, and a transformers model or tokenizer.
            yield from (attributes.get("__wrapped__"), attributes.get("name_or_path"))


def _of_function(function: FunctionType) -> Iterator[Any]:
    """Yield what a function depends on: its code, defaults, closure, globals and imports."""
    codes = list(_nested(function.__code__))
    for code in codes:
        constants = [c for c in code.co_consts if not isinstance(c, CodeType)]
        # A wrapper's __doc__ is a copy, and its first constant is then a part of its code.
        if code is codes[0] and constants and constants[0] is function.__doc__:
            constants = constants[1:]
        yield code.co_code, code.co_names, code.co_varnames, constants
    yield from (function.__defaults__, function.__kwdefaults__)
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is not bound yet
            values.append(cell.cell_contents)
    if is_installed(function.__code__.co_filename):  # a library's globals are its own state
        yield values
        return
    instructions = [instruction for code in codes for instruction in dis.get_instructions(code)]
    read = dict.fromkeys(
        instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"
    )
    values += [function.__globals__.get(name) for name in read if not name.startswith("__")]
    names = dict.fromkeys(name for code in codes for name in code.co_names)
    for value in values:  # the list grows with what is read from the user's modules
        if isinstance(value, ModuleType) and is_users(value):
            found = (vars(value).get(name) for name in names)
            values += [each for each in found if all(each is not known for known in values)]
    yield values
    imported = (
        instruction.argval for instruction in instructions if instruction.opname == "IMPORT_NAME"
    )
    yield [_of_module_file(name) for name in imported]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _of_module_file(name: str) -> str | None:
    """Return the fingerprint of a user's module that a function imports when it is called."""
    with suppress(ImportError, ValueError, OSError):
        # Check the top-level package first, because finding a submodule imports its package.
        for each in name.partition(".")[0], name:
            spec = find_spec(each)
            if not (spec and spec.origin and spec.has_location) or is_installed(spec.origin):
                return None
        return of_files([Path(spec.origin)])  # type: ignore[union-attr, arg-type]
    return None


def _is_users_attribute(name: str, value: Any) -> bool:
    """Tell the user's class attributes from the records that Python and pydantic add."""
    if name.startswith("__annotate"):  # Python's own function, which leads to the line numbers
        return False
    return isinstance(value, FunctionType) or not name.startswith(("__", "_abc_", "model_config"))


def _name(value: Any) -> str:
    named = value if isinstance(value, type | FunctionType | ModuleType) else type(value)
    return "module" if isinstance(value, ModuleType) and is_users(value) else named.__name__

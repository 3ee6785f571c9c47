"""Reading the tests that one cell holds: Python source, printed outputs, or calls."""

import base64
import json
import pickletools
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from outrider.data.columns import structured

PACKED = re.compile(r"e[AFJN][A-Za-z0-9+/]{14,}={0,2}")
"""Base64 that starts with one of zlib's headers."""
LARGEST_UNPACKED = 1 << 30
PICKLE_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}


class UnreadableTests(Exception):
    """A cell holds tests, and at least one of them cannot be read."""


class Call(NamedTuple):
    """A call-based test. Its `name` is empty where the cell does not name the function."""

    name: str
    arguments: list[Any]
    accepted: list[Any]
    """The results that are right."""


@dataclass
class StoredTests:
    """The tests of a row, by kind."""

    statements: list[str] = field(default_factory=list)
    pairs: list[tuple[str, str]] = field(default_factory=list)
    """Each test's standard input and expected output."""
    calls: list[Call] = field(default_factory=list)
    from_livecodebench: bool = False

    def __bool__(self) -> bool:
        return bool(self.statements or self.pairs or self.calls)

    def add(self, value: Any) -> None:
        """Add the tests in a cell, or raise `UnreadableTests`."""
        if isinstance(value, str) and PACKED.fullmatch(value):
            value = _unpacked(value)
        value = _structured(value)
        if isinstance(value, str):
            if re.search(r"\bassert|\bdef (?:check|test)", value):
                self.statements.append(value)
            elif '"testtype"' in value:
                raise UnreadableTests
        elif isinstance(value, Mapping):
            self._add_record(value)
        elif isinstance(value, list):
            for each in value:
                self.add(each)

    def _add_record(self, record: Mapping[str, Any]) -> None:
        given, expected = (record.get(key + "s", record.get(key)) for key in ("input", "output"))
        expected = record.get("expected_output") if expected is None else expected
        kind, name = record.get("testtype"), function_name(record)
        if kind not in (None, "stdin", "functional") or (kind and None in (given, expected)):
            raise UnreadableTests
        if not isinstance(given, list) or record.get("type") == "function_call":
            given, expected = [given], [expected]
        if not isinstance(expected, list) or len(given) != len(expected) or None in given:
            return
        self.from_livecodebench |= bool(kind)
        pairs = zip(given, expected, strict=True)
        if kind == "functional" or (name and not kind):
            self.calls += [self._call(name, *pair) for pair in pairs]
        else:
            self.pairs += [(_lines(a), _lines(b)) for a, b in pairs if b is not None]

    def _call(self, name: str, arguments: Any, result: Any) -> Call:
        if isinstance(arguments, str):  # one argument a line, and all in JSON
            self.from_livecodebench = True
            try:
                lines = [_json(line) for line in arguments.split("\n") if line.strip()]
                return Call(name, lines, [_json(result) if isinstance(result, str) else result])
            except (ValueError, RecursionError):
                raise UnreadableTests from None
        if not isinstance(arguments, list | tuple):
            raise UnreadableTests
        # APPS and TACO wrap only some of their results in a list, so both forms are accepted.
        wrapped = isinstance(result, list) and len(result) == 1
        return Call(name, list(arguments), [result, result[0]] if wrapped else [result])


def function_name(record: Mapping[str, Any]) -> str:
    """Return the function that a row or a test says is called, or "" if it does not say."""
    for holder in record, structured(record.get("metadata")):
        for key in ("fn_name", "func_name") if isinstance(holder, Mapping) else ():
            if isinstance(name := holder.get(key), str) and name:
                return name
    return ""


def _json(text: str) -> Any:
    # `int` refuses text of over 4,300 digits.
    return json.loads(text, parse_int=lambda n: int(n) if len(n) < 600 else int(Decimal(n)))


def _structured(value: Any) -> Any:
    value = structured(value)
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return _json(value)
        except (ValueError, RecursionError):
            pass
    return value


def _unpacked(text: str) -> str:
    """Return the JSON in LiveCodeBench's private tests: base64 of zlib of a pickled string.

    The pickle is only scanned for its string, and never loaded, since loading one can run code.
    """
    try:
        inflater = zlib.decompressobj()
        data = inflater.decompress(base64.b64decode(text), LARGEST_UNPACKED)
        if not inflater.eof:
            raise UnreadableTests
        if data[:1] in (b"[", b"{"):
            return data.decode()
        steps = pickletools.genops(data)
        ((name, content),) = [(s.name, a) for s, a, _ in steps if s.name not in PICKLE_FRAMING]
    except (ValueError, zlib.error):
        raise UnreadableTests from None
    if "UNICODE" not in name or not isinstance(content, str):
        raise UnreadableTests
    return content


def _lines(value: Any) -> str:
    return "\n".join(map(_text, value)) + "\n" if isinstance(value, list) else _text(value)


def _text(value: Any) -> str:
    return str(Decimal(value) if type(value) is int else value)  # `str` refuses long integers

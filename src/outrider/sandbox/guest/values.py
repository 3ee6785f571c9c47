"""Python values as tagged JSON. Reading one builds plain data and never runs the sender's code."""

from __future__ import annotations

import datetime
from collections import deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
PARTS: dict[Any, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
    # A type, how to take a value apart, and how to put it together.
    int: (lambda x: [hex(x)], lambda text: int(text, 16)),
    bytes: (lambda x: [x.hex()], bytes.fromhex),
    bytearray: (lambda x: [x.hex()], bytearray.fromhex),
    complex: (lambda x: [x.real, x.imag], complex),
    range: (lambda x: [x.start, x.stop, x.step], range),
    Fraction: (lambda x: [x.numerator, x.denominator], Fraction),
    Decimal: (lambda x: [str(x)], Decimal),
    datetime.datetime: (lambda x: [x.isoformat()], datetime.datetime.fromisoformat),
    datetime.date: (lambda x: [x.isoformat()], datetime.date.fromisoformat),
    datetime.time: (lambda x: [x.isoformat()], datetime.time.fromisoformat),
    datetime.timedelta: (lambda x: [x.days, x.seconds, x.microseconds], datetime.timedelta),
}
BUILDERS = {kind.__name__: build for kind, (_, build) in PARTS.items()}


def encode(value: Any, other: Callable[[Any], Any]) -> Any:
    """Encode a value as tagged JSON, and a subclass as its base. `other` encodes non-data."""
    if value is None or isinstance(value, (bool, float, str)):
        return value
    if isinstance(value, int) and value.bit_length() < 64:
        return value
    if isinstance(value, dict):
        return ["dict", *(encode(part, other) for pair in value.items() for part in pair)]
    for name, kind in COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, *(encode(item, other) for item in value)]
    for kind, (take_apart, _) in PARTS.items():
        if isinstance(value, kind):
            return [kind.__name__, *(encode(part, other) for part in take_apart(value))]
    if type(value).__module__ == "numpy" and hasattr(value, "ndim"):
        plain = encode(value.tolist(), other)
        return ["array", plain] if value.ndim else plain
    return other(value)


def decode(data: Any, other: Callable[..., Any]) -> Any:
    """Rebuild a value from `encode`'s output. `other(tag, *parts)` decodes unknown tags."""
    if isinstance(data, dict):
        raise ValueError("not an encoded value")
    if not isinstance(data, list):
        return data
    tag, parts = data[0], [decode(part, other) for part in data[1:]]
    if tag in COLLECTIONS:
        return COLLECTIONS[tag](parts)
    if tag == "dict":
        return dict(zip(parts[::2], parts[1::2]))
    if tag == "array":
        import numpy

        return numpy.array(*parts)
    return BUILDERS[tag](*parts) if tag in BUILDERS else other(tag, *parts)

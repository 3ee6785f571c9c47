"""The values of one call and its reply as a flat list of nodes, which keeps identity and cycles.

A node is `[tag, *parts]`. A part is a JSON atom, or `[n]` for the value of node n. Reading nodes
builds plain data and never runs the sender's code.
"""

from __future__ import annotations

import array
import functools
from collections import (
    ChainMap,
    Counter,
    OrderedDict,
    UserDict,
    UserList,
    UserString,
    defaultdict,
    deque,
    namedtuple,
)
from collections.abc import Callable
from fractions import Fraction
from itertools import chain
from types import MappingProxyType
from typing import Any

from .values import BUILDERS, PARTS

SHELLS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Counter, OrderedDict, defaultdict, dict, list, set, deque, bytearray)
}
"""The containers that can change in place. They are made empty and then filled."""
TYPES = {k.__name__: k for k in (bool, int, float, str, bytes, tuple, frozenset, *SHELLS.values())}
WRAPPERS: dict[Any, Any] = {UserList: list, UserString: str} | dict.fromkeys(
    (ChainMap, UserDict, MappingProxyType), dict
)
WHOLES: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "frozenset": frozenset,
    "dict_keys": lambda parts: dict.fromkeys(parts).keys(),
    "dict_values": lambda parts: dict(enumerate(parts)).values(),
    "dict_items": lambda parts: dict(parts).items(),
    "array": lambda parts: array.array(parts[0], parts[1:]),
    "type": lambda parts: TYPES[parts[0]],
    "same": lambda parts: parts[0],
}
VIEWS: dict[str, Any] = {
    "dict_keys": type({0: 0}.keys()),
    "dict_values": type({0: 0}.values()),
    "dict_items": type({0: 0}.items()),
}
UNBUILT = object()


class Graph:
    """One side's copy of the values that a request and its reply carry.

    Both sides number the values alike, so a reply can return or change the request's own values.
    `export` gives the node of an object that is not plain data, and `resolve` reads such a node.
    `classes` holds the classes that copied objects and named tuples take, by name.
    """

    def __init__(
        self, export: Callable[[Any], Any], resolve: Callable[..., Any], classes: dict[str, Any]
    ) -> None:
        self.export, self.resolve, self.classes = export, resolve, classes
        self.values: list[Any] = []
        self.nodes: list[Any] = []

    def write(self, root: Any) -> list[Any]:
        """Return `[root's part, nodes]`. A node that the other side already has is None."""
        values, known = self.values, len(self.values)
        numbers = {id(value): number for number, value in enumerate(values)}

        def part(value: Any) -> Any:
            if value is None or isinstance(value, (bool, float, str)):
                return value
            if isinstance(value, int) and value.bit_length() < 64:
                return value
            if id(value) not in numbers:
                numbers[id(value)] = len(values)
                values.append(value)
            return [numbers[id(value)]]

        first = part(root)
        nodes: list[Any] = []
        for number, value in enumerate(values):  # `part` appends to the list meanwhile
            old = self.nodes[number] if number < known else None
            if old and not _can_change(old[0]):
                nodes.append(None)
                continue
            copied = old and old[0] == "object"
            tag, *parts = object_node(value) if copied else self._take_apart(value)
            node = [tag, *map(part, parts)]
            same = node == old and [*map(type, node)] == [*map(type, old)]  # 1 equals True
            nodes.append(None if same else node)
        self.nodes += nodes[known:]
        return [first, nodes]

    def read(self, first: Any, nodes: list[Any]) -> Any:
        """Return the root of what `write` gave, and apply its changes to the values we sent."""
        known = len(self.values)
        self.nodes += nodes[known:]
        self.values += [self._shell(node) for node in nodes[known:]]
        filled = [n for n, node in enumerate(nodes) if node and _can_change(self.nodes[n][0])]
        # Objects come first and children before parents, as a hash may depend on their fields.
        for number in sorted(filled, key=lambda n: (self.nodes[n][0] != "object", -n)):
            _fill(self.nodes[number][0], self.values[number], self._parts(nodes[number][1:]))
        for number in range(known, len(self.values)):
            self._value(number)
        return self._parts([first])[0]

    def _take_apart(self, value: Any) -> Any:
        for tag, kind in SHELLS.items():
            if isinstance(value, kind):
                items = chain.from_iterable(value.items()) if isinstance(value, dict) else value
                if kind is defaultdict or kind is deque:
                    return [tag, value.maxlen if kind is deque else value.default_factory, *items]
                return [tag, *items]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["namedtuple", type(value).__name__, " ".join(value._fields), *value]
        for tag, kind in (("tuple", tuple), ("frozenset", frozenset), *VIEWS.items()):
            if isinstance(value, kind):
                return [tag, *value]
        for kind, (take_apart, _) in PARTS.items():
            if isinstance(value, kind):
                return [kind.__name__, *take_apart(value)]
        if isinstance(value, array.array):
            return ["array", value.typecode, *value]
        if type(value) is type and TYPES.get(value.__name__) is value:
            return ["type", value.__name__]
        if type(value) in WRAPPERS:
            return ["same", WRAPPERS[type(value)](value)]
        return _library_node(value) or self.export(value)

    def _shell(self, node: list[Any]) -> Any:
        tag = node[0]
        if tag == "object":
            kind = self.classes.get(node[1])
            return object.__new__(kind if isinstance(kind, type) else _blank_class(node[1]))
        if tag == "deque":
            return deque(maxlen=node[1])
        return SHELLS[tag]() if tag in SHELLS else UNBUILT

    def _parts(self, parts: list[Any]) -> list[Any]:
        return [self._value(*part) if type(part) is list else part for part in parts]

    def _value(self, number: int) -> Any:
        """Return a node's value, first building the unchangeable values that it is made of."""
        values, waiting, opened = self.values, [number], set()
        while values[number] is UNBUILT:
            last = waiting[-1]
            if values[last] is not UNBUILT:
                waiting.pop()
                continue
            tag, *parts = self.nodes[last]
            lacking = [p[0] for p in parts if type(p) is list and values[p[0]] is UNBUILT]
            if not lacking:
                values[last] = self._build(tag, self._parts(parts))
            elif last in opened:
                raise ValueError("an unchangeable value contains itself")
            opened.add(last)
            waiting += lacking
        return values[number]

    def _build(self, tag: str, parts: list[Any]) -> Any:
        if tag in WHOLES:
            return WHOLES[tag](parts)
        if tag == "namedtuple":
            name, fields, *items = parts
            kind: Any = self.classes.get(name)
            if getattr(kind, "_fields", None) != tuple(fields.split()):
                kind = _tuple_class(name, fields)
            return kind._make(items)
        if tag == "numpy":
            import numpy

            return numpy.array(parts[0])
        return BUILDERS[tag](*parts) if tag in BUILDERS else self.resolve(tag, *parts)


def object_node(value: Any) -> list[Any]:
    """Return the node that copies an object: its class's name, and its fields."""
    return ["object", type(value).__name__, *chain.from_iterable(vars(value).items())]


def _can_change(tag: str) -> bool:
    return tag in SHELLS or tag == "object"


def _fill(tag: str, value: Any, parts: list[Any]) -> None:
    if tag == "object":
        value, parts = vars(value), parts[1:]
    elif tag == "defaultdict":
        value.default_factory = parts.pop(0)
    elif tag == "deque":
        del parts[0]
    value.clear()
    if isinstance(value, dict):
        for key, item in zip(parts[::2], parts[1::2]):
            value[key] = item
    elif isinstance(value, set):
        value.update(parts)
    else:
        value.extend(parts)


def _library_node(value: Any) -> Any:
    """Return the node of NumPy's arrays and of a library's numbers, or None for anything else."""
    library = str(type(value).__module__).partition(".")[0]
    if library == "numpy" and hasattr(value, "ndim"):
        return ["numpy" if value.ndim else "same", value.tolist()]
    if library == "sympy":
        if getattr(value, "is_Rational", False):
            return ["same", int(value.p) if value.q == 1 else Fraction(int(value.p), int(value.q))]
        if getattr(value, "is_Float", False):
            return ["same", float(value)]
        if type(value).__name__ in ("BooleanTrue", "BooleanFalse"):
            return ["same", bool(value)]
    return None


@functools.lru_cache(maxsize=256)
def _blank_class(name: str) -> type:
    return type(name, (), {})


@functools.lru_cache(maxsize=256)
def _tuple_class(name: str, fields: str) -> Any:
    return namedtuple(name, fields, rename=True)  # it accepts only identifiers

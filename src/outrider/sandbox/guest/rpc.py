"""RPC between the judge and a candidate, as lines of JSON over a socket.

Plain data is copied. Any other object stays in its process, and the other side gets a proxy.
"""

from __future__ import annotations

import builtins
import json
import operator
from typing import Any

from .graphs import Graph
from .limits import LIMITS, limit_behind

BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "lt", "le", "gt", "ge")
OPERATIONS: dict[str, Any] = {
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", *BINARY)},
    **{f.__name__: f for f in (getattr, setattr, bool, len, list, next, str, repr, vars)},
    "isinstance": isinstance,
}


class Disconnected(BaseException):
    """The other side exited or broke the protocol. A test's `except Exception` does not hide it."""


class Connection:
    """One end of an RPC connection. Either end may call the other, also while it awaits a reply."""

    def __init__(self, descriptor: int, max_bytes: int = -1) -> None:
        self.reader = open(descriptor, "rb", closefd=False)  # noqa: SIM115
        self.writer = open(descriptor, "wb", buffering=0, closefd=False)  # noqa: SIM115
        self.max_bytes = max_bytes
        self.exported: dict[int, Any] = {}
        self.proxies: dict[int, Remote] = {}
        self.disconnect_reason: str | None = None
        self.classes: dict[str, Any] = {}
        """The classes that copies of the other side's objects take, by name."""

    def send(self, message: Any) -> None:
        """Write one message."""
        data = memoryview(json.dumps(message, separators=(",", ":")).encode() + b"\n")
        try:
            while data:
                data = data[self.writer.write(data) :]
        except OSError:
            raise self.disconnect("exited early") from None

    def receive(self) -> Any:
        """Read one message, of at most `max_bytes` bytes."""
        line = b""
        try:
            line = self.reader.readline(self.max_bytes)
            return json.loads(line)
        except (OSError, ValueError, RecursionError):
            too_long = len(line) == self.max_bytes
            raise self.disconnect("too much output" if too_long else "exited early") from None

    def disconnect(self, reason: str) -> Disconnected:
        """Record the first reason for which the connection ended, and return the error to raise."""
        self.disconnect_reason = self.disconnect_reason or reason
        return Disconnected(reason)

    def request(self, operation: str, *operands: Any) -> Any:
        """Run an operation on the other side, and return its result or raise its exception.

        If a call changed its arguments in place, ours are updated to match.
        """
        graph = Graph(self.export, self.resolve, self.classes)
        self.send(["ask", operation, graph.write(operands)])
        kind, *reply = self.serve()
        if kind == "raised":
            name, base_name, message, limit = reply
            raise _rebuild_exception(name, base_name, message, limit, operation == "next")
        return graph.read(*reply)

    def serve(self) -> Any:
        """Answer requests until a reply comes, and return that."""
        while (message := self.receive())[0] == "ask":
            self.send(self._answer(*message[1:]))
        return message

    def export(self, value: Any) -> Any:
        """Encode an object that is not plain data as a handle."""
        if isinstance(value, Remote):
            return ["yours", value._handle]
        self.exported[id(value)] = value
        return ["mine", id(value)]

    def resolve(self, tag: str, handle: Any) -> Any:
        """Decode a handle: to our own object if we exported it, and else to a proxy."""
        if tag == "yours":
            return self.exported[handle]
        return self.proxies.setdefault(handle, Remote(self, handle))

    def perform(self, operation: str, operands: Any) -> Any:
        """Carry out an operation that the other side has requested."""
        return OPERATIONS[operation](*operands)

    def _answer(self, operation: str, encoded: Any) -> Any:
        try:
            graph = Graph(self.export, self.resolve, self.classes)
            return ["returned", *graph.write(self.perform(operation, graph.read(*encoded)))]
        except Disconnected:
            raise
        except BaseException as error:
            base = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            name, limit = type(error).__name__, limit_behind(error)
            return ["raised", name, base.__name__, str(error)[:1000], limit]


class Remote:
    """A proxy for an object on the other side.

    That object's `__eq__` is never called, since a solution could make it equal everything.
    """

    _rpc: Connection
    _handle: int

    def __init__(self, connection: Connection, handle: int) -> None:
        vars(self).update(_rpc=connection, _handle=handle)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._rpc.request("call", self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # libraries probe for these, and would act on the reply
            raise AttributeError(name)
        return self._rpc.request("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._rpc.request("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._rpc.request("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._rpc.request("setitem", self, key, value)

    def __delitem__(self, key: Any) -> None:
        self._rpc.request("delitem", self, key)

    def __instancecheck__(self, value: Any) -> bool:
        return self._rpc.request("isinstance", value, self) is True

    def __repr__(self) -> Any:
        return self._rpc.request("repr", self)

    def __iter__(self) -> Any:
        items = self._rpc.request("list", self)
        return iter(items if isinstance(items, list) else None)  # type: ignore[arg-type]

    def __next__(self) -> Any:
        return self._rpc.request("next", self)

    def __bool__(self) -> Any:
        return self._rpc.request("bool", self)

    def __len__(self) -> Any:
        return self._rpc.request("len", self)

    def __str__(self) -> Any:
        return self._rpc.request("str", self)

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Remote):
            return self is other
        fields = self._rpc.request("vars", self)
        return bool(fields) and fields == self._rpc.request("vars", other)

    def __hash__(self) -> int:
        return self._handle


def _between_proxies(operation: str) -> Any:
    """Return an operator that works on two proxies only.

    With a test's own value as an operand, `abs(result - 2) < 1e-6` could be made to hold always.
    """

    def method(self: Remote, other: Any) -> Any:
        if not isinstance(other, Remote):
            return NotImplemented
        return self._rpc.request(operation, self, other)

    return method


for _operation in BINARY:
    setattr(Remote, f"__{_operation}__", _between_proxies(_operation))


def _rebuild_exception(
    name: str, base_name: str, message: str, limit: Any, ends_iteration: bool
) -> Exception:
    """Build an exception of the given name, which a test can catch by its built-in base."""
    base = getattr(builtins, base_name, None)
    usable = isinstance(base, type) and issubclass(base, Exception)
    # A stray StopIteration would end a test's loop as if it had passed.
    if not usable or (base is StopIteration and not ends_iteration):
        base = Exception
    fields = {"remote": True, "limit": limit if limit in LIMITS else None}
    kind: Any = type(name, (base,), {"__init__": Exception.__init__, **fields})  # type: ignore[arg-type]
    return kind(message)

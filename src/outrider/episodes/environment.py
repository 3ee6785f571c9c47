"""One instance of the user's environment, and the answers that it gives to the model's replies."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from outrider.episodes.calls import Caller, CallTimedOut, OwnThread
from outrider.errors import EndEpisode, InputError, first_line
from outrider.types import Messages

RESERVED = ("reset", "get_reward", "on_reply")
"""An environment's public methods that are not tools."""


class Answer(NamedTuple):
    """What follows one of the model's replies."""

    messages: Messages
    calls: int = 0
    failures: int = 0
    ends: bool = False
    """Whether the environment has ended the episode."""


def tool_methods(instance: Any) -> list[Callable[..., Any]]:
    """Return an environment's tools. They are listed on its class, so that no property runs."""
    members = inspect.getmembers(type(instance), inspect.isfunction)
    names = (name for name, _ in members if name not in RESERVED and not name.startswith("_"))
    return [getattr(instance, name) for name in names]


def tool_name(tool: Any) -> str:
    """Return the name under which the model calls a tool."""
    return getattr(tool, "__name__", type(tool).__name__)


class Environment:
    """The tools of one episode at a time, with an instance of the user's class if there is one.

    Its methods block, and are meant for `Caller.in_background`.
    """

    def __init__(
        self,
        caller: Caller,
        tools: list[Any],
        factory: Callable[[], Any] | None,
        untimed: list[Any],
    ) -> None:
        """The `untimed` tools have time limits of their own."""
        self.caller, self.factory, self.untimed = caller, factory, untimed
        self.tools = {tool_name(tool): tool for tool in tools}
        self.thread = OwnThread()
        self.instance: Any = None
        self.reusable = True
        """False once a call has timed out, since that call may still change the instance."""

    def build(self) -> None:
        """Make the instance, unless it exists."""
        if self.factory and self.instance is None:
            self.instance = self._required(self.factory, "--environment-factory", limited=False)
            if not self.has("reset"):
                raise InputError(f"The environment {self.name} has no method `reset`.")
            self.tools |= {tool_name(tool): tool for tool in tool_methods(self.instance)}

    @property
    def name(self) -> str:
        """The name of the instance's class."""
        return type(self.instance).__name__

    def has(self, method: str) -> bool:
        """Whether the instance has this one of the reserved methods."""
        return callable(getattr(self.instance, method, None))

    def reset(self, row: Mapping[str, Any], seed: int) -> str:
        """Begin an episode, and return the text to add to its prompt.

        `reset` gets the columns that it takes, and the `seed` if it names one that the row lacks.
        """
        self.build()
        taken = inspect.signature(self.instance.reset).parameters
        keywords = ({"seed": seed} if "seed" in taken else {}) | copy.deepcopy(dict(row))
        if not any(each.kind == each.VAR_KEYWORD for each in taken.values()):
            keywords = {name: value for name, value in keywords.items() if name in taken}
        opening = self._required(partial(self.instance.reset, **keywords), f"{self.name}.reset")
        return self._text(opening, "reset") or ""

    def run_calls(self, calls: list[dict[str, Any]], offered: Collection[str]) -> Answer:
        """Run a reply's tool calls in order. A call that fails gives its error as its result."""
        results: Messages = []
        failures = 0
        for function in (call["function"] for call in calls):
            name = function["name"]
            try:
                result, failed = self._tried(partial(self._run_tool, function, offered))
            except EndEpisode:
                return Answer([], len(results) + 1, failures, ends=True)
            results.append({"role": "tool", "name": name, "content": result})
            failures += failed
        return Answer(results, len(results), failures)

    def on_reply(self, reply: str) -> Answer:
        """Give the instance a reply that calls no tool, and return the user's next turn."""

        def ask() -> str | None:
            return self._text(self._call(partial(self.instance.on_reply, reply)), "on_reply")

        try:
            text, failed = self._tried(ask)
        except EndEpisode:
            return Answer([], ends=True)
        if text is None:
            return Answer([])
        return Answer([{"role": "user", "content": text}], 1, failed)

    def reward(self) -> dict[str, Any]:
        """Return what `get_reward` gives for the episode, by the name of the class."""
        return {self.name: self._required(self.instance.get_reward, f"{self.name}.get_reward")}

    def _run_tool(self, function: dict[str, Any], offered: Collection[str]) -> str:
        name, arguments = function["name"], function["arguments"]
        if name not in offered:
            raise LookupError(f"There is no tool {name}. The tools are {', '.join(offered)}.")
        tool = self.tools[name]
        result = self._call(partial(tool, **copy.deepcopy(arguments)), tool not in self.untimed)
        return self._text(result, name) or "" if _is_in_parts(result) else str(result)

    def _call(self, function: Callable[[], Any], limited: bool = True) -> Any:
        try:
            return self.caller.call(function, self.thread, limited)
        except CallTimedOut:
            self.reusable = False
            raise

    def _tried(self, call: Callable[[], Any]) -> tuple[Any, bool]:
        """Return a call's result or the error message for the model, and whether it failed."""
        try:
            return call(), False
        except (EndEpisode, InputError):
            raise
        except (Exception, SystemExit) as error:
            return error_message(str(error) or type(error).__name__), True

    def _required(self, function: Callable[[], Any], name: str, limited: bool = True) -> Any:
        """Call a function whose failure is not the model's fault, and so stops the run."""
        try:
            return self._call(function, limited)
        except CallTimedOut as error:
            raise InputError(f"{name}: {error} Raise --tool-seconds if it needs more.") from None
        except Exception as error:
            raise InputError(
                f"{name} raised {type(error).__name__}: {first_line(error)}"
            ) from error

    def _text(self, value: Any, source: str) -> str | None:
        """Return a text, or the text of a list of content parts."""
        if value is None or isinstance(value, str):
            return value
        if _is_in_parts(value) and all(part["type"] == "text" for part in value):
            return "".join(str(part.get("text", "")) for part in value)
        raise InputError(f"{source} must return text, and returned {value!r:.80}.")


def error_message(text: str) -> str:
    """Return what the model reads when a call fails, in TRL's form."""
    return str({"error": text})


def _is_in_parts(value: Any) -> bool:
    kinds = ("text", "image", "image_url", "audio", "video")
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(part, dict) and part.get("type") in kinds for part in value)

"""The settings of tools, environments and the episodes that a model plays with them."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from outrider.config.fields import Count, Length, OneOrMore, Seconds, Settings, Workers
from outrider.user_code.references import describe_object, short_name

EMPTY_PROMPT = [{"role": "user", "content": ""}]
"""The prompt of a problem whose text comes from its environment."""
LIMITS = {"max_turns", "max_observation_tokens", "max_result_chars"}
"""The settings that change what a model can do in an episode."""
NAMED = re.compile(r"([^=:]+?)=(.+\.py:\w+|[\w.]+:[\w.<>]+)")
"""A name with its environment, as the command line and config.toml have it."""


def without_file(reference: str) -> str:
    """Return a stored tool or environment without its file, which may move."""
    named = NAMED.fullmatch(reference)
    return f"{named[1]}={short_name(reference)}" if named else short_name(reference)


def _by_name(value: Any) -> list[tuple[str | None, Any]]:
    """Return environment factories as (name, factory) pairs. A single one needs no name."""
    if isinstance(value, Mapping):
        return [(str(name), factory) for name, factory in value.items()]
    pairs = []
    for each in value if isinstance(value, list | tuple) else [value] if value else []:
        named = NAMED.fullmatch(each) if isinstance(each, str) else None
        pairs.append((named[1], named[2]) if named else (None, each))
    names = [name for name, _ in pairs]
    if len(pairs) > 1 and (None in names or len(set(names)) < len(names)):
        raise ValueError(
            "each of several environments needs its own name, as in NAME=FILE.py:CLASS"
        )
    return pairs


class EpisodeConfig(Settings):
    """Tools and environments

    The settings of multi-turn episodes. Without tools or an environment, none of them applies.
    """

    may_change = {"tool_seconds", "tool_workers", "rejoin_steps"}

    tools: OneOrMore = []
    """Functions that the model may call, as in TRL: FILE.py:NAME, MODULE:NAME, or python for the
    built-in tool that runs code in the sandbox."""
    environment_factory: Annotated[list[Any], BeforeValidator(_by_name)] = []
    """The environment's class, as in TRL: FILE.py:CLASS. Give several as NAME=FILE.py:CLASS, and
    the column `environment` names each row's."""
    max_turns: Count = 16
    """The maximum number of the model's replies in an episode."""
    max_observation_tokens: Length = 4096
    """The maximum number of tokens that tools and the environment add to an episode. They do not
    count towards --max-new-tokens."""
    max_result_chars: Length = 4000
    """A longer result of a call is shortened in the middle to this many characters."""
    tool_seconds: Seconds = 60.0
    """The time limit of one call of a tool, or of one of the environment's other methods."""
    tool_workers: Workers = 256
    """The maximum number of calls that run at once. Use 1 for tools that are not thread-safe."""
    rejoin_steps: Annotated[int, Field(ge=0, le=1 << 16)] = 32
    """The number of decoding steps for which the batch goes on without an episode that waits for a
    call. Raise it for slow tools."""

    @property
    def has_episodes(self) -> bool:
        """Whether there are tools or an environment."""
        return bool(self.tools or self.environment_factory)

    def references(self) -> dict[str, list[str]]:
        """Return the tools and the environments as the text that a run stores."""
        environments = [
            f"{name}={_reference(factory)}" if name else _reference(factory)
            for name, factory in self.environment_factory
        ]
        return {"tools": list(map(_reference, self.tools)), "environment_factory": environments}

    def names(self) -> dict[str, list[str]]:
        """Return the names of the tools and of the environments."""
        return {key: list(map(without_file, each)) for key, each in self.references().items()}


def _reference(code: Any) -> str:
    return code if isinstance(code, str) else describe_object(code)

"""A run's tools and environments: loading them, their schemas, and the pool of instances."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from outrider import distributed, fingerprints
from outrider.config.commands import EvalConfig
from outrider.config.training import TrainConfig
from outrider.data import chat_markup
from outrider.data.column_mapping import RawExample
from outrider.data.prompt_columns import template_variables, without
from outrider.episodes.calls import Caller
from outrider.episodes.environment import Environment, tool_methods, tool_name
from outrider.episodes.python_tool import PythonTool
from outrider.errors import InputError, did_you_mean, first_line
from outrider.types import Episode
from outrider.user_code.fingerprint import CodeFingerprint
from outrider.user_code.references import load_object

Schema = dict[str, Any]
Row = Mapping[str, Any]


def with_toolbox[C: (TrainConfig, EvalConfig)](config: C) -> tuple[C, "Toolbox | None"]:
    """Load a run's tools, if it has any, and return them after the settings to go on with.

    In those, each `get_reward` is a reward of weight 1, and they replace the default, `auto`.
    """
    if not config.has_episodes:
        return config, None
    toolbox = Toolbox(config)
    names: list[str] = toolbox.rewarding()
    if not names:
        return config, toolbox
    rewards: list[Any] = [] if config.reward == ["auto"] else config.reward
    weights = config.reward_weights if rewards else []
    rewards = [*rewards, *map(_reward_of, names)]
    changes = {"reward": rewards, "reward_weights": weights + [1.0] * (len(rewards) - len(weights))}
    return config.model_copy(update=changes), toolbox


def _reward_of(name: str) -> Callable[[list[Episode]], list[Any]]:
    """Return the reward function that reads what one class's `get_reward` gave."""

    def reward(episodes: list[Episode]) -> list[Any]:
        return [(episode.reward or {}).get(name) for episode in episodes]

    reward.__qualname__ = name
    return reward


class Toolbox:
    """Says which tools a problem has, and lends each episode an `Environment` that runs them.

    An instance of the user's class is made when none is idle, and is reused after its `reset`.
    """

    def __init__(self, config: TrainConfig | EvalConfig) -> None:
        self.config = config
        self.functions = [_loaded(tool) for tool in config.tools if tool != "python"]
        self.factories = {name: _loaded(each) for name, each in config.environment_factory}
        own = {tool_name(each): each for each in self.functions}
        own |= {name or "the environment": each for name, each in self.factories.items()}
        self._fingerprints = {name: CodeFingerprint(code) for name, code in own.items()}
        self.code = distributed.once(self._code)()
        """The fingerprint of each of the user's tools and environments, by name."""
        self._idle: defaultdict[str | None, list[Environment]] = defaultdict(list)
        self._made: list[Environment] = []
        self.probes = {name: self._make(name) for name in self.factories or [None]}
        """An instance of each environment, which shows what methods it has."""
        self._schemas: dict[str | None, list[Schema]] = {}
        for name, probe in self.probes.items():
            probe.build()
            self._schemas[name] = _schemas_of([*self._tools(), *tool_methods(probe.instance)])
            self._idle[name].append(probe)
        self.has_tools = any(self._schemas.values())

    @cached_property
    def caller(self) -> Caller:
        """What runs the calls."""
        return Caller(self.config.tool_workers, self.config.tool_seconds)

    @property
    def fingerprint(self) -> str:
        """A hash of the code that answers the model, and of the sandbox's limits."""
        sandbox = self.config.code.model_dump() if "python" in self.config.tools else None
        return fingerprints.of_data(self.code, sandbox)

    def rewarding(self) -> list[str]:
        """Return the names of the environments' classes that have `get_reward`."""
        return list(dict.fromkeys(e.name for e in self.probes.values() if e.has("get_reward")))

    def schemas(self, example: RawExample) -> list[Schema]:
        """Return the schemas that an example's prompt shows."""
        return self.schemas_for(example.columns)

    def schemas_for(self, row: Row) -> list[Schema]:
        """Return the schemas in a row's `tools` column, or else those of all its tools."""
        own = template_variables(dict(row), self.config.ignore_columns).get("tools")
        return own or self._schemas[self._environment_of(row)]

    def check(self, examples: Sequence[RawExample]) -> None:
        """Raise InputError if an example cannot begin an episode."""
        for example in examples:
            if problem := self._obstacle(example):
                raise InputError(f"{example.source}, row {example.number} {problem}")

    def lend(self, row: Row) -> tuple[Environment, Callable[[], None]]:
        """Return an environment for an episode of the row, and the function that gives it back."""
        name = self._environment_of(row)
        environment = self._idle[name].pop() if self._idle[name] else self._make(name)

        def give_back() -> None:
            if environment.reusable:
                self._idle[name].append(environment)
            else:
                environment.thread.stop()
                self._made.remove(environment)

        return environment, give_back

    def for_reset(self, row: Row) -> Row:
        """Return a row without the column that only chooses among several environments."""
        return {k: v for k, v in row.items() if k != "environment" or None in self.probes}

    def close(self) -> None:
        """End the threads and the sandbox, and drop the instances. Later use makes new ones."""
        for name in "caller", "_python":
            if started := vars(self).pop(name, None):
                started.close()
        while self._made:
            self._made.pop().thread.stop()
        self._idle.clear()
        for fingerprint in self._fingerprints.values():
            fingerprint.close()

    @cached_property
    def _python(self) -> PythonTool:
        return PythonTool(self.config.code, self.config.grading_workers)

    def _tools(self) -> list[Any]:
        functions = iter(self.functions)
        return [
            self._python.python if t == "python" else next(functions) for t in self.config.tools
        ]

    def _make(self, name: str | None) -> Environment:
        # A call of `python` may queue for the sandbox, and that wait must not decide its result.
        untimed = [self._python.python] if "python" in self.config.tools else []
        self._made.append(
            Environment(self.caller, self._tools(), self.factories.get(name), untimed)
        )
        return self._made[-1]

    def _code(self) -> dict[str, str]:
        return {name: fingerprint.value for name, fingerprint in self._fingerprints.items()}

    def _environment_of(self, row: Row) -> str | None:
        return None if None in self.probes else str(row.get("environment")).strip()

    def _obstacle(self, example: RawExample) -> str | None:
        name, prompt = self._environment_of(example.columns), example.prompt
        if name not in self.probes:
            names = list(map(str, self.probes))
            return (
                f"must name one of {', '.join(names)} in the column `environment`, and has "
                f"{example.columns.get('environment')!r:.40}.{did_you_mean(str(name), names)}"
            )
        prefilled = not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"
        if prefilled or chat_markup.written_turns(example.text):
            return (
                "holds a chat template or the start of a reply, which an episode's prompt cannot."
            )
        for wanted in map(schema_name, self.schemas(example)):
            if wanted not in self.probes[name].tools:
                return (
                    f"has a schema for {wanted or 'a tool without a name'}, which neither --tools "
                    f"nor the environment has.{did_you_mean(wanted, self.probes[name].tools)} "
                    f"{without('tools')}"
                )
        return None


def schema_name(schema: Any) -> str:
    """Return the name of the tool that a schema describes, or "" if it has none."""
    function = (schema.get("function") or schema) if isinstance(schema, dict) else None
    return str(function.get("name") or "") if isinstance(function, dict) else ""


def _loaded(code: Any) -> Any:
    loaded = load_object(code, share=True) if isinstance(code, str) else code
    if not callable(loaded):
        raise InputError(
            f"{code!r:.80} cannot be called. A tool is a function, and --environment-factory is a "
            f"class or a function that returns a new instance."
        )
    return loaded


def _schemas_of(tools: list[Any]) -> list[Schema]:
    from transformers.utils import get_json_schema

    for name, count in Counter(map(tool_name, tools)).items():
        if count > 1:
            raise InputError(f"{count} tools have the name {name}.")
    schemas = []
    for tool in tools:
        try:
            schemas.append(get_json_schema(tool))
        except Exception as error:
            hint = " Begin a helper's name with an underscore." if inspect.ismethod(tool) else ""
            raise InputError(
                f"The tool {tool_name(tool)} needs type hints, and a Google-style docstring with "
                f"each argument under `Args:`. {first_line(error).rstrip('.!')}.{hint}"
            ) from error
    return schemas

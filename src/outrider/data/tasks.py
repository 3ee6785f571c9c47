"""Data sources of the form `task:NAME[:SPLIT][,OPTION=VALUE...]`: built in or reasoning-gym's."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic_core import from_json

from outrider.config.grading import GradingConfig
from outrider.data.files import Row
from outrider.errors import InputError, did_you_mean
from outrider.lab import countdown, dial, dial_lessons, splits, sums, word_problems


class Task(NamedTuple):
    """A built-in task: the function that generates a split's rows, and the splits that it has."""

    rows: Callable[[str], list[Row]]
    splits: tuple[str, ...]
    defaults: dict[str, Any]
    """The settings that the task needs. The user's own settings override them."""


LAB = {"instruction": "", "max_new_tokens": 20}
TASKS = {
    "word-problems": Task(word_problems.word_problems, tuple(word_problems.SIZES), {}),
    "countdown": Task(countdown.problems, tuple(splits.SIZES), LAB | {"reward": "countdown"}),
    "sums": Task(sums.problems, tuple(splits.SIZES), LAB | sums.METHOD_SETTINGS),
    "dial": Task(
        dial.problems,
        tuple(dial.SIZES),
        LAB | {"max_new_tokens": 40} | dial_lessons.METHOD_SETTINGS,
    ),
}


def read_task(source: str, default_split: str, config: GradingConfig) -> tuple[str, list[Row]]:
    """Return a task's full name, with its split and options, and its rows."""
    name, split, options = _parse(source)
    known = TASKS[name].splits if name in TASKS else tuple(splits.SIZES)
    if (split := split or default_split) not in known:
        raise InputError(f"{source}: the splits are {', '.join(known)}.")
    full_name = ",".join([f"task:{name}:{split}", *options])
    if name in TASKS and options:
        raise InputError(f"{source}: task:{name} takes no options.")
    if name in TASKS:
        return full_name, TASKS[name].rows(split)
    from outrider.data.gym import gym_rows

    values = {key: _value(text) for key, _, text in (each.partition("=") for each in options)}
    try:
        return full_name, gym_rows(name.removeprefix("gym/"), split, values, config.code)
    except InputError as error:
        raise InputError(f"{error}{did_you_mean(name, TASKS)}") from None


def task_defaults(data: Any) -> dict[str, Any]:
    """Return the default settings of the tasks in `data`, on which all sources must agree."""
    sources = data if isinstance(data, list | tuple) else [data]
    names = {_parse(s)[0] if isinstance(s, str) and s[:5] == "task:" else None for s in sources}
    wanted = [TASKS[name].defaults if name in TASKS else {} for name in names]
    if any(defaults != wanted[0] for defaults in wanted):
        raise InputError(
            "A lab task has its own format and verifier, and mixes with no other data."
        )
    return wanted[0] if wanted else {}


def _parse(source: str) -> tuple[str, str, list[str]]:
    task, *options = source.removeprefix("task:").split(",")
    name, _, split = task.partition(":")
    return name, split, options


def _value(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError:
        return text

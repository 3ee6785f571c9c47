"""`task:NAME[:SPLIT]`: the problems that come with Outrider."""

from collections.abc import Callable
from typing import Any, NamedTuple

from outrider.errors import InputError, did_you_mean
from outrider.lab import countdown, splits, sums
from outrider.problems import word_problems


class Task(NamedTuple):
    rows: Callable[[str], list[dict[str, Any]]]
    splits: tuple[str, ...]
    defaults: dict[str, Any]
    """Settings of the run that the task needs. The user's own win."""


LAB = {"instruction": "", "max_new_tokens": 20}
TASKS = {
    "word-problems": Task(word_problems.word_problems, tuple(word_problems.SIZES), {}),
    "countdown": Task(countdown.problems, tuple(splits.SIZES), LAB | {"reward": "countdown"}),
    "sums": Task(sums.problems, tuple(splits.SIZES), LAB),
}


def find_task(source: str, default_split: str = "train") -> tuple[str, str]:
    name, _, split = source.removeprefix("task:").partition(":")
    if name not in TASKS:
        known = ", ".join(f"task:{task}" for task in TASKS)
        raise InputError(f"There is no task {name}.{did_you_mean(name, TASKS)} Built in: {known}.")
    if split and split not in TASKS[name].splits:
        raise InputError(f"{source}: the splits are {', '.join(TASKS[name].splits)}.")
    return name, split or default_split


def task_defaults(data: Any) -> dict[str, Any]:
    sources = data if isinstance(data, list | tuple) else [data]
    is_task = [isinstance(source, str) and source.startswith("task:") for source in sources]
    names = {find_task(s)[0] if task else None for s, task in zip(sources, is_task, strict=True)}
    wanted = [TASKS[name].defaults if name else {} for name in names]
    if any(defaults != wanted[0] for defaults in wanted):
        raise InputError(
            "A lab task has its own format and verifier, and mixes with no other data."
        )
    return wanted[0] if wanted else {}

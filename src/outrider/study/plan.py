"""A study's file, and the runs that it asks for."""

import math
import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from outrider.algorithms.settings import train_config
from outrider.config.fields import Count, OneOrMore, Settings, Workers
from outrider.config.values import Values, flatten, merge, validate
from outrider.errors import InputError
from outrider.storage import read_toml
from outrider.study.jobs import Job

ONLY_TASK = "runs"
MOST_CHOICES = 4096
NAME = re.compile(r"\w[\w.+-]*")
SET_BY_STUDY = {"out", "seed", "resume", "eval_every", "eval_every_tokens", "stop_at"}


def _as_tables(value: Any) -> Any:
    return {name: {} for name in value} if isinstance(value, list) else value


class Design(Settings):
    """The study's own keys in its file. Every other key is a setting of all its runs."""

    methods: Annotated[dict[str, Values], BeforeValidator(_as_tables), Field(min_length=1)]
    tasks: dict[str, Values] = {ONLY_TASK: {}}
    search: dict[str, Any] = {}
    seeds: Workers = 3
    evaluations: Count = 6
    probe_samples: Count | None = None
    """The samples per problem in the validation evaluations during training."""
    baseline: str = ""
    level: Annotated[float, Field(ge=0, le=1)] = 0.9
    """The fraction of the baseline's best gain in pass@1 that sets the target pass@1. With 0 there
    is no target, and every run is at the level at its first evaluation after the start."""


class EntryOptions(Settings):
    """The keys of a method's or a task's table that are not settings of a run."""

    seeds: Workers | None = None
    evaluations: Count | None = None
    tasks: list[str] | None = None
    search: dict[str, Any] = {}
    validation: OneOrMore = []


@dataclass
class Entry:
    """The plan for one method on one task."""

    task: str
    method: str
    settings: Values
    validation: list[Any]
    choices: list[Values]
    """The combinations of settings in the hyperparameter search."""
    seeds: int
    evaluations: int
    validation_settings: Values | None
    held_out: list[Any]

    @property
    def budget(self) -> tuple[str, int]:
        """The setting that ends each run, `total_tokens` or else `steps`, and its value."""
        key = "total_tokens" if self.settings.get("total_tokens") else "steps"
        return key, self.settings[key]

    def edges(self, choice: Values) -> list[str]:
        """Return the searched numbers for which this choice has the lowest or highest value."""
        tried = {key: [each[key] for each in self.choices] for key in choice}
        return [
            key
            for key, values in tried.items()
            if all(type(value) in (int, float) for value in values)
            and len(set(values)) > 1
            and choice[key] in (min(values), max(values))
        ]

    def trials(self, out: Path, target: float | None) -> list[Job]:
        """Return a run for each choice of the search. These runs never see the test problems.

        Without a target pass@1, they are the baseline's runs from which the target is set.
        """
        folder = out / self.task / self.method / "search"
        eval_points: tuple[str, ...] = ()
        if self.validation_settings and target is None:
            folder = folder.with_name("level")
        elif self.validation_settings:
            eval_points = ("level",)
        jobs = []
        for choice in self.choices:
            name = ",".join(f"{key}={value}" for key, value in choice.items()) or "as-given"
            path = folder / re.sub(r"[^\w.,=+-]", "_", name)
            own = merge(self.settings, choice, {"eval_data": self.validation, "seed": self.seeds})
            jobs.append(
                Job(path, own, self.validation_settings, eval_points, target, self.held_out)
            )
        return jobs

    def finals(self, out: Path, choice: Values, target: float | None, baseline: bool) -> list[Job]:
        """Return a run for each seed, with the settings that the search chose."""
        eval_points: tuple[str, ...] = ()
        if self.validation_settings:
            eval_points = ("start", "level", "end") if baseline else ("level", "end")
        return [
            Job(
                out / self.task / self.method / f"seed-{seed}",
                merge(self.settings, choice, {"seed": seed}),
                self.validation_settings,
                eval_points,
                target,
                self.held_out,
            )
            for seed in range(self.seeds)
        ]


def read_plan(path: Path) -> tuple[Design, list[Entry]]:
    """Read a study's file, and check every run's settings before the first run starts."""
    values = read_toml(path)
    design = validate(Design, {k: values.pop(k) for k in Design.model_fields if k in values})
    design = design.model_copy(update={"baseline": design.baseline or next(iter(design.methods))})
    for name in *design.methods, *design.tasks:
        if not NAME.fullmatch(name) or name == "base":
            raise InputError(f"{path}: {name!r} cannot name a method's or a task's folder.")
    entries = []
    for (task, of_task), (method, own) in product(design.tasks.items(), design.methods.items()):
        settings = merge({"method": method}, values, of_task, own)
        options = validate(
            EntryOptions, {k: settings.pop(k) for k in EntryOptions.model_fields if k in settings}
        )
        if unknown := set(options.tasks or ()) - design.tasks.keys():
            raise InputError(f"{path}: {method} names the unknown task {min(unknown)}.")
        if options.tasks is None or task in options.tasks:
            try:
                entries.append(_entry(design, task, method, settings, options))
            except InputError as error:
                raise InputError(f"{path}, {method} on {task}: {error}") from error
    for task in design.tasks:
        ours = {entry.method: entry for entry in entries if entry.task == task}
        if not (baseline := ours.get(design.baseline)):
            raise InputError(f"{path}: the baseline {design.baseline} does not run on {task}.")
        if not baseline.validation and any(len(e.choices) > 1 for e in ours.values()):
            raise InputError(
                f"{path}: the baseline needs `validation` on {task}, to fix the level."
            )
        if any(entry.budget != baseline.budget for entry in ours.values()):
            key = baseline.budget[0]
            raise InputError(f"{path}: every method on {task} must have the same {key} as budget.")
    return design, entries


def _entry(
    design: Design, task: str, method: str, settings: Values, options: EntryOptions
) -> Entry:
    if not (settings.get("total_tokens") or settings.get("steps")):
        raise InputError("a study needs total_tokens or steps, as each run's budget.")
    if not settings.get("eval_data"):
        raise InputError("a study needs eval_data.")
    if taken := SET_BY_STUDY & settings.keys():
        raise InputError(f"the study itself sets {min(taken)}.")
    grid = flatten(merge(design.search, options.search))
    if not all(isinstance(values, list) and values for values in grid.values()):
        raise InputError("each setting under search needs a list of values.")
    if "total_tokens" in grid or ("steps" in grid and not settings.get("total_tokens")):
        raise InputError("the budget cannot be searched.")
    if math.prod(map(len, grid.values())) > MOST_CHOICES:
        raise InputError(f"the search has more than the limit of {MOST_CHOICES:,} combinations.")
    choices = [dict(zip(grid, each, strict=True)) for each in product(*grid.values())]
    if len(choices) > 1 and not options.validation:
        raise InputError("a search needs `validation` problems, apart from eval_data.")
    if design.probe_samples and not options.validation:
        raise InputError("probe_samples needs `validation` problems, apart from eval_data.")
    if flatten(settings).get("optimizer.schedule") == "cosine" and "steps" not in settings:
        raise InputError("a cosine schedule needs `steps`.")
    defaults = {"steps": 10**9, "keep_checkpoints": 1, "eval_every": 0, "split_by": ""}
    settings = merge(defaults, settings)
    for choice in choices:
        config = train_config(None, merge(settings, choice, {"out": "-"}))
    if len(config.eval_data) > 1 or len(options.validation) > 1:
        raise InputError("a task has one set of eval_data and one of validation.")
    seeds, evaluations = options.seeds or design.seeds, options.evaluations or design.evaluations
    if config.total_tokens:
        settings["eval_every_tokens"] = -(-config.total_tokens // evaluations)  # rounded up
    else:
        settings["eval_every"] = -(-config.steps // evaluations)
    validation_settings = None
    if design.probe_samples:
        validation_settings = {
            "eval_data": options.validation,
            "eval_samples": design.probe_samples,
        }
    held_out = [*options.validation, *config.eval_data, *config.exclude_data]
    return Entry(
        task,
        method,
        settings,
        options.validation,
        choices,
        seeds,
        evaluations,
        validation_settings,
        held_out,
    )

"""Evaluation sets: named sets of held-out problems, each with its own sampling settings."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from outrider.config.commands import EvalConfig
from outrider.config.engine import RunConfig
from outrider.config.episodes import LIMITS, EpisodeConfig
from outrider.config.sampling import SamplingParams, SetOverrides
from outrider.config.training import TrainConfig
from outrider.data.column_mapping import RawExample
from outrider.data.columns import cell, find
from outrider.data.dataset import LoadedDataset, read_problems, read_split
from outrider.data.files import Rows
from outrider.data.sources import Table
from outrider.errors import InputError, did_you_mean

PROMPTING = (
    "instruction",
    "system_prompt",
    "few_shot",
    "chat_template",
    "thinking",
    "template_options",
)


@dataclass
class EvalSet:
    """A named set of held-out problems, and how to sample them."""

    name: str
    dataset: LoadedDataset
    params: SamplingParams
    sources: list[Table] = field(default_factory=list)
    """The tables that the set was taken from, before they were split."""
    all_items: list[RawExample] = field(default_factory=list)
    """All of the set's problems, including those beyond `params.limit`."""
    caveats: list[str] = field(default_factory=list)

    def all_caveats(self) -> list[str]:
        """Return the caveats of a result on this set, including those on left-out rows."""
        return [*self.caveats, *self.dataset.caveats()]

    def conditions(self, config: RunConfig) -> dict[str, Any]:
        """Return the sampling and prompt settings that determine this set's responses."""
        prompting = {key: getattr(config, key) for key in PROMPTING}
        prompting["template_options"] = config.template_options or None
        if isinstance(config, EpisodeConfig) and config.has_episodes:
            prompting |= config.names() | config.model_dump(include=LIMITS)
        return self.params.model_dump(exclude={"samples", "limit"}) | prompting


def training_sets(config: TrainConfig) -> list[EvalSet]:
    """Read the sets that a training run evaluates, from `--eval-data`."""
    defaults = {name: getattr(config, f"eval_{name}") for name in SamplingParams.model_fields}
    for name in "temperature", "max_new_tokens", "stop":
        defaults[name] = getattr(config, name) if defaults[name] is None else defaults[name]
    return _read(config.eval_data, config, [SamplingParams(**defaults)])


def evaluation_sets(config: EvalConfig) -> list[EvalSet]:
    """Read the sets of `outrider eval`, with one copy of each for every temperature."""
    defaults = {name: getattr(config, name) for name in SamplingParams.model_fields}
    temperatures = dict.fromkeys(config.temperature)
    choices = [SamplingParams.model_validate(defaults | {"temperature": t}) for t in temperatures]
    return _read(config.data, config, choices)


def split(table: Table, config: RunConfig) -> dict[str, Table]:
    """Split a table by the values of the `--split-by` column, if it has several."""
    named = config.split_by if config.split_by not in ("", "data_source") else None
    column = find(table, [[config.split_by]], named)
    if not column:
        return {table.label: table}
    parts: dict[str, Rows] = defaultdict(dict)
    for number, row in table.rows.items():
        value = cell(row, column)
        parts[table.label if value is None else str(value)][number] = row
    if len(parts) < 2:
        return {table.label: table}
    return {name: replace(table, rows=rows) for name, rows in parts.items()}


def _read(
    sources: Sequence[Any], config: RunConfig, defaults: list[SamplingParams]
) -> list[EvalSet]:
    """Read the sources into sets: one per name and entry of `defaults`, with `--sets` applied."""
    named: dict[str, list[Table]] = {}
    unsplit: dict[str, list[Table]] = {}
    for source in sources:
        found, origins = defaultdict(list), defaultdict(list)
        for table in read_split([source], "test", config):
            for name, part in split(table, config).items():
                found[name].append(part)
                origins[name].append(table)
        for name, tables in found.items():
            unique = f"{name}-{len(named) + 1}" if name in named else name
            named[unique], unsplit[unique] = tables, origins[name]
    keys = {name: _as_key(name) for name in named}
    overrides = {_as_key(name): params for name, params in config.sets.items()}
    for key in overrides.keys() - keys.values():
        known = f"{did_you_mean(key, keys.values())} The sets are {', '.join(keys.values())}."
        raise InputError(f"--sets.{key}: there is no such evaluation set.{known}")

    sets = {}
    for name, tables in named.items():
        dataset = read_problems(name, tables, config)
        dataset.require_examples()
        changes = overrides.get(keys[name], SetOverrides()).model_dump(exclude_none=True)
        for params in (each.model_copy(update=changes) for each in defaults):
            label = f"{name} T={params.temperature:g}" if len(defaults) > 1 else name
            limited = replace(dataset, items=dataset.items[: params.limit])
            sets[label] = EvalSet(label, limited, params, unsplit[name], dataset.items)
    return list(sets.values())


def _as_key(name: str) -> str:
    return re.sub(r"\W", "_", name.lower())

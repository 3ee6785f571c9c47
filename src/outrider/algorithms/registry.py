"""The registry of methods, which turns `--method a+b` into the classes of its parts."""

import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from outrider.algorithms import estimators
from outrider.algorithms.bbg import Bbg
from outrider.algorithms.buckets import Buckets
from outrider.algorithms.dapo import Dapo
from outrider.algorithms.dars import Dars
from outrider.algorithms.edas import Edas
from outrider.algorithms.losses import Cispo, Gspo
from outrider.algorithms.part import Part
from outrider.algorithms.psra.part import Psra
from outrider.algorithms.rehearsal import Rehearsal
from outrider.algorithms.second_chance import SecondChance
from outrider.algorithms.svs.part import Svs
from outrider.config.training import TrainConfig
from outrider.errors import InputError, did_you_mean
from outrider.user_code.references import describe_object, load_object


class Recipe(NamedTuple):
    """A named preset of parts and settings. The user's own settings override it.

    A run's config records the parts and settings, and not the recipe's name.
    """

    parts: list[str]
    estimator: str
    """The advantage estimator, unless the user adds a part that brings its own."""
    settings: dict[str, Any]


PARTS: dict[str, type[Part]] = {
    "grpo": estimators.Grpo,
    "dr-grpo": estimators.DrGrpo,
    "rloo": estimators.Rloo,
    "reinforce": estimators.Reinforce,
    "w-reinforce": estimators.WReinforce,
    "maxrl": estimators.MaxRl,
    "graded-maxrl": estimators.GradedMaxRl,
    "pass-at-k": estimators.PassAtK,
    "dapo": Dapo,
    "dars": Dars,
    "edas": Edas,
    "bbg": Bbg,
    "svs": Svs,
    "psra": Psra,
    "buckets": Buckets,
    "gspo": Gspo,
    "cispo": Cispo,
    "second-chance": SecondChance,
    "rehearsal": Rehearsal,
}
RECIPES = {
    "outrider": Recipe(
        ["rehearsal", "second-chance"],
        "graded-maxrl",
        {"group_size": 4, "minibatches": 4, "rehearsal.weight": 0.4},
    )
}
METHOD_COMMANDS = {name: each for part in PARTS.values() for name, each in part.commands.items()}
EXCLUSIVE_HOOKS = {
    "advantages": "give the advantages",
    "explore": "decide which rollouts to sample",
    "loss": "give the loss",
}
"""The hooks that at most one part may override. When the `defaults` of two parts conflict, the part
whose hook comes later here wins."""


def find_parts(method: Any) -> dict[str, type[Part]]:
    """Return a method's parts by name, in an order that does not depend on how it was written."""
    parts: dict[str, type[Part]] = {}
    for item in _items(method):
        parts.update(map(_find, item.parts if isinstance(item, Recipe) else [item]))
    estimated = any(part.does("advantages") or part.does("estimator") for part in parts.values())
    if (recipe := find_recipe(method)) and not estimated:
        parts[recipe.estimator] = PARTS[recipe.estimator]
    for hook, duty in EXCLUSIVE_HOOKS.items():
        if len(rivals := [name for name, part in parts.items() if part.does(hook)]) > 1:
            raise InputError(f"{' and '.join(rivals)} do not combine: they both {duty}.")
    tables = [table_name(name) for name in parts]
    for table in tables:
        if table in TrainConfig.model_fields or tables.count(table) > 1:
            raise InputError(f"The name {table} is taken. Give your method's class another.")

    def rank(name: str) -> tuple[list[bool], bool, str]:
        hooks = [parts[name].does(hook) for hook in reversed(EXCLUSIVE_HOOKS)]
        return hooks, name not in PARTS, table_name(name)

    return {name: parts[name] for name in sorted(parts, key=rank)}


def describe_methods() -> str:
    """Return the list of methods for --help, with the first line of each one's docstring."""
    texts = {name: (part.__doc__ or "").partition("\n")[0] for name, part in PARTS.items()}
    for name, recipe in RECIPES.items():
        texts[name] = (
            f"Our recipe: {'+'.join([recipe.estimator, *recipe.parts])}, with its own settings."
        )
    return "\n".join(["Methods, for --method:", *(f"  {n:15}{text}" for n, text in texts.items())])


def find_recipe(method: Any) -> Recipe | None:
    """Return the recipe that the method names, if any."""
    return next((item for item in _items(method) if isinstance(item, Recipe)), None)


def table_name(name: str) -> str:
    """Return a part's config table: `dr_grpo` for dr-grpo, `my_method` for file.py:MyMethod."""
    last = re.split(r"[:.]", name)[-1]
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", last).lower()


def _items(method: Any) -> Iterator[Any]:
    for item in method if isinstance(method, list | tuple) else [method]:
        if isinstance(item, str):
            yield from (RECIPES.get(name.strip().lower(), name) for name in item.split("+"))
        else:
            yield item


def _find(item: Any) -> tuple[str, type[Part]]:
    if not isinstance(item, str):
        name, part = describe_object(item), item
    elif ":" in (name := item.strip()):
        part = load_object(name)
    elif name.lower() in PARTS:
        return name.lower(), PARTS[name.lower()]
    else:
        names = [*PARTS, *RECIPES]
        known = ", ".join([*names, "FILE.py:NAME"])
        raise InputError(f"Unknown method {name}.{did_you_mean(name, names)} Known: {known}.")
    if not (isinstance(part, type) and issubclass(part, Part)):
        raise InputError(f"The method {name} is not a subclass of outrider.Part.")
    hooks = [hook for hook, value in vars(Part).items() if isinstance(value, FunctionType)]
    if not any(map(part.does, hooks)) and not part.defaults:
        raise InputError(
            f"The method {name} overrides no hook of outrider.Part, so it does nothing."
        )
    return name, part

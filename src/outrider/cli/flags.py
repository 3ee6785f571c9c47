"""A command's flags, generated from its settings and grouped by topic."""

import argparse
import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from outrider.algorithms.registry import PARTS, describe_methods, table_name
from outrider.config.commands import Command
from outrider.config.training import TrainConfig
from outrider.config.values import flag

MAIN = "Main settings"
MAIN_SETTINGS = ("model", "data", "eval_data", "method", "out")
TOPICS = (MAIN, "Training", "Sampling", "Evaluation during training", "Rewards", "General")
"""These come first, and the others follow as they are declared."""


def add_flags(parser: argparse.ArgumentParser, command: Command, argv: Sequence[str]) -> list[str]:
    """Give the parser the command's arguments and flags, and return the flags."""
    settings = list(_by_topic(command.schema))
    if command.schema is TrainConfig:
        parser.epilog = describe_methods()
        for name, part in PARTS.items():
            settings += _by_topic(part, f"{table_name(name)}.", f"Settings of {name}")
    if command.operand:
        text = command.schema.model_fields[command.operand].description
        parser.add_argument("arguments", nargs="+", metavar=command.usage.split()[0], help=text)
    else:
        text = "A file of settings, which flags override."
        parser.add_argument("arguments", nargs="?", metavar="CONFIG.toml", help=text)

    topics = dict.fromkeys([*TOPICS, *(topic for topic, _, _ in settings)])
    groups = {topic: parser.add_argument_group(topic) for topic in topics}
    order = {path: place - len(MAIN_SETTINGS) for place, path in enumerate(MAIN_SETTINGS)}
    known = []
    for topic, path, field in sorted(settings, key=lambda setting: order.get(setting[1], 0)):
        if path != command.operand:
            group = groups[MAIN if path in MAIN_SETTINGS else topic]
            group.add_argument(flag(path), dest=path, default=argparse.SUPPRESS, **_options(field))
            known.append(flag(path))
    _add_users_flags(parser, argv, known)
    return known


def _by_topic(
    schema: type[BaseModel], prefix: str = "", topic: str = ""
) -> Iterator[tuple[str, str, FieldInfo]]:
    """Each setting's topic, dotted name and field. The class that declares it names the topic."""
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _by_topic(field.annotation, f"{prefix}{name}.", topic)
        else:
            owner = next(c for c in schema.__mro__ if name in inspect.get_annotations(c))
            yield topic or (owner.__doc__ or "").partition("\n")[0], prefix + name, field


class _UsersSetting(argparse.Action):
    def __call__(self, _: Any, namespace: Any, values: Any, option: Any = None) -> None:
        switch = not option.startswith("--no-")
        setattr(namespace, self.dest, values[0] if len(values) == 1 else values or switch)


def _add_users_flags(
    command: argparse.ArgumentParser, argv: Sequence[str], known: list[str]
) -> None:
    """A user's methods and sets are not known yet, so --TABLE.SETTING is checked later."""
    matches = (re.match(r"--(?:no-)?([\w-]+\.[\w.-]+)", argument) for argument in argv)
    for path in {match[1] for match in matches if match and f"--{match[1]}" not in known}:
        options: Any = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS, "nargs": "*"}
        command.add_argument(
            f"--{path}", f"--no-{path}", dest=path, action=_UsersSetting, **options
        )


def _options(field: Any) -> dict[str, Any]:
    """Values stay strings here: pydantic converts and checks them, as it does TOML's."""
    shown = field.default not in (None, [], {}, PydanticUndefined)
    text = field.description or ""
    if shown:
        text += f" Default: {field.default}."
    text = text.replace("%", "%%")
    origin, arguments = get_origin(field.annotation), get_args(field.annotation)
    if field.annotation in (bool, bool | None):
        return {"help": text, "action": argparse.BooleanOptionalAction}
    options = {"help": text, "metavar": "|".join(arguments) if origin is Literal else "X"}
    if origin is list:
        return options | {"nargs": "+", "action": "extend"}
    return options | ({"nargs": len(arguments)} if origin is tuple else {})

"""The command line. Its flags are generated from the settings."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from outrider import api
from outrider.catalogue import PARTS, table_name
from outrider.config import EvalConfig, TrainConfig
from outrider.errors import InputError, did_you_mean
from outrider.runs.interrupts import Interrupted
from outrider.settings import flag, setting_paths

COMMANDS: dict[str, Callable[..., Any]] = {"train": api.train, "eval": api.evaluate}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        command, file, settings = parse(sys.argv[1:] if argv is None else argv)
        COMMANDS[command](file, **settings)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        return interrupt.exit_status if isinstance(interrupt, Interrupted) else 130
    return 0


def parse(argv: Sequence[str]) -> tuple[str, Path | None, dict[str, Any]]:
    """The command, its settings file, and only those settings that were given as flags."""
    fields = {"train": setting_paths(TrainConfig), "eval": setting_paths(EvalConfig)}
    for name, part in PARTS.items():
        fields["train"] |= setting_paths(part, f"{table_name(name)}.")

    parser = _Parser(prog="outrider", description="Train language models on verifiable rewards.")
    parser.add_argument("--version", action="version", version=version("outrider"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, function in COMMANDS.items():
        summary = (function.__doc__ or "").partition("\n")[0]
        usage = f"outrider {name} [CONFIG.toml] --model M --data D [--SETTING VALUE ...]"
        command = commands.add_parser(
            name, help=summary, description=summary, usage=usage, allow_abbrev=False
        )
        command.add_argument(
            "file", nargs="?", type=Path, metavar="CONFIG.toml", help="Settings; flags win."
        )
        for path, field in fields[name].items():
            command.add_argument(
                flag(path), dest=path, default=argparse.SUPPRESS, **_options(field)
            )

        _add_users_flags(command, argv, known=[flag(path) for path in fields[name]])

    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        hint = did_you_mean(unknown[0], map(flag, fields[arguments.command]))
        raise InputError(f"Unknown argument {unknown[0]}.{hint}")
    settings = vars(arguments)
    return settings.pop("command"), settings.pop("file"), settings


class _UsersSetting(argparse.Action):
    def __call__(self, _: Any, namespace: Any, values: Any, option: Any = None) -> None:
        switch = not option.startswith("--no-")
        setattr(namespace, self.dest, values[0] if len(values) == 1 else values or switch)


def _add_users_flags(
    command: argparse.ArgumentParser, argv: Sequence[str], known: list[str]
) -> None:
    """A user's method is not loaded yet, so --TABLE.SETTING is passed on, and checked later."""
    matches = (re.match(r"--(?:no-)?([\w-]+\.[\w.-]+)", argument) for argument in argv)
    for path in {match[1] for match in matches if match and f"--{match[1]}" not in known}:
        options: Any = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS, "nargs": "*"}
        command.add_argument(
            f"--{path}", f"--no-{path}", dest=path, action=_UsersSetting, **options
        )


def _options(field: Any) -> dict[str, Any]:
    """Values stay strings here: pydantic converts and checks them, as it does TOML's."""
    shown = not field.is_required() and field.default not in (None, [])
    text = f"{field.description or ''}{f' Default: {field.default}.' * shown}".replace("%", "%%")
    origin, arguments = get_origin(field.annotation), get_args(field.annotation)
    if field.annotation in (bool, bool | None):
        return {"help": text, "action": argparse.BooleanOptionalAction}
    options = {"help": text, "metavar": "|".join(arguments) if origin is Literal else "X"}
    if origin is list:
        return options | {"nargs": "+", "action": "extend"}
    return options | ({"nargs": len(arguments)} if origin is tuple else {})

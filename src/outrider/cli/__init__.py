"""The command line. Its flags are generated from the settings."""

import argparse
import io
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

from pydantic_core import PydanticUndefined

from outrider import api, config, distributed
from outrider.algorithms.registry import PARTS, table_name
from outrider.errors import InputError, did_you_mean, printable
from outrider.runs.settings import flag, setting_paths
from outrider.training.interrupts import Interrupted


class Command(NamedTuple):
    run: Callable[..., Any]
    schema: type[config.Settings]
    usage: str
    operand: str | None = None
    """The setting that its arguments give. Without one, it takes a file of settings."""


WITH_MODEL = "[CONFIG.toml] --model M --data D"
COMMANDS = {
    "train": Command(api.train, config.TrainConfig, f"{WITH_MODEL} --out DIR"),
    "eval": Command(api.evaluate, config.EvalConfig, WITH_MODEL),
    "data": Command(api.inspect_data, config.DataConfig, "FILE ... [--out CLEAN.jsonl]", "data"),
    "grade": Command(api.grade, config.GradeConfig, "FILE ... [--out GRADED.jsonl]", "responses"),
    "compare": Command(api.compare, config.CompareConfig, "A [B]", "runs"),
    "report": Command(api.write_report, config.ReportConfig, "DIR ...", "runs"),
    "strategies": Command(api.find_strategies, config.StrategiesConfig, f"{WITH_MODEL} --out DIR"),
    "study": Command(api.run_study, config.StudyConfig, "STUDY.toml --out DIR", "study"),
    "export": Command(api.export, config.ExportConfig, "CHECKPOINT --out DIR", "checkpoint"),
    "check": Command(api.check, config.CheckConfig, "[CONFIG.toml] [--model M]"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    def run() -> None:
        command, arguments, settings = parse(sys.argv[1:] if argv is None else argv)
        COMMANDS[command].run(*arguments, **settings)

    return distributed.exiting_with(exit_status(run))


def exit_status(work: Callable[[], Any]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        work()
    except InputError as error:
        with suppress(OSError):  # the terminal may be gone
            print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        return interrupt.exit_status if isinstance(interrupt, Interrupted) else 130
    return 0


def parse(argv: Sequence[str]) -> tuple[str, list[str], dict[str, Any]]:
    """The command, its arguments, and only those settings that were given as flags."""
    parser = _Parser(prog="outrider", description="Train language models on verifiable rewards.")
    parser.add_argument("--version", action="version", version=version("outrider"))
    commands = parser.add_subparsers(dest="command", required=True)
    flags: list[str] = []
    for name, command in COMMANDS.items():
        summary = (command.run.__doc__ or "").partition("\n")[0]
        usage = f"outrider {name} {command.usage} [--SETTING VALUE ...]"
        inner = commands.add_parser(
            name, help=summary, description=summary, usage=usage, allow_abbrev=False
        )
        if name in argv[:1]:
            flags = _add_settings(inner, command, argv)

    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        raise InputError(f"Unknown argument {unknown[0]}.{did_you_mean(unknown[0], flags)}")
    settings = vars(arguments)
    given = settings.pop("arguments")
    return settings.pop("command"), given if isinstance(given, list) else [given], settings


def _add_settings(
    parser: argparse.ArgumentParser, command: Command, argv: Sequence[str]
) -> list[str]:
    fields = setting_paths(command.schema)
    for name, part in PARTS.items() if command.schema is config.TrainConfig else ():
        fields |= setting_paths(part, f"{table_name(name)}.")
    if command.operand:
        text, name = fields.pop(command.operand).description, command.usage.split()[0]
        parser.add_argument("arguments", nargs="+", metavar=name, help=text)
    else:
        text = "Settings; flags win."
        parser.add_argument("arguments", nargs="?", metavar="CONFIG.toml", help=text)
    for path, field in fields.items():
        parser.add_argument(flag(path), dest=path, default=argparse.SUPPRESS, **_options(field))
    _add_users_flags(parser, argv, known := list(map(flag, fields)))
    return known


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
    text = f"{field.description or ''}{f' Default: {field.default}.' * shown}".replace("%", "%%")
    origin, arguments = get_origin(field.annotation), get_args(field.annotation)
    if field.annotation in (bool, bool | None):
        return {"help": text, "action": argparse.BooleanOptionalAction}
    options = {"help": text, "metavar": "|".join(arguments) if origin is Literal else "X"}
    if origin is list:
        return options | {"nargs": "+", "action": "extend"}
    return options | ({"nargs": len(arguments)} if origin is tuple else {})

"""The command line: its commands, and how one is parsed and run."""

import argparse
import io
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from outrider import api, distributed
from outrider.algorithms.registry import METHOD_COMMANDS
from outrider.cli.flags import add_flags
from outrider.config import commands as schemas
from outrider.config.commands import Command
from outrider.config.foreign_names import translation
from outrider.config.training import TrainConfig
from outrider.config.values import setting_paths
from outrider.errors import InputError, did_you_mean, printable
from outrider.training.interrupts import Interrupted

WITH_MODEL = "[CONFIG.toml] --model M --data D"
COMMANDS = {
    "train": Command(api.train, TrainConfig, f"{WITH_MODEL} --out DIR"),
    "eval": Command(api.evaluate, schemas.EvalConfig, WITH_MODEL),
    "data": Command(api.inspect_data, schemas.DataConfig, "FILE ... [--out CLEAN.jsonl]", "data"),
    "grade": Command(api.grade, schemas.GradeConfig, "FILE ... [--out GRADED.jsonl]", "responses"),
    "compare": Command(api.compare, schemas.CompareConfig, "A [B]", "runs"),
    "report": Command(api.write_report, schemas.ReportConfig, "DIR ...", "runs"),
    "study": Command(api.run_study, schemas.StudyConfig, "STUDY.toml --out DIR", "study"),
    "export": Command(api.export, schemas.ExportConfig, "CHECKPOINT --out DIR", "checkpoint"),
    "check": Command(api.check, schemas.CheckConfig, "[CONFIG.toml] [--model M]"),
    **METHOD_COMMANDS,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and return its exit status."""

    def run() -> None:
        command, arguments, settings = parse(sys.argv[1:] if argv is None else argv)
        COMMANDS[command].run(*arguments, **settings)

    return distributed.exiting_with(exit_status(run))


def exit_status(work: Callable[[], Any]) -> int:
    """Do the work, and return 0, or the status for the bad input or the signal that ended it."""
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
            name,
            help=summary,
            description=summary,
            usage=usage,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name in argv[:1]:
            flags = add_flags(inner, command, argv)

    arguments, unknown = parser.parse_known_args(argv)
    # verl's NAME=VALUE would otherwise be taken for a file of settings.
    file = arguments.arguments
    is_assignment = isinstance(file, str) and "=" in file and not Path(file).exists()
    for argument in [file, *unknown] if is_assignment else unknown:
        name = argument.partition("=")[0]
        if advice := translation(name, setting_paths(COMMANDS[arguments.command].schema)):
            raise InputError(f"Unknown argument {name}. {advice}")
    if unknown:
        raise InputError(f"Unknown argument {unknown[0]}.{did_you_mean(unknown[0], flags)}")
    settings = vars(arguments)
    given = settings.pop("arguments")
    return settings.pop("command"), given if isinstance(given, list) else [given], settings

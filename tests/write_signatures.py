"""Writes src/outrider/signatures.py from the settings. Run it after a setting has changed."""

import subprocess
import sys
from functools import reduce
from operator import or_
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from outrider import api, signatures
from outrider.config.commands import EvalConfig
from outrider.config.training import TrainConfig

HEAD = '''"""The signatures of `train` and `evaluate` that editors show. api.py has their code.

`python tests/write_signatures.py` writes this file from the settings, so do not edit it. A default
of `...` marks a setting that is required, is a table, or depends on the day.
"""

# mypy: disable-error-code="assignment, empty-body"
# ruff: noqa: B006

import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from outrider.evaluation.evaluation import Evaluations
from outrider.runs.run import Run
from outrider.training.callbacks import Callback
'''
FIRST = ("model", "tokenizer", "data", "eval_data", "reward", "method", "out")
OBJECTS = ("model", "tokenizer", "reference", "method", "lora")
"""The settings that take objects which their schema never sees."""
COMMANDS = {
    "train": (
        TrainConfig,
        "callbacks: Sequence[Callback] = (), ",
        "**parts: dict[str, Any],",
        "Run",
    ),
    "evaluate": (EvalConfig, "", "", "Evaluations"),
}


def accepted(kind):
    """The type of what a user may pass, which is wider than the type of the checked value."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return accepted(arguments[0])
    if origin in (Union, UnionType):
        return reduce(or_, map(accepted, arguments))
    if origin is list:
        inner = accepted(arguments[0])
        return Any if inner is Any else inner | list[inner]
    if origin is tuple:
        return tuple[tuple(map(accepted, arguments))]
    if origin is dict or (origin is not Literal and issubclass(kind, BaseModel)):
        return dict[str, Any]
    return str | Path if kind is Path else kind


def written(kind):
    if get_origin(kind) in (Union, UnionType):
        return " | ".join(map(written, get_args(kind)))
    text = repr(kind).removeprefix("<class '").removesuffix("'>")
    return "None" if kind is NoneType else text.replace("typing.", "").replace("pathlib.", "")


def parameters(schema):
    """Each keyword's type, as text, and its default."""
    found = {"tokenizer": ("Any", None)}
    for name, field in schema.model_fields.items():
        shown = not (field.is_required() or field.default_factory)
        default = field.default if shown and not isinstance(field.default, BaseModel) else ...
        found[name] = "Any" if name in OBJECTS else written(accepted(field.annotation)), default
    return {name: found[name] for name in (*FIRST, *sorted(found)) if name in found}


if __name__ == "__main__":
    text = HEAD
    for name, (schema, positional, rest, result) in COMMANDS.items():
        keywords = "".join(
            f"{key}: {kind} = {'...' if default is ... else repr(default)},"
            for key, (kind, default) in parameters(schema).items()
        )
        text += f"\n\ndef {name}(config: str | Path | None = None, /, {positional}*, {keywords}"
        text += f'{rest}) -> {result}:\n    """{getattr(api, name).__doc__}"""\n'
    Path(signatures.__file__).write_text(text)
    subprocess.run([sys.executable, "-m", "ruff", "format", signatures.__file__], check=True)

"""The one error that users are meant to see without a traceback."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """A model, file or setting that cannot be used. The message names the cause and the cure."""


class Diverged(InputError, FloatingPointError):
    """The weights have become unusable, and must not be saved."""


class NoVerdicts(InputError):
    """Something needs to know which responses are correct, and the rewards do not say."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    matches = get_close_matches(name, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def printable(text: str) -> str:
    """Without the control characters by which text could drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda c: ascii(c[0])[1:-1], text)

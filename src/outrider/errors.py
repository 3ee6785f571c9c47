"""The errors that users see without a traceback, and helpers for their messages."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """A model, file or setting cannot be used. The message names the cause and the fix."""


class Diverged(InputError, FloatingPointError):
    """Training has diverged: the weights are unusable, and must not be saved."""


class NoVerdicts(InputError):
    """A feature needs to know which responses are correct, but the rewards do not say."""


class EndEpisode(Exception):
    """A tool or an environment raises this to end the episode, which is then graded as it is."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name, or "" if none is close."""
    matches = get_close_matches(name, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its type's name if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def printable(text: str) -> str:
    """Escape the control characters with which untrusted text could drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda c: ascii(c[0])[1:-1], text)

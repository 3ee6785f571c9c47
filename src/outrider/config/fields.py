"""The base class of all settings, and the types of their values."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
)


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _is_row(value: Any) -> bool:
    """Whether the value is one row of data. A DatasetDict is a dict too, but has column_names."""
    return isinstance(value, dict) and not hasattr(value, "column_names")


def _as_list(value: Any) -> list[Any]:
    """Wrap a single source or function in a list. A list of rows counts as a single source."""
    several = isinstance(value, list | tuple) and not (value and _is_row(value[0]))
    return [_as_text(item) for item in (value if several else [value])]


def _in_pairs(turns: list[str]) -> list[str]:
    if len(turns) % 2:
        raise ValueError("each question needs a reply")
    return turns


def _from_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _server_url(text: str) -> str:
    url = urlsplit(text)
    if url.username or url.password or url.query:
        raise ValueError(
            "it is stored with the results, so it takes no key or query. Put the key in "
            + USUAL_KEY_VARIABLE
        )
    if url.scheme not in ("http", "https"):
        raise ValueError("it must begin with http:// or https://")
    return text


def _variable_name(name: str) -> str:
    if name != USUAL_KEY_VARIABLE and name not in os.environ:
        raise ValueError("no such environment variable is set. Give its name, and not the key")
    return name


USUAL_KEY_VARIABLE = "OPENAI_API_KEY"
LARGEST_INTEGER = 2**63 - 1
"""The largest integer in TOML, the format in which a run's settings are stored."""
MOST_ROLLOUTS = 1 << 22
"""The maximum number of rollouts in one step."""
Count = Annotated[int, Field(gt=0, le=1 << 16)]
"""A number of rollouts for one problem, or of epochs, rounds or seeds."""
Workers = Annotated[int, Field(gt=0, le=4096)]
Length = Annotated[int, Field(gt=0, le=1 << 24)]
"""The length of one sequence, in tokens."""
Seconds = Annotated[float, Field(gt=0, le=1e7)]
Megabytes = Annotated[int, Field(gt=0, le=1 << 24)]
ServerUrl = Annotated[str, AfterValidator(_server_url)]
BUILT_IN_REWARDS = ("auto", "math", "choice", "text", "code", "countdown")
AnswerForm = Literal["letter", "text", "index-from-0", "index-from-1", "any", "all", "ordered"]
ONE_OR_MORE = BeforeValidator(_as_list)
Location = Annotated[str, BeforeValidator(_as_text)]
"""A path, or a name on the Hub."""
JsonTable = Annotated[dict[str, Any], BeforeValidator(_from_json)]
VariableName = Annotated[str, AfterValidator(_variable_name)]
OneOrMore = Annotated[list[Any], ONE_OR_MORE]
Sources = Annotated[OneOrMore, Field(min_length=1)]
Turns = Annotated[list[str], AfterValidator(_in_pairs)]
Texts = Annotated[list[Annotated[str, Field(min_length=1)]], ONE_OR_MORE]
TopP = Annotated[float, Field(gt=0, le=1)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    """A group of settings, which cannot be changed once it is made.

    A field's docstring is its help text. The first line of a class's docstring is the heading
    under which --help lists its fields.
    """

    may_change: ClassVar[set[str]] = set()
    """The fields of this class that a resume may change."""

    model_config = ConfigDict(
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        defer_build=True,
        frozen=True,
    )

    @field_validator("*")
    @classmethod
    def _fits_in_toml(cls, value: Any) -> Any:
        if isinstance(value, int) and abs(value) > LARGEST_INTEGER:
            raise ValueError(f"the limit is {LARGEST_INTEGER}")
        return value


class Record(BaseModel):
    """The base class of stored data with a fixed set of fields. Unlike settings, it is mutable."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

"""The kinds of value that a math answer can be."""

from dataclasses import dataclass
from typing import Any

from outrider.rewards.units import Unit


@dataclass(frozen=True)
class Quantity:
    """A number, an expression or a matrix, with its unit if it has one."""

    value: Any
    unit: Unit | None = None
    rounded: Any = None
    """The decimal that was given beside the exact value, as in π ≈ 3.14."""


@dataclass(frozen=True)
class Clock:
    """A time of day, in minutes after midnight."""

    minutes: int


@dataclass(frozen=True)
class Ratio:
    """Terms between colons. `clock` means that they could also be a time, as 4:20 could."""

    terms: tuple[Any, ...]
    clock: bool


@dataclass(frozen=True)
class Bracketed:
    """A tuple or an interval. Its order and its brackets count."""

    brackets: str
    items: tuple["Value", ...]


@dataclass(frozen=True)
class Listing:
    """Several values. `joint` is what joins them: a comma, a semicolon, "and", "or", or "set"."""

    items: tuple["Value", ...]
    joint: str


@dataclass(frozen=True)
class Named:
    """A value with a name, as in x = 5 or width: 3 m. `symbol` is the name as a variable."""

    name: str
    value: "Value"
    symbol: Any = None


@dataclass(frozen=True)
class Relation:
    """An equation or a chain of inequalities, which never has > or ≥ among its `signs`."""

    sides: tuple[Any, ...]
    signs: tuple[str, ...]


@dataclass(frozen=True)
class Region:
    """A SymPy set of real numbers, and the variable that is said to lie in it, if any."""

    points: Any
    variable: Any = None


@dataclass(frozen=True)
class Text:
    """Words, with the values that stand between them. Whatever is not understood is kept here."""

    pieces: tuple["str | Value", ...]


Value = Quantity | Clock | Ratio | Bracketed | Listing | Named | Relation | Region | Text

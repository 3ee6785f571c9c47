"""Intervals, inequalities and sets as the real numbers that they describe."""

from typing import Any

import sympy

from outrider.rewards.math_values import (
    Bracketed,
    Listing,
    Named,
    Quantity,
    Region,
    Relation,
    Value,
)

LINE = sympy.Interval(-sympy.oo, sympy.oo)


def as_region(value: Value) -> Region | None:
    """Return the set of real numbers that a value describes, or None if it describes none."""
    match value:
        case Region():
            return value
        case Bracketed(brackets, (Quantity(low, None), Quantity(high, None))):
            return _interval(low, high, brackets[0] == "(", brackets[1] == ")")
        case Named(_, Quantity(point, None), symbol) if symbol is not None and point.is_real:
            return Region(sympy.FiniteSet(point), symbol)
        case Relation(sides, signs) if "=" not in signs:
            return _solutions(sides, signs)
        case Listing(items, "set"):
            points = [each.value for each in items if isinstance(each, Quantity) and not each.unit]
            real = len(points) == len(items) and all(point.is_real for point in points)
            return Region(sympy.FiniteSet(*points)) if real else None
        case Listing(items, joint) if any(isinstance(each, Relation | Region) for each in items):
            return joined(items, joint)
    return None


def joined(items: tuple[Value, ...], joint: str) -> Region | None:
    """Return the union or intersection of regions. A comma means "or" if they share no point."""
    regions = [region for item in items if (region := as_region(item))]
    variables = {region.variable for region in regions} - {None}
    if len(regions) < len(items) or len(variables) > 1 or joint == ";":
        return None
    sets = [region.points for region in regions]
    points = sympy.EmptySet if joint == "or" else sympy.Intersection(*sets)
    if points is sympy.EmptySet:
        if joint == "and":
            return None
        points = sympy.Union(*sets)
    return Region(points, next(iter(variables), None))


def _interval(low: Any, high: Any, low_open: bool, high_open: bool) -> Region | None:
    if low.is_Matrix or high.is_Matrix or not (low.is_extended_real and high.is_extended_real):
        return None
    closed_at_infinity = (low.is_infinite and not low_open) or (high.is_infinite and not high_open)
    if closed_at_infinity or (high - low).is_extended_nonpositive or low == high:
        return None
    return Region(sympy.Interval(low, high, low_open, high_open))


def _solutions(sides: tuple[Any, ...], signs: tuple[str, ...]) -> Region | None:
    """Read an inequality that is already solved for its variable."""
    if signs == ("≠",):
        variable, point = sides
        solved = variable.is_Symbol and point.is_number and point.is_real
        return Region(LINE - sympy.FiniteSet(point), variable) if solved else None
    if len(sides) == 2 and sides[0].is_Symbol != sides[1].is_Symbol:
        if sides[0].is_Symbol:
            sides, signs = (-sympy.oo, *sides), ("<", *signs)
        else:
            sides, signs = (*sides, sympy.oo), (*signs, "<")
    if len(sides) != 3 or "≠" in signs:
        return None
    low, variable, high = sides
    if not variable.is_Symbol or low.has(variable) or high.has(variable):
        return None
    region = _interval(low, high, signs[0] == "<", signs[1] == "<")
    return region and Region(region.points, variable)

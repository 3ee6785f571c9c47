"""Whether two math answers are equal. docs/math.md states the rules. It runs only in a worker."""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy

from outrider.rewards.math_reading import read
from outrider.rewards.math_tokens import Token, spelled, split, tokenize
from outrider.rewards.math_values import (
    Bracketed,
    Clock,
    Listing,
    Named,
    Quantity,
    Ratio,
    Region,
    Relation,
    Text,
    Value,
)
from outrider.rewards.notation import number_class, tidy, tolerance
from outrider.rewards.numeric import constant_ratio, same_expression
from outrider.rewards.regions import as_region
from outrider.rewards.units import PERCENT

RADIANS = (("radian", 1),)
LETTER_UNIT = re.compile(r"(?:[a-zA-Z] ?= ?)?-?[\d.,]+ ?[a-zA-Z](?:[ /a-zA-Z]|\^\{?[23]\}?)*")


def equivalent(reference: str, answer: str) -> bool:
    """Return whether two answers are equal, with everything in both accounted for."""
    if [t.text for t in tokenize(reference)] == [t.text for t in tokenize(answer)]:
        return True
    expected, given = _value(reference), _value(answer)
    allowed = tolerance(tidy(reference))
    match expected, given:
        case Quantity(a), Quantity(b, unit) if allowed and not b.is_Matrix and b.is_number:
            candidates = [b, b / 100] if unit == PERCENT else [b]
            return any(abs(a - each) <= sympy.Rational(allowed) for each in candidates)
        case Quantity(), Listing(items, "," | "or") if _restated(answer, items):
            if all(same(expected, item) for item in items):
                return True
    references = dict.fromkeys([expected, _reread(reference, given)])
    answers = dict.fromkeys([given, _reread(answer, expected)])
    return any(same(a, b) for a in references for b in answers)


def error_class(answer: str) -> str | None:
    """Return a form that equal numbers or expressions share, or None for any other answer.

    It depends on one answer alone, so grouping answers takes linear time and no pairwise
    comparison.
    """
    given = _value(answer)
    while isinstance(given, Named):
        given = given.value
    if not isinstance(given, Quantity) or given.value.is_Matrix:
        return None
    value = given.value
    if value.is_number and value.is_real:
        return number_class(Fraction(str(value if value.is_Rational else value.evalf(30))))
    return str(value.expand())


@lru_cache(maxsize=1024)
def _value(text: str) -> Value:
    return read(tokenize(text))


def _restated(answer: str, items: tuple[Value, ...]) -> bool:
    """Return whether a list could be one number in several notations, as `1/2 or 0.5` is."""
    spellings = set(map(spelled, split(tokenize(answer), [",", "or"])[0]))
    return len(spellings) == len(items) and all(isinstance(item, Quantity) for item in items)


def _reread(text: str, other: Value) -> Value:
    """Return an answer's value. One that can be read in two ways takes the other answer's kind."""
    value = _value(text)
    if isinstance(other, Listing) and not isinstance(value, Listing):
        return read(tokenize(text, thousands=False))  # 100,200 is two numbers
    other = other.value if isinstance(other, Named) else other
    if not isinstance(other, Quantity):
        return value
    tokens = tokenize(text)
    if other.unit and LETTER_UNIT.fullmatch(tidy(text)):  # 14 m is a length
        return read([each._replace(upright=each.kind in ("letter", "word")) for each in tokens])
    if other.value.has(sympy.E) and re.fullmatch(r"-?\d+e-\d", tidy(text)):  # 2e-1 is not 0.2
        return _value(text.replace("e", " e"))
    if other.value.free_symbols and not other.unit:  # 2mg is a product
        return read([letter for each in tokens for letter in _as_letters(each)])
    return value


def _as_letters(token: Token) -> list[Token]:
    is_product = token.kind == "word" and len(token.text) == 2 and not token.upright
    return [Token("letter", each) for each in token.text] if is_product else [token]


def same(expected: Value, given: Value) -> bool:
    """Return whether two values are equal."""
    if _describes_region(expected) or _describes_region(given):
        regions = as_region(expected), as_region(given)
        if regions[0] and regions[1]:
            return _same_region(regions[0], regions[1])
    match expected, given:
        case Quantity(), Quantity():
            return _same_quantity(expected, given)
        case Listing(), Listing():
            return _same_listing(expected, given)
        case Named(), Named():
            return _same_name(expected.name, given.name) and same(expected.value, given.value)
        case Bracketed(), Bracketed():
            return expected.brackets == given.brackets and _in_order(expected.items, given.items)
        case Relation(), Relation():
            return _same_relation(expected, given)
        case Ratio(a), Ratio(b) if len(a) == len(b):
            if expected.clock or given.clock or 0 in (a[0], b[0]):
                return all(map(same_expression, a, b))
            factor = b[0] / a[0]
            scaled = [term * factor for term in a]
            return bool(factor.is_positive) and all(map(same_expression, scaled, b))
        case Text(), Text():
            return _in_order(expected.pieces, given.pieces)
        case Quantity(), Text((Quantity() as amount, "increase" | "gain" | "profit" | "more")):
            return same(expected, amount)  # the word says only that the number is positive
        case Clock(), Clock():
            return expected == given
    across = _across_kinds(expected, given, same)
    return across or _across_kinds(given, expected, lambda a, b: same(b, a))


def _across_kinds(one: Value, other: Value, equal: Callable[[Value, Value], bool]) -> bool:
    """Compare values of two kinds that can say the same thing, such as 4:9 and 4/9."""
    match one, other:
        case Named(_, Quantity(value, None), symbol), Relation(_, ("=",)):
            # With one variable, the equation would be the problem and not its solution.
            is_curve = symbol is not None and value.free_symbols
            return bool(is_curve) and equal(Relation((symbol, value), ("=",)), other)
        case Named(_, value), _:
            return equal(value, other)
        case Listing((item,), "set"), Quantity() | Named():
            return equal(item, other)
        case Ratio((top, bottom), clock), Quantity(_, None):
            is_ratio = bottom != 0 and not (clock and (bottom < 10 or sympy.gcd(top, bottom) > 1))
            return is_ratio and equal(Quantity(top / bottom), other)
        case Ratio((hour, minute), True), Clock(minutes):
            return bool((hour > 12 or hour == 0) and 60 * hour + minute == minutes)
        case Quantity(matrix, None), Bracketed("()", items) if matrix.is_Matrix:
            return 1 in matrix.shape and _in_order(list(map(Quantity, matrix)), items)
        case Listing(items, "," | "and"), Bracketed("()"):
            named = {item.name: item.value for item in items if isinstance(item, Named)}
            if len(named) == len(items) and "".join(sorted(named)) in ("xy", "xyz", "ab", "abc"):
                return equal(Bracketed("()", tuple(named[name] for name in sorted(named))), other)
    return False


def _same_quantity(expected: Quantity, given: Quantity) -> bool:
    pairs = [(expected.value, given.value)]
    if expected.rounded is not None:
        pairs.append((expected.rounded, given.value))
    if given.rounded is not None and not given.rounded.is_Integer:
        pairs.append((expected.value, given.rounded))
    unit, given_unit = expected.unit, given.unit
    if unit and given_unit:
        labels_differ = unit.label and given_unit.label and unit.label != given_unit.label
        if unit.base != given_unit.base or labels_differ:
            return False
        size = given_unit.size / unit.size
        factor = _exact(size) if unit.base == RADIANS else sympy.Rational(size)
        pairs = [(a, b * factor) for a, b in pairs]
    elif PERCENT in (unit, given_unit):
        pairs += [(a / 100, b) if unit else (a, b / 100) for a, b in pairs]
    elif measure := unit or given_unit:
        bare = given.value if unit else expected.value
        if measure.base == RADIANS and bare.has(sympy.pi):  # 30° is π/6
            size = _exact(measure.size)
            pairs += [(a * size, b) if unit else (a, b * size) for a, b in pairs]
    return any(same_expression(a, b) for a, b in pairs)


def _exact(angle: Fraction) -> Any:
    """Return a ratio of two angles' sizes. pint's π is a decimal, and is made exact again."""
    for power in 0, 1, -1:
        multiple = (sympy.Rational(angle) / sympy.pi**power).evalf(60)
        simple = Fraction(str(multiple)).limit_denominator(10**9)
        if abs(multiple - sympy.Rational(simple)) < 1e-40:
            return sympy.Rational(simple) * sympy.pi**power
    return sympy.Rational(angle)


def _same_name(a: str, b: str) -> bool:
    """Return whether two names agree. v agrees with v(t), x with x₁, and y with f(x)."""
    short, long = sorted((a, b), key=len)
    extended = re.fullmatch(rf"{re.escape(short)} (?:\( [a-z](?: , [a-z])* \)|_ \d)", long)
    return a == b or bool(extended) or (short, long) == ("y", "f ( x )")


def _in_order(expected: Sequence[Any], given: Sequence[Any]) -> bool:
    return len(expected) == len(given) and all(
        a == b if isinstance(a, str) or isinstance(b, str) else same(a, b)
        for a, b in zip(expected, given, strict=True)
    )


def _in_any_order(
    expected: Sequence[Any], given: Sequence[Any], equal: Callable[..., bool]
) -> bool:
    left = list(given)
    for item in expected:
        found = next((index for index, each in enumerate(left) if equal(item, each)), None)
        if found is None:
            return False
        del left[found]
    return not left


def _same_listing(expected: Listing, given: Listing) -> bool:
    joints, items = {expected.joint, given.joint}, expected.items + given.items
    labelled = _labelled(expected), _labelled(given)
    conditions = any(isinstance(item, Relation | Text) for item in items) or any(labelled)
    if joints == {"and", "or"} and conditions:
        return False
    if "or" in joints and any(labelled) and joints != {"or"}:
        return False
    blanks = expected.joint == ";" and not all(labelled)
    words = "set" not in joints and any(isinstance(i, Text) and len(i.pieces) == 1 for i in items)
    if blanks or words or labelled[0] != labelled[1]:
        return _in_order(expected.items, given.items)
    return _in_any_order(expected.items, given.items, same)


def _labelled(listing: Listing) -> bool:
    """Return whether the items differ in their names or units, and so are not interchangeable."""

    def label(item: Value) -> object:
        if isinstance(item, Named):
            return re.sub(r" _ \d$", "", item.name)
        return item.unit if isinstance(item, Quantity) else None

    return len(set(map(label, listing.items)) - {None}) > 1


def _same_relation(expected: Relation, given: Relation) -> bool:
    if expected.signs != given.signs:
        return False
    if all(map(same_expression, expected.sides, given.sides)):
        return True
    if len(expected.sides) > 2 or any(side.is_Matrix for side in expected.sides + given.sides):
        return False
    a, b = (relation.sides[0] - relation.sides[1] for relation in (expected, given))
    if as_region(expected) and len(a.free_symbols) == 1:
        return False  # an inequality that is not yet solved does not pass for its solution
    ratio = constant_ratio(a, b)
    return ratio is not None and (expected.signs[0] in "=≠" or bool(ratio.is_positive))


def _describes_region(value: Value) -> bool:
    items = value.items if isinstance(value, Listing) else (value,)
    return any(isinstance(item, Region | Relation) for item in items)


def _same_region(expected: Region, given: Region) -> bool:
    if len({expected.variable, given.variable} - {None}) > 1:
        return False
    return _same_set(expected.points, given.points)


def _same_set(a: Any, b: Any) -> bool:
    if isinstance(a, sympy.Interval) and isinstance(b, sympy.Interval):
        return a.args[2:] == b.args[2:] and all(map(same_expression, a.args[:2], b.args[:2]))
    if isinstance(a, sympy.FiniteSet) and isinstance(b, sympy.FiniteSet):
        return _in_any_order(a.args, b.args, same_expression)
    if isinstance(a, sympy.Union) and isinstance(b, sympy.Union):
        return _in_any_order(a.args, b.args, _same_set)
    return bool(a == b)

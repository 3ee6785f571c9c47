"""Whether two SymPy expressions are equal: exactly if they are rational, and else by evaluation."""

import random
from collections.abc import Iterator
from typing import Any

import sympy

DIGITS = 80
NEGLIGIBLE = sympy.Float("1e-60")
"""A sum is zero if it is this small beside its largest term."""
RANGES = [(0.1, 0.9), (1, 3), (3, 12)] * 2 + [(20, 150), (500, 3000)]


def same_expression(a: Any, b: Any) -> bool:
    """Return whether two expressions or matrices are equal wherever both are defined."""
    if a.is_Matrix or b.is_Matrix:
        shapes_agree = a.is_Matrix and b.is_Matrix and a.shape == b.shape
        return bool(shapes_agree) and all(map(same_expression, a, b))
    if a == b:
        return True
    if a.has(sympy.oo, -sympy.oo) or b.has(sympy.oo, -sympy.oo):
        return False
    difference = a - b
    if difference.is_Rational:
        return bool(difference == 0)
    if not difference.free_symbols:
        return _vanishes(difference, {})
    # Roots and logarithms are compared where they are real, so log xy equals log x + log y.
    everywhere = difference.has(sympy.I, sympy.Abs)
    real, agreed = 0, 0
    for point in _points(a.free_symbols | b.free_symbols):
        values = [_at(side, point) for side in (a, b)]
        if not all(value.is_finite for value in values):
            continue
        if everywhere or all(value.is_real for value in values):
            if not _vanishes(difference, point):
                return False
            real += 1
        else:
            agreed += _vanishes(difference, point)
    return real > 1 or agreed >= len(RANGES)


def constant_ratio(a: Any, b: Any) -> Any:
    """Return the non-zero number that `b` is multiplied by to give `a`, or None."""
    if a.is_Matrix or b.is_Matrix or not a.free_symbols or a.free_symbols != b.free_symbols:
        return None
    ratio = sympy.cancel(a / b)
    return ratio if ratio.is_number and ratio.is_finite and ratio != 0 else None


def _points(symbols: set[Any]) -> Iterator[dict[Any, Any]]:
    """Yield the same points each time: positive, then negative, then with mixed signs."""
    chance = random.Random(0)
    for signs in (1,), (-1,), (1, -1):
        for low, high in RANGES:
            yield {
                symbol: sympy.Float(chance.uniform(low, high) * chance.choice(signs), DIGITS)
                for symbol in sorted(symbols, key=str)
            }


def _at(value: Any, point: dict[Any, Any]) -> Any:
    return value.xreplace(point).evalf(DIGITS)


def _vanishes(difference: Any, point: dict[Any, Any]) -> bool:
    terms = [_at(term, point) for term in sympy.Add.make_args(difference)]
    total: Any = sum(terms)
    sizes = [abs(each).evalf(DIGITS) for each in (total, *terms)]
    if not all(size.is_Number and size.is_finite for size in sizes):
        return False
    return bool(sizes[0] <= NEGLIGIBLE * max(sizes[1:]))

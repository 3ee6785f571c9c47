"""Symbolic comparison of answers, by math-verify with stricter rules. It runs only in a worker."""

import logging
import re
from collections import Counter
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from outrider.rewards.notation import number_class

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timer is off

BASE = re.compile(r"(?<=\d)_\{?(\d+)")
SCIENTIFIC = re.compile(r"^(-?\d+(?:\.\d+)?)[eE]([-+]?\d+)$")
REPEATING = re.compile(r"(\d*)\.(\d*)\\overline\{(\d+)\}")


def equivalent(reference: str, answer: str) -> bool:
    """Return whether two LaTeX answers are mathematically equal."""
    bases = BASE.findall(reference), BASE.findall(answer)
    if all(bases) and bases[0] != bases[1]:
        return False
    expected, given = _parse(reference), _parse(answer)
    if expected is None or given is None or not _comparable(expected, given):
        return False
    return not _differ_numerically(expected, given) and verify(
        expected, given, float_rounding=15, allow_set_relation_comp=True, timeout_seconds=None
    )


def error_class(answer: str) -> str | None:
    """Return a canonical form that equal answers share, or None if the answer does not parse.

    It depends on one answer alone, so grouping answers takes linear time and no pairwise
    comparison.
    """
    given = _parse(answer)
    if not isinstance(given, sympy.Expr) or given.is_Matrix:
        return None if given is None else str(given)
    value = given.doit()
    if value.is_number and value.is_real:
        return number_class(Fraction(str(value if value.is_Rational else value.evalf(30))))
    return str(value.expand())


@lru_cache(maxsize=1024)
def _parse(text: str) -> Any:
    text = SCIENTIFIC.sub(r"\1\\times 10^{\2}", text)
    boxed = f"\\boxed{{{REPEATING.sub(_as_fraction, text)}}}"
    parsed = parse(boxed, [LatexExtractionConfig()], "no_fallback", parsing_timeout=None)
    return parsed[0] if parsed else None


def _as_fraction(match: re.Match[str]) -> str:
    integer, fixed, period = match.groups()
    numerator = int(integer + fixed + period) - int(integer + fixed or 0)
    return f"\\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _comparable(expected: Any, given: Any) -> bool:
    """Rule out the pairs that math-verify would wrongly accept because of how it reads them."""
    # math-verify reads any equation as its right side, so x² − 5x + 6 = 0 would pass for 0.
    if isinstance(given, sympy.Eq) and isinstance(expected, sympy.Expr):
        if given.lhs.free_symbols:
            return given.lhs.is_Symbol or given.lhs.is_Function
        return bool(abs(sympy.N(given.lhs - given.rhs)) < 1e-9)  # a calculation must be true
    # It also reads a list as a set. A root that the reference lists twice counts twice.
    listed = [getattr(each, "_unsorted_args", ()) for each in (expected, given)]
    if len(set(listed[0])) < len(listed[0]):
        return Counter(map(sympy.simplify, listed[0])) == Counter(map(sympy.simplify, listed[1]))
    return True


def _differ_numerically(expected: Any, given: Any) -> bool:
    """Return whether two numbers differ by more than a relative tolerance.

    math-verify's tolerance is absolute, so all tiny numbers would pass for one another.
    """
    if not all(isinstance(x, sympy.Expr) and x.is_number for x in (expected, given)):
        return False
    if expected.has(sympy.UnevaluatedExpr) or given.has(sympy.UnevaluatedExpr):  # a percentage
        return False
    a, b = expected.evalf(30), given.evalf(30)
    return bool(a.is_finite and b.is_finite and a != 0 and abs(a - b) > 1e-12 * abs(a))

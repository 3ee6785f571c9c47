"""The check of TinyZero's Countdown: one expression that uses each number once."""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Sequence
from fractions import Fraction

from outrider.types import Verdict

LONGEST = 400
OPERATIONS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}
REWRITES = [
    (r"\\left|\\right|\\[,;! ()\[\]]|[$`]", " "),
    (r"\\times|\\cdot|[×·]", "*"),
    (r"\\div|÷", "/"),
    (r"[−–]", "-"),
    (r"\[", "("),
    (r"\]", ")"),
    (r"\s+", " "),
]
FRACTION = re.compile(r"\\[dt]?frac ?\{([^{}]*)\} ?\{([^{}]*)\}")


def verify_equation(numbers: Sequence[int], target: int, answer: str) -> Verdict:
    """Return the verdict on an answer such as `(3 + 4) * 2`, which may end in `= 14`."""
    if len(answer) > LONGEST:
        return Verdict("wrong", "too long")
    for pattern, replacement in REWRITES:
        answer = re.sub(pattern, replacement, answer)
    while FRACTION.search(answer):
        answer = FRACTION.sub(r"((\1)/(\2))", answer)
    sides = [side.strip() for side in answer.strip().removesuffix(".").split("=")]
    if len(sides) == 2 and str(target) in sides:
        sides.remove(str(target))
    if len(sides) != 1 or not re.fullmatch(r"[0-9+\-*/() ]+", sides[0]):
        return Verdict("wrong", "not an expression")
    if sorted(map(int, re.findall(r"\d+", sides[0]))) != sorted(map(abs, numbers)):
        return Verdict("wrong", "other numbers")
    try:
        with warnings.catch_warnings(action="ignore"):
            value = _value(ast.parse(sides[0], mode="eval").body)
    except (SyntaxError, KeyError, ZeroDivisionError, RecursionError, MemoryError):
        return Verdict("wrong", "not an expression")
    return Verdict("correct") if value == target else Verdict("wrong", f"made {value}")


def _value(node: ast.expr) -> Fraction:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return Fraction(node.value)
    if isinstance(node, ast.UnaryOp):
        return OPERATIONS[type(node.op)](_value(node.operand))
    if isinstance(node, ast.BinOp):
        return OPERATIONS[type(node.op)](_value(node.left), _value(node.right))
    raise SyntaxError

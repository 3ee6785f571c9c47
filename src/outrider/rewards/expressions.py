"""A parser from tokens to a SymPy expression or matrix. It reads every token, or it refuses."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import sympy

from outrider.rewards.math_tokens import (
    CLOSES,
    FUNCTIONS,
    OPENS,
    Token,
    Tokens,
    mark,
    spelled,
    split,
)

CONSTANTS = {"e": sympy.E, "i": sympy.I, "\\pi": sympy.pi, "∞": sympy.oo}
BRACKETS = {"(": ")", "[": "]", "{": "}"}
FENCES = {
    "|": ("|", sympy.Abs),
    "\\lfloor": ("\\rfloor", sympy.floor),
    "\\lceil": ("\\rceil", sympy.ceiling),
}
ACCENTS = {"\\bar", "\\hat", "\\vec", "\\tilde", "\\dot"}
FUNCTION = re.compile(rf"\\(?:{FUNCTIONS})")
STARTS = {*CONSTANTS, *BRACKETS, *FENCES, *ACCENTS, "\\frac", "\\sqrt", "\\binom", "\\begin"}
MIXED = re.compile(
    r"(\d+) (?:\\frac (?:(\d)(\d)|(?:\{ )?(\d+)(?: \})? (?:\{ )?(\d+)(?: \})?)|(\d+) / (\d+))"
)
REPEATING = re.compile(r"(\d*)\.(\d*)\\overline\s*\{(\d+)\}")


class Unreadable(Exception):
    """The tokens are not a value of the kind that was asked for."""


def expression(tokens: Tokens) -> Any:
    """Return the expression or matrix that the tokens spell, or raise `Unreadable`."""
    parser = _Parser(tokens)
    try:
        value = parser.sum()
    except (TypeError, ValueError, AttributeError, NotImplementedError) as error:
        raise Unreadable from error  # as for the sum of a matrix and a number
    if parser.rest or value.has(sympy.nan, sympy.zoo, sympy.AccumBounds):
        raise Unreadable
    return value


def _number(text: str) -> Any:
    if repeating := REPEATING.fullmatch(text):
        whole, fixed, period = repeating.groups()
        top = int(whole + fixed + period) - int(whole + fixed or 0)
        return sympy.Rational(top, int("9" * len(period) + "0" * len(fixed)))
    return sympy.Rational(*Fraction(text).as_integer_ratio())


class _Parser:
    """Recursive descent over `rest`, the tokens that are not yet read."""

    def __init__(self, tokens: Tokens) -> None:
        self.rest = list(tokens)
        self.closers: list[str] = []
        self.functions = 0

    @property
    def next(self) -> str:
        return self.rest[0].text if self.rest else ""

    def pop(self) -> Token:
        if not self.rest:
            raise Unreadable
        return self.rest.pop(0)

    def take(self, text: str) -> bool:
        return self.next == text and bool(self.pop())

    def until(self, closer: str) -> Any:
        self.closers.append(closer)
        value = self.sum()
        if not self.take(self.closers.pop()):
            raise Unreadable
        return value

    def sum(self) -> Any:
        value = self.product()
        while self.next in ("+", "-"):
            value += self.product()
        return value

    def signed(self, read: Callable[[], Any]) -> Any:
        if self.next in ("+", "-"):
            return -self.signed(read) if self.pop().text == "-" else self.signed(read)
        return read()

    def product(self) -> Any:
        value = self.signed(self.mixed_number)
        while True:
            if self.take("*"):
                value *= self.signed(self.mixed_number)
            elif self.take("/"):
                value /= self.signed(self.power)
            elif self.factor_follows():
                value *= self.power()
            else:
                return value

    def factor_follows(self) -> bool:
        if not self.rest or self.closers[-1:] == [self.next]:
            return False
        named = self.rest[0].kind in ("letter", "word")
        return named or self.next in STARTS or bool(FUNCTION.fullmatch(self.next))

    def mixed_number(self) -> Any:
        for length in range(min(8, len(self.rest)), 2, -1):
            text = " ".join(token.text for token in self.rest[:length])
            if (found := MIXED.fullmatch(text)) and text.count("{") == text.count("}"):
                whole, top, bottom = (int(each) for each in found.groups() if each)
                del self.rest[:length]
                if top >= bottom or self.next == "^":
                    raise Unreadable  # it may be a sum or a product
                return whole + sympy.Rational(top, bottom)
        return self.power()

    def power(self) -> Any:
        value = self.atom()
        while True:
            if self.take("!"):
                value = sympy.factorial2(value) if self.take("!") else sympy.factorial(value)
            elif self.take("^"):
                value **= self.signed(self.atom)
                if self.next == "^":
                    raise Unreadable
            elif self.functions and self.take("°"):
                value *= sympy.pi / 180
            else:
                return value

    def argument(self) -> Any:
        """Read a command's argument. Without braces that is one digit, as in `\\frac12`."""
        if len(self.next) > 1 and self.next.isdigit():
            digits = self.pop().text
            self.rest[:0] = [Token("number", digits[0]), Token("number", digits[1:])]
        return self.atom()

    def group(self) -> Tokens:
        """Take one token, or all those in a pair of braces, without reading them."""
        taken = [self.pop()]
        while sum((each.text in OPENS) - (each.text in CLOSES) for each in taken) > 0:
            taken.append(self.pop())
        return taken[1:-1] if taken[0].text == "{" else taken

    def atom(self) -> Any:
        kind, text, upright, doubtful = self.pop()
        if kind == "number":
            return _number(text)
        if kind == "word":
            if (
                (len(text) > 3 and not doubtful)
                or not text.isascii()
                or (upright and not self.closers)
            ):
                raise Unreadable
            self.rest[:0] = [Token("letter", each) for each in text]
            return self.atom()
        if kind == "letter" or text in ACCENTS:
            return self.symbol(text + spelled(self.group()) if text in ACCENTS else text)
        if text in CONSTANTS:
            return CONSTANTS[text]
        if text in BRACKETS:
            return self.until(BRACKETS[text])
        if text in FENCES:
            return FENCES[text][1](self.until(FENCES[text][0]))
        if text == "\\frac":
            return self.argument() / self.argument()
        if text == "\\binom":
            return sympy.binomial(self.argument(), self.argument())
        if text == "\\sqrt":
            index = self.until("]") if self.take("[") else sympy.Integer(2)
            base = self.atom()
            odd = index.is_odd and base.is_negative
            return -sympy.root(-base, index) if odd else sympy.root(base, index)
        if text == "\\begin":
            return self.matrix()
        if FUNCTION.fullmatch(text):
            return self.function(text[1:])
        raise Unreadable

    def symbol(self, name: str) -> Any:
        if self.take("_"):
            name += f"_{{{spelled(self.group())}}}"
        while self.take("'"):
            name += "'"
        if re.fullmatch("f|[a-zA-Z]'+", name) and self.take("("):
            name += f"({self.until(')')})"
        return CONSTANTS[name] if name in CONSTANTS else sympy.Symbol(name, real=True)

    def function(self, name: str) -> Any:
        base = self.argument() if name == "log" and self.take("_") else 10
        exponent = self.signed(self.argument) if self.take("^") else 1
        self.functions += 1
        if self.next in ("(", "["):
            value = self.atom()
        else:
            braced = self.next == "{"
            value = self.signed(self.power)
            while not braced and self.factor_follows() and self.next not in ("(", "e"):
                if FUNCTION.fullmatch(self.next):
                    break
                value *= self.power()
        self.functions -= 1
        if name in ("log", "lg"):
            return sympy.log(value, base) ** exponent
        if exponent == -1 and hasattr(sympy, f"a{name}"):
            name, exponent = f"a{name}", 1
        return getattr(sympy, name.replace("arc", "a"))(value) ** exponent

    def matrix(self) -> Any:
        name = self.group()
        if not re.fullmatch("[pb]?matrix", spelled(name)) or mark("\\end") not in self.rest:
            raise Unreadable
        end = self.rest.index(mark("\\end"))
        rows, self.rest = split(self.rest[:end], ["\\\\"])[0], self.rest[end + 1 :]
        if self.group() != name:
            raise Unreadable
        cells = [[expression(cell) for cell in split(row, ["&"])[0]] for row in rows if row]
        return sympy.ImmutableMatrix(cells)

"""Normalising how an answer is written, and the comparisons that need no algebra."""

import re
import unicodedata
from decimal import Context
from fractions import Fraction
from functools import lru_cache

ROUNDED_DIGITS = 6
"""A decimal reference with this many significant digits after the point may be a rounded one."""

REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:boxed|mathbf|textbf|mathrm|mbox|textit|text)\s*\{([^{}]*)\}", r" \1 "),
        (r"\\(?:left|right|displaystyle)(?![a-z])|(?<!\\)\\[!()\[\]]|\\?\$", ""),
        (r"(?<=\d)(?:\{,\}|\\,)(?=\d{3})", ","),
        (r"(?<!\\)\\[,;: ]|~", " "),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\%", "%"),
        (r"−", "-"),
        (r"(?<=\d)⁄(?=\d)", "/"),
        (r"√(\d+)", r"\\sqrt{\1}"),
        (r"\^\s*\{?\\circ\}?|°", " degrees"),
        (r"\s+", " "),
    ]
]
DIGITS = r"\d{1,3}(?:,\d{3})+|\d+"
QUANTITY = re.compile(
    rf"(?:[a-zA-Z] ?= ?)?(?P<sign>[-+]?) ?(?:"
    rf"(?P<whole>\d+(?= ?\\frac| \d))? ?(?:\\frac\{{(?P<top>-?\d+)\}}\{{(?P<bottom>\d+)\}}"
    rf"|(?P<over>\d+) ?/ ?(?P<under>\d+))"
    rf"|(?P<decimal>(?:{DIGITS})(?:\.\d+)?|\.\d+)"
    rf")(?P<unit> ?%| (?:[a-zA-Z]{{2,}}|[mgs](?= |$))(?: [a-zA-Z]+)*(?: ?\^\{{?[23]\}}?)?)?"
)
SCALES = {
    "dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9,
    "trillion": 10**12, "quadrillion": 10**15, "lakh": 10**5, "crore": 10**7,
    "万": 10**4, "亿": 10**8,
}  # fmt: skip
NOT_UNITS = re.compile(
    r"\b(?:or|and|not|more|less|fewer|least|most|plus|minus|pi|squared|cubed|factorial|root|sqrt"
    r"|sin|cos|tan|log|ln|exp|halves|thirds?|fourths?|fifths?|tenths?|hundredths?)\b"
    r"|^(?:[w-z]{2,3}|[a-c]{2,3}(?<!cc)(?<!ac)|[a-ck][x-z]|pq|mn|uv)\b"  # products of variables
)
VULGAR_FRACTION = re.compile(r"[¼-¾⅐-⅞]")
SPACED_DIGITS = re.compile(r"-?\d{1,3}(?: \d{3})+")
WORD = re.compile(r"[A-Za-z][a-z]{3,}|(?i:yes|no|true|false)")
PLAIN_NUMBER = re.compile(
    r"[-+]?(?:[\d.]+|[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?|\d+/\d+|\\frac\{\d+\}\{\d+\})"
)


def tidy(answer: str) -> str:
    """Remove LaTeX styling, spacing and other notation that does not change an answer's value."""
    answer = VULGAR_FRACTION.sub(
        lambda found: f" {unicodedata.normalize('NFKC', found[0])}", answer
    )
    for pattern, replacement in REWRITES:
        answer = pattern.sub(replacement, answer)
    return answer.strip().removesuffix(".").strip()


def quantity(text: str) -> tuple[Fraction, str] | None:
    """Return the exact value and the unit of a tidied answer, or None if it is no plain number."""
    match = QUANTITY.fullmatch(text.replace(" ", "") if SPACED_DIGITS.fullmatch(text) else text)
    if not match or NOT_UNITS.search(unit := (match["unit"] or "").strip().lower()):
        return None
    if match["decimal"]:
        value = Fraction(match["decimal"].replace(",", ""))
    elif denominator := int(match["bottom"] or match["under"]):
        value = int(match["whole"] or 0) + Fraction(int(match["top"] or match["over"]), denominator)
    else:
        return None
    scale, _, rest = unit.partition(" ")
    if scale in SCALES:
        value, unit = value * SCALES[scale], rest
    return -value if match["sign"] == "-" else value, unit.replace("percent", "%").removesuffix("s")


@lru_cache(maxsize=4096)
def canonical(answer: str) -> str:
    """Return a form that is equal for plainly identical answers, such as 1/2 and 0.50."""
    text = tidy(answer)
    number = quantity(text)
    return number_class(number[0]) if number else text.replace(" ", "")


def number_class(value: Fraction) -> str:
    """Return a number's canonical text: exact for an integer, and otherwise to 12 digits.

    The rounding lets irrational numbers be compared in the same way.
    """
    if value.denominator == 1:
        return str(value)
    return f"{Context(prec=12).divide(value.numerator, value.denominator).normalize():f}"


def plainly_equal(reference: str, answer: str) -> bool | None:
    """Return whether two tidied answers are equal, or None if they must be parsed to tell."""
    if reference == answer or (reference.lower() == answer.lower() and WORD.fullmatch(reference)):
        return True
    if not (PLAIN_NUMBER.fullmatch(reference) and PLAIN_NUMBER.fullmatch(answer)):
        return None
    expected, given = quantity(reference), quantity(answer)
    return bool(expected and given and abs(expected[0] - given[0]) <= tolerance(reference))


def tolerance(reference: str) -> Fraction:
    """Return how far a number may be from a tidied reference, which is 0 unless that is rounded."""
    match = re.fullmatch(r"-?(\d*)\.(\d+)", reference)
    if not match:
        return Fraction(0)
    significant = match[2] if match[1].strip("0") else match[2].lstrip("0")
    if len(significant) < ROUNDED_DIGITS:
        return Fraction(0)
    return Fraction(1, 2 * 10 ** len(match[2]))  # half a unit in the last place

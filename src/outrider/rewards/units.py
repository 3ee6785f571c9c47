"""What follows a number: a scale word, a unit of measurement, or the name of what is counted."""

import re
import signal
from collections import Counter
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, NamedTuple

from outrider.rewards.expressions import Unreadable
from outrider.rewards.math_tokens import Tokens, spelled
from outrider.rewards.notation import SCALES

DEFINITIONS = [
    "dollar = [dollars] = USD",
    "cent = dollar / 100",
    "euro = [euros]",
    "sterling = [sterling]",
    "yuan = [yuan]",
    "jiao = yuan / 10",
    "rupee = [rupees]",
    # An answer is wanted on one temperature scale, so the scales are not converted.
    "on_celsius_scale = [on_celsius_scale]",
    "on_fahrenheit_scale = [on_fahrenheit_scale]",
]
SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?:°|\b[Dd]egrees?) C\b|(?:(?:°|\b[Dd]egrees?) )?\b[Cc]elsius", "on_celsius_scale"),
        (
            r"(?:°|\b[Dd]egrees?) F\b|(?:(?:°|\b[Dd]egrees?) )?\b[Ff]ahrenheit",
            "on_fahrenheit_scale",
        ),
        (r"\\frac (?:\{ ([^{}]+) \}|(\w)) (?:\{ ([^{}]+) \}|(\w))", r"\1\2 / \3\4"),
        (r" \^ (?:\{ (- )?(\d) \}|(\d))", r"^\1\2\3"),
        (r"\^- ", "^-"),
        (r"\b(?:square|sq)(?: \.)? (\w+)", r"\1^2"),
        (r"\b(?:cubic|cu)(?: \.)? (\w+)", r"\1^3"),
        (r"(?<=[a-z]) squared\b", "^2"),
        (r"(?<=[a-z]) cubed\b", "^3"),
        (r"\bper cent\b|\bpercent\b", "%"),
        (r"\bper\b|\ban?(?= (?:second|minute|hour|day|week|month|year)$)", "/"),
        (r"\\mu (?=[a-zA-Z]+\b)", "micro"),
        (r"' '", "arcsecond"),
        (r"^\( ([^()]*) \)$|(/ )\( ([^()/]*) \)$", r"\1\2\3"),
        (r"\b([A-Z]) - (?=[a-z]{4})", r"\1"),  # T-shirts
    ]
]
NAMES = {
    "°": "degree", "'": "arcminute", "$": "dollar", "€": "euro", "£": "sterling", "¥": "yuan",
    "₹": "rupee", "\\Omega": "ohm", "\\sec": "second", "kmph": "kph", "h": "hour",
}  # fmt: skip
CHINESE = {
    "千米": "km", "公里": "km", "分米": "dm", "厘米": "cm", "毫米": "mm", "米": "m",
    "千克": "kg", "公斤": "kg", "毫克": "mg", "克": "g", "吨": "tonne", "毫升": "mL", "升": "L",
    "公顷": "hectare", "小时": "hour", "时": "hour", "分钟": "minute", "秒": "second", "天": "day",
    "周": "week", "个月": "month", "年": "year", "摄氏度": "on_celsius_scale", "弧度": "radian",
    "度": "degree", "元": "yuan", "角": "jiao", "美元": "dollar", "每": "/",
    "平方": "square", "立方": "cubic", "百": "hundred", "千": "thousand", "万": "万", "亿": "亿",
}  # fmt: skip
CHINESE_WORD = re.compile("|".join(sorted(CHINESE, key=len, reverse=True)))
COUNTERS = re.compile(
    "[个只页人名位本张条件次种组辆棵岁倍块支根台箱袋盒瓶道题层排行份段场步对双间杯朵颗枚片头匹把套包筐桶"
    "圈级项点票户家班天分斤亩里尺列节首封架艘顶株粒束册副幅面座门篇字局轮]"
    "(?:(?![不非没以上下多少左右余半之至到大小超过约倍一二两三四五六七八九十])[\u4e00-\u9fff]){0,3}"
    "|[A-Za-z]{3,}|of|on"
)
QUALIFIERS = re.compile(
    r"(?:not|no|non|nor|never|maybe|perhaps|possibly|probably|if|unless|except|but|than|when|at"
    r"|more|less|fewer|least|most|plus|minus|negative|over|under|above|below|before|after"
    r"|(?:in|de)creas\w+|gain|loss|profit|up|down|\w+wards?|higher|lower|greater|smaller|larger"
    r"|(?:north|south)?(?:east|west)|north|south|\w*clockwise|right|bce?|[ap]m|ago|max\w*|min\w+um"
    r"|squared|cubed|factorial|root|power|mod|modulo|remainder|repeating|recurring|divided|is"
    r"|wrong|incorrect|false|half|halves|thirds?|fourths?|fifths?|(?:six|seven|eigh|nin|ten)ths?"
    r"|(?:hundred|thousand|\w+illion|dozen|lakh|crore)(?:th)?s?|bn|mn|mil|tens|grand|twice"
    r"|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|zero"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|radical|doubled|tripled|halved|[a-cx-z]{2,})"
)
"""Words that change what a number says, so that they are never taken for what it counts."""
LONGEST_LABEL = 4


class Unit(NamedTuple):
    """A unit as a multiple of base units, and the words for what is counted."""

    size: Fraction = Fraction(1)
    base: tuple[tuple[str, int], ...] = ()
    label: tuple[str, ...] = ()


PERCENT = Unit(Fraction(1, 100), (("%", 1),))


def scale_and_unit(tokens: Tokens) -> tuple[int, Unit | None]:
    """Read all that follows a number, or raise `Unreadable`."""
    text = " ".join(
        CHINESE_WORD.sub(lambda found: f" {CHINESE[found[0]]} ", spelled(tokens)).split()
    )
    for pattern, replacement in SPELLINGS:
        text = pattern.sub(replacement, text)
    words, scale = text.split(), 1
    while words and words[0].lower() in SCALES:
        scale *= SCALES[words.pop(0).lower()]
    if not words:
        return scale, None
    if words[0] in ("/", "*") or words[-1] in ("/", "*") or "times" in words[:-1]:
        raise Unreadable
    size, sign, label = Fraction(1), 1, list[str]()
    base: Counter[str] = Counter()
    for word in words:
        name, _, written_power = word.partition("^")
        if not re.fullmatch(r"(?:-?\d)?", written_power):
            raise Unreadable
        power = sign * int(written_power or 1)
        if word in ("/", "*"):
            sign = -1 if word == "/" else sign
        elif QUALIFIERS.fullmatch(name.lower()) and name != "cc":
            raise Unreadable
        elif unit := _measure(NAMES.get(name, name)):
            size *= unit.size**power
            base.update({each: exponent * power for each, exponent in unit.base})
        elif COUNTERS.fullmatch(name) and len(label) < LONGEST_LABEL:
            label.append(re.sub("ies$", "y", name.lower()).rstrip("se") + f"^{power}")
        else:
            raise Unreadable
    return scale, Unit(size, tuple(sorted(base.items())), tuple(label))


@lru_cache(maxsize=4096)
def _measure(name: str) -> Unit | None:
    if name == "%":
        return PERCENT
    # Most single letters are a unit or a constant to pint, and a variable to everyone else.
    if not re.fullmatch("[mgslLtdNJWVAKCFHT]|[a-zA-Z_]{2,}", name):
        return None
    registry = _registry()
    for spelling in (name, name.lower()) if len(name) > 1 else (name,):
        if registry.parse_unit_name(spelling):
            size, base = registry.get_root_units(spelling, check_nonmult=False)
            powers = tuple((each, int(power)) for each, power in (1 * base).unit_items())
            if not powers:
                raise Unreadable  # a pure number, such as pi or ppm
            return Unit(Fraction(size), powers)
    return None


@cache
def _registry() -> Any:
    """Load pint. The time that takes does not count against a comparison's limit."""
    seconds_left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
    try:
        import pint

        registry: Any = pint.UnitRegistry(non_int_type=Fraction, on_redefinition="ignore")
        for definition in DEFINITIONS:
            registry.define(definition)
        return registry
    finally:
        signal.setitimer(signal.ITIMER_PROF, seconds_left)

"""Reading a math answer as a typed value. Every token ends up in the value."""

import re
from dataclasses import replace
from itertools import groupby, product
from typing import Any

import sympy

from outrider.rewards.expressions import FUNCTION, Unreadable, expression
from outrider.rewards.math_tokens import (
    GREEK,
    Token,
    Tokens,
    enclosed,
    mark,
    outermost,
    spelled,
    split,
)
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
from outrider.rewards.numeric import same_expression
from outrider.rewards.regions import LINE, as_region, joined
from outrider.rewards.units import PERCENT, Unit, scale_and_unit

CURRENCIES = {"$", "€", "£", "¥", "₹"}
UNIT_MARKS = {"°", "%", "'", *CURRENCIES}
ABOUT = {"≈", "about", "approximately", "approx", "约", "大约"}
MIRRORED = {">": "<", "≥": "≤"}
MOST_SIGNS = 4
VARIABLE = rf"(?:[a-zA-Z]|\\(?:{GREEK}))"
NAME = re.compile(
    rf"(?:(?:\\(?:bar|hat|vec|angle|Delta) )?(?P<head>{VARIABLE})(?: _ (?:\S+|\{{ [^{{}}]+ \}}))?"
    r"(?: '| \^ \{ - 1 \})*(?: \( (?P<arguments>[^-+*^()]+|- \d+) \))?"
    r"|(?:\\angle )?[A-Z](?: [A-Z]){1,2}|[^\W\d_]{2,}(?: [^\W\d_]{2,}){0,3}"
    r"|\| [A-Z] [A-Z] \||\\frac \{ d \w \} \{ d \w \}|d \w / d \w)"
)
DENIAL = re.compile(r"\b(?:not?|never|wrong|incorrect|except)\b|[不非]", re.I)
CLOCK = re.compile(r"(\d\d?)(?: : ([0-5]\d))? ([ap]) ?m", re.I)
SAYINGS: dict[str, Value] = {
    "no solution": Listing((), "set"),
    "no solutions": Listing((), "set"),
    "empty set": Listing((), "set"),
    "无解": Listing((), "set"),
    "∅": Listing((), "set"),
    "ℝ".lower(): Region(LINE),
    "all real numbers": Region(LINE),
}


def read(tokens: Tokens) -> Value:
    """Return the value of an answer."""
    if len(parts := split(tokens, [";"])[0]) > 1:
        return Listing(tuple(map(read, parts)), ";")
    parts, joints = split(tokens, [",", "and", "or"])
    if joints == ["and"] and (compound := _compound(parts[0] + parts[1])):
        return compound
    # The only empty part that a list can have is the one in ", and".
    empty = [index for index, part in enumerate(parts) if not part]
    if any(joints[max(i - 1, 0) : i + 1] not in ([",", "and"], [",", "or"]) for i in empty):
        return _literal(tokens)
    items: list[Value] = []
    for part in filter(None, parts):
        for item in map(_item, _each_sign(part)):
            items.append(_continued(items[-1], item) if items else item)
    if len(items) == 1:
        return items[0]
    words = set(joints) - {","}
    if len(words) > 1 and not all(isinstance(item, Quantity) for item in items):
        return _literal(tokens)  # it is not clear what "and" and "or" each join
    return Listing(tuple(items), max(words, default=","))


def _continued(previous: Value, item: Value) -> Value:
    """Carry the variable of `x = 1, 2` or of `x ≠ 1, 2` on to the next item."""
    match previous, item:
        case Named(value=Quantity()), Quantity() if previous.symbol is not None:
            return replace(previous, value=item)
        case Relation((variable, _), ("≠",)), Quantity(value, None):
            return Relation((variable, value), ("≠",))
    return item


def _each_sign(tokens: Tokens) -> list[Tokens]:
    """Return the tokens once for each choice of their ± signs, which ∓ ties together."""
    places = [index for index, token in enumerate(tokens) if token.text in ("±", "∓")]
    if not places or len(places) > MOST_SIGNS or mark("\\{") in tokens or _is_set(tokens):
        return [tokens]
    choices = list(product("+-", repeat=len(places)))
    if mark("∓") in tokens:
        choices = [tuple(pair[tokens[i].text == "∓"] for i in places) for pair in ("+-", "-+")]
    signs = [dict(zip(places, map(mark, choice), strict=True)) for choice in choices]
    return [[chosen.get(index, token) for index, token in enumerate(tokens)] for chosen in signs]


def _is_set(tokens: Tokens) -> bool:
    return enclosed(tokens) and tokens[0].text + tokens[-1].text in ("\\{\\}", "{}")


def _item(tokens: Tokens) -> Value:
    text = spelled(tokens)
    if text.lower() in SAYINGS:
        return SAYINGS[text.lower()]
    if re.fullmatch(r"\( [a-e] \)", text):
        return Quantity(sympy.Symbol(text[2].upper(), real=True))  # the label of an option
    if re.fullmatch(r"\( \d+ \)(?: \( \d+ \))+", text):
        return _literal(tokens)  # the numbers of statements
    if re.fullmatch(r"[A-Z](?: [A-Z])+", text):
        return Text((text.replace(" ", "").casefold(),))  # options or points, in their order
    if (clock := CLOCK.fullmatch(text)) and 1 <= int(clock[1]) <= 12:
        hour = int(clock[1]) % 12 + 12 * (clock[3].lower() == "p")
        return Clock(60 * hour + int(clock[2] or 0))
    if len(tokens) > 1 and tokens[0].text.lower() in ABOUT:
        return _item(tokens[1:])
    if all(token.kind == "word" for token in tokens):
        return _text(tokens)
    for reader in _membership, _equation, _inequality, _colons, _set_algebra, _brackets, _quantity:
        try:
            if value := reader(tokens):
                return value
        except Unreadable:
            break
    return _text(tokens)


def _text(tokens: Tokens) -> Text:
    words = {index for index, token in outermost(tokens) if token.kind == "word"}
    if not words:
        return _literal(tokens)
    pieces: list[str | Value] = []
    for is_word, run in groupby(enumerate(tokens), lambda pair: pair[0] in words):
        part = [token for _, token in run]
        value = spelled(part).casefold() if is_word else read(part)
        # In a sentence, the steps of a calculation are part of what is said.
        pieces.append(
            _literal(part) if isinstance(value, Quantity) and mark("=") in part else value
        )
    return Text(tuple(pieces))


def _literal(tokens: Tokens) -> Text:
    folded = [t._replace(text=t.text.casefold()) if t.kind == "word" else t for t in tokens]
    return Text((spelled(folded),))


def _name(tokens: Tokens) -> str | None:
    found = NAME.fullmatch(spelled(tokens))
    if not found or found["head"] in (found["arguments"] or "").split():
        return None
    if DENIAL.search(found[0]):
        return None
    return found[0] if found["head"] else found[0].casefold()


def _named(tokens: Tokens, name: str, value: Value) -> Named:
    is_variable = re.fullmatch(rf"{VARIABLE}(?: _ \S+)?", name) and name not in ("e", "i")
    return Named(name, value, expression(tokens) if is_variable else None)


def _membership(tokens: Tokens) -> Value | None:
    parts, _ = split(tokens, ["∈"])
    if len(parts) == 1:
        return None
    if len(parts) > 2 or not (name := _name(parts[0])):
        raise Unreadable
    named = _named(parts[0], name, value := read(parts[1]))
    if isinstance(value, Listing) and value.joint == "set" and value.items:
        return Listing(tuple(replace(named, value=item) for item in value.items), "set")
    if named.symbol is None or not (region := as_region(value)):
        raise Unreadable
    return Region(region.points, named.symbol)


def _equation(tokens: Tokens) -> Value | None:
    parts, signs = split(tokens, ["=", "≈"])
    if not signs:
        return None
    if not all(parts):
        raise Unreadable
    if signs == ["="] and _name(parts[1]) and all(each.kind != "letter" for each in parts[0]):
        parts = parts[::-1] if len(parts[1]) == 1 and not _name(parts[0]) else parts  # 3 = x
    if name := _name(parts[0]):
        named = _named(parts[0], name, value := _calculation(parts[1:], signs[1:]))
        if (
            named.symbol is not None
            and isinstance(value, Quantity)
            and value.value.has(named.symbol)
        ):
            return Relation((named.symbol, _plain(value)), ("=",))
        return named
    if signs == ["="] and enclosed(parts[0]) and enclosed(parts[1]):
        names, values = (split(part[1:-1], [","])[0] for part in parts)
        if len(names) == len(values) > 1 and all(map(_name, names)):
            pairs = zip(names, values, strict=True)
            return Listing(tuple(_item([*a, mark("="), *b]) for a, b in pairs), ",")
    if signs == ["="]:
        sides = tuple(_plain(_item(part)) for part in parts)
        if any(side.free_symbols for side in sides):
            return Relation(sides, ("=",))
    return _calculation(parts, signs)


def _calculation(parts: list[Tokens], signs: list[str]) -> Value:
    """Return the result of a chain such as 9 × 2 = 18, each step of which must be true."""
    result = _item(parts[0])
    for sign, part in zip(signs, parts[1:], strict=True):
        step = _item(part)
        if not (isinstance(result, Quantity) and isinstance(step, Quantity)):
            raise Unreadable
        if step.unit == PERCENT and not result.unit:
            result = Quantity(result.value * 100, PERCENT)
        if (result.unit and step.unit and result.unit != step.unit) or result.rounded is not None:
            raise Unreadable
        result = replace(result, unit=result.unit or step.unit)
        if not same_expression(result.value, step.value):
            places = re.search(r"\.(\d+)", spelled(part))
            if sign == "=" or result.value.is_Matrix or step.value.is_Matrix:
                raise Unreadable
            error = result.value - step.value
            if (
                not (error.is_number and error.is_real)
                or 2 * abs(error) * 10 ** len(places[1] if places else "") > 1
            ):
                raise Unreadable
            result = replace(result, rounded=step.value)
    return result


def _inequality(tokens: Tokens) -> Value | None:
    parts, signs = split(tokens, ["<", "≤", ">", "≥", "≠"])
    if not signs:
        return None
    sides = list(map(expression, parts))
    if all(sign in MIRRORED for sign in signs):
        return Relation(tuple(sides[::-1]), tuple(MIRRORED[sign] for sign in signs[::-1]))
    if any(sign in MIRRORED for sign in signs):
        raise Unreadable
    return Relation(tuple(sides), tuple(signs))


def _colons(tokens: Tokens) -> Value | None:
    parts, colons = split(tokens, [":"])
    if not colons:
        return None
    if len(parts) == 2 and all(t.kind == "word" for t in parts[0]) and (name := _name(parts[0])):
        return Named(name, read(parts[1]))
    clock = re.fullmatch(r"(?:[01]?\d|2[0-4])(?: : [0-5]\d){1,2}", spelled(tokens))
    return Ratio(tuple(map(expression, parts)), bool(clock))


def _set_algebra(tokens: Tokens) -> Value | None:
    parts, signs = split(tokens, ["∪", "\\setminus"])
    if not signs:
        return None
    items = tuple(map(read, parts))
    if signs == ["\\setminus"] and (whole := as_region(items[0])) and (cut := as_region(items[1])):
        return Region(whole.points - cut.points)
    if "\\setminus" in signs or not (union := joined(items, "or")):
        raise Unreadable
    return union


def _brackets(tokens: Tokens) -> Value | None:
    if not enclosed(tokens):
        return None
    inside, brackets = tokens[1:-1], tokens[0].text + tokens[-1].text
    parts, commas = split(inside, [","])
    if brackets == "\\{\\}" or (brackets == "{}" and commas):
        return _set(inside)
    brackets = brackets.replace("\\langle\\rangle", "()")
    if not commas or brackets not in ("()", "[]", "(]", "[)"):
        return None
    items = tuple(map(read, parts))
    if brackets in ("()", "[]") and all(isinstance(item, Named) for item in items):
        return Listing(items, ",")
    return Bracketed(brackets, items)


def _set(inside: Tokens) -> Value:
    if not inside:
        return Listing((), "set")
    if builder := re.match(rf"{VARIABLE}(?: ∈ ℝ)? [|:] ", spelled(inside)):
        region = as_region(read(inside[len(builder[0].split()) :]))
        if not region or region.variable != expression(inside[:1]):
            raise Unreadable
        return Region(region.points)
    value = read(inside)
    several = isinstance(value, Listing) and value.joint != "set"
    return Listing(value.items if isinstance(value, Listing) and several else (value,), "set")


def _plain(value: Value) -> Any:
    if not isinstance(value, Quantity) or value.unit or value.rounded is not None:
        raise Unreadable
    return value.value


def _quantity(tokens: Tokens) -> Quantity:
    if based := re.fullmatch(r"(\d+(?:\.\d+)?) _ (?:\{ )?(\d+)(?: \})?", spelled(tokens)):
        return Quantity(expression(tokens[:1]), Unit(label=(f"base {based[2]}",)))
    return _compound(tokens) or _measured(tokens)


def _starts_unit(token: Token) -> bool:
    return token.kind == "word" or token.upright or token.text in UNIT_MARKS


def _measured(tokens: Tokens) -> Quantity:
    """Read an expression and whatever unit follows it."""
    currency = [token for token in tokens[:2] if token.text in CURRENCIES]
    if currency and tokens[0].text in (*CURRENCIES, "-", "+"):
        tokens = [token for token in tokens[:2] if token not in currency[:1]] + tokens[2:]
        ends = (i for i, token in enumerate(tokens) if token.text in ("/", "per") and i)
        end = next((i for i in ends if all(map(_starts_unit, tokens[i + 1 :]))), len(tokens))
        named = any(token.text.lower().startswith("dollar") for token in tokens)
        tokens = tokens if named else [*tokens[:end], currency[0], *tokens[end:]]
    outside = {index for index, _ in outermost(tokens)}
    for index in range(1, len(tokens)):
        token = tokens[index]
        wraps = token.text in ("(", "\\frac", "\\mu") and _starts_unit(
            tokens[min(index + 1 + (token.text == "\\frac"), len(tokens) - 1)]
        )
        last = token.text in ("\\sec", "\\Omega") and index == len(tokens) - 1
        if not (wraps or last or (index in outside and _starts_unit(token))):
            continue
        if token.text == "°" and any(FUNCTION.fullmatch(each.text) for each in tokens[:index]):
            continue  # the function's argument is in degrees
        try:
            value = expression(tokens[:index])
            if value.free_symbols and not (token.upright or token.text in ("°", "%")):
                continue
            scale, unit = scale_and_unit(tokens[index:])
        except Unreadable:
            continue
        is_sum = any(i and each.text in ("+", "-") for i, each in outermost(tokens[:index]))
        if is_sum and (scale != 1 or value.is_Rational or not token.upright):
            continue  # it may belong to the last term alone
        if token.doubtful and unit and unit.label:
            continue
        return Quantity(value * scale, unit)
    return Quantity(expression(tokens))


def _compound(tokens: Tokens) -> Quantity | None:
    """Read a measurement in ever smaller units, such as 2 hours 15 minutes or 25° 30'."""
    starts = [i for i, t in outermost(tokens) if t.kind == "number" and tokens[i - 1].text != "^"]
    if len(starts) < 2 or starts[0] != (tokens[0].text == "-"):
        return None
    total, units = sympy.Integer(0), list[Unit]()
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True):
        if end - start < 2 or not _starts_unit(tokens[start + 1]):
            return None
        try:
            scale, unit = scale_and_unit(tokens[start + 1 : end])
        except Unreadable:
            return None
        if not unit or not unit.base or unit.label or scale != 1:
            return None
        part = expression([tokens[start]]) * sympy.Rational(unit.size)
        if units and (
            unit.base != units[0].base or not unit.size <= max(part, unit.size) < units[-1].size
        ):
            return None
        total += part
        units.append(unit)
    total /= sympy.Rational(units[0].size)
    return Quantity(-total if starts[0] else total, units[0])

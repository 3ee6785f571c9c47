"""Seeded changes to a math answer, each of which changes what it says."""

import random
import re

OTHER_UNIT = {"cm": "km", "m": "cm", "ft": "yd", "L": "mL", "kg": "g", "min": "hr", "s": "hr"}
OTHER_UNIT |= {"hr": "min", "hours": "days", "miles": "feet", "meters": "liters", "元": "角"}
OTHER_UNIT |= {"inches": "feet", "million": "billion", "cents": "dollars", "am": "pm", "pm": "am"}
UNIT = "|".join(OTHER_UNIT)
TERM = r"\s*(-?\d+)\s*"

# Each kind's pattern, and what replaces a match. The patterns avoid changes that keep the value,
# such as to the sign of 0.
KINDS = {
    "digit": (r"\d", lambda found, chance: chance.choice("23456789".replace(found[0], ""))),
    "sign": (
        r"[-+](?!\s*0(?![.\d]))|^(?=[1-9])",
        lambda found, _: "+" if found[0] == "-" else "-",
    ),
    "unit": (rf"(?<![a-zA-Z\\])(?:{UNIT})(?![a-zA-Z])", lambda found, _: OTHER_UNIT[found[0]]),
    "variable": (r"(?<![a-zA-Z\\])(?<!\}\{)[a-df-hj-z](?![a-zA-Z])", lambda *_: "Q"),
    "order": (
        rf"(?<=[(\[]){TERM}(,)(?!\s*\1\s*[,)\]]){TERM}(?=[,)\]])|(\d+)(:)(?!\4\b)(\d+)",
        lambda found, _: "".join(reversed([each for each in found.groups() if each])),
    ),
    "bracket": (
        r"(?<!\\)[(\[](?=[^()\[\]]*,[^()\[\]]*[)\]])",
        lambda found, _: "[" if found[0] == "(" else "(",
    ),
}


def changes(answer, seed, each=2):
    """Yield the kind and the result of up to `each` single changes of every kind."""
    chance = random.Random(f"{seed} {answer}")
    for kind, (pattern, change) in KINDS.items():
        places = list(re.finditer(pattern, answer))
        for found in chance.sample(places, min(each, len(places))):
            yield kind, answer[: found.start()] + change(found, chance) + answer[found.end() :]

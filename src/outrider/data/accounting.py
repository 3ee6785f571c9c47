"""Negative numbers as accountants and their spreadsheets write them: `(7)` and `7-`."""

import re

AMOUNT = r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?"
BRACKETED = re.compile(rf"([$€£¥]?) ?\( ?([$€£¥]?) ?({AMOUNT}) ?(%?) ?\)(%?)")
TRAILING_MINUS = re.compile(rf"[$€£¥]? ?({AMOUNT}%?) ?[-−]")
AMBIGUOUS = "whose answer is a number in brackets, which may or may not mean a negative one"


def signed(reference: str, question: str, from_sheet: bool) -> str | None:
    """Return the reference with any accounting sign as a minus, or None if its sign is in doubt."""
    if trailing := TRAILING_MINUS.fullmatch(reference):
        return f"-{trailing[1]}"
    if not (found := BRACKETED.fullmatch(reference)):
        return reference
    amount, percent = found[3], found[4] or found[5]
    if not (found[1] or found[2] or percent):
        if all(label in question for label in ("(1)", "(2)", reference)):
            return reference  # it names one of the question's numbered statements
        if "," in amount:  # (1,200) is also a point
            return None if from_sheet else reference
        if not from_sheet:
            return None
    return f"-{amount}{percent}"

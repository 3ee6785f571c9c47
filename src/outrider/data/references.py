"""Extracting the reference answer from a cell, and checking that it can be graded."""

import math
import re
from decimal import Decimal
from typing import Any

from outrider.rewards.final_answer import boxes, stated_answer
from outrider.rewards.math_answers import past_limits

PLACEHOLDERS = {"", "n/a", "nan", "null", "?", "-", "tbd", "#n/a", "#name?", "#value!", "#ref!"}
PROSE = re.compile(r"(?:\b[A-Za-z]{2,}\b[^\\]*?){8}")
MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
MANGLED = re.compile(
    rf"\d\d?-(?:{MONTHS})(?:-\d+)?|(?:{MONTHS})-\d\d?|\d\d?([/.])\d\d?\1\d{{4}}|\d{{4}}-\d\d-\d\d"
    rf"|-?\d\.\d{{4,}}E\+\d\d",
    re.I,
)
"""Matches the date that a spreadsheet makes of 1/2, or its rounding of a long number."""
WORDY = re.compile(r"[^\\$^=]*[^\W\d_]{3}[^\\$^=]*")


def reference_of(value: Any) -> str | None:
    """Return the reference answer in a cell as text, or None if there is none.

    For a worked solution, this is the part that it marks as the result.
    """
    if type(value) is not str:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, list) and len(value) == 1:
            return reference_of(value[0])
        if isinstance(value, float):
            # 15 digits are all that a float holds; beyond them is noise like 0.30000000000000004.
            return f"{Decimal(f'{value:.15g}'):f}" if math.isfinite(value) else None
        if not isinstance(value, str | int | Decimal):
            return None
    text = str(value).strip()
    if text.isdigit():
        return text
    if "\\" in text and (found := boxes(text)):
        text = found[-1].content
    elif "####" in text:
        text = text.rpartition("####")[2].strip()
    elif "\n" in text or len(text) > 40:
        text = stated_answer(text) or text
    return None if text.lower() in PLACEHOLDERS else text


def unreadable_as_math(reference: str, from_sheet: bool) -> str | None:
    """Return the reason why no response could match this reference, or None if one could."""
    if reference.isdigit() and len(reference) < 100:
        return None
    if from_sheet and MANGLED.fullmatch(reference):
        return "whose answer a spreadsheet has turned into a date or rounded"
    if past_limits(reference) or (reference.count(" ") > 7 and PROSE.search(reference)):
        return "whose answer is a worked solution that does not mark its result"
    if "{" in reference or "}" in reference:
        boxed = boxes(f"\\boxed{{{reference}}}")
        if not boxed or boxed[0].content != reference:
            return "whose answer has unbalanced braces"
    return None


def mostly_words(references: list[str]) -> bool:
    """Return whether over 80% of the references are words, and so should be graded as text."""
    words = [r for r in references if WORDY.fullmatch(r) and not r[0].isdigit() and len(r) < 100]
    return len(words) > 0.8 * len(references)

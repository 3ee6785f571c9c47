"""Extracting the reference answer from a cell, and checking that it can be graded."""

import math
import re
from decimal import Decimal
from typing import Any

from outrider.rewards.final_answer import boxes, stated_answer
from outrider.rewards.math_answers import past_limits
from outrider.rewards.notation import canonical, tidy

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
WORD_LIST = re.compile(r"(?:[^\W\d_]|[ ,&'’-]|\.(?! [A-Z]|$))+")
"""Matches words that form no sentence, such as a sorted list."""
SYMBOLS = re.compile(r"[^\w\\]+")


def reference_of(value: Any) -> str | None:
    """Return the reference answer in a cell as text, or None if there is none.

    For a worked solution, this is the part that it marks as the result. Several boxes become one
    comma-separated list.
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
    if results := boxed_results(text):
        text = ", ".join(results)
    elif "####" in text:
        text = text.rpartition("####")[2].strip()
    elif "\n" in text or len(text) > 40:
        text = stated_answer(text) or text
    return None if text.lower() in PLACEHOLDERS else text


def boxed_results(solution: Any) -> list[str]:
    """Return the boxed results of the solution in a cell, without reasoning or restatement."""
    solution = solution[0] if isinstance(solution, list) and len(solution) == 1 else solution
    if not (isinstance(solution, str) and "\\" in solution):
        return []
    found = boxes(solution.rpartition("</think>")[2]) or boxes(solution)[-1:]
    return _without_restatement([box.content for box in found])


def _without_restatement(results: list[str]) -> list[str]:
    """Return the results once, if a solution gives all of them again as its summary."""
    if len(results) < 2:
        return results
    # Solutions from the AoPS wiki write a result as \textbf{(113)} too.
    results = [re.sub(r"^\\textbf\{\((\d+)\) *\}$", r"\1", each) for each in results]
    values = [(canonical(each), labels_in(each)) for each in results]
    for count in range(1, len(results)):
        if values == values[:count] * (len(values) // count):
            return results[-count:]
    return results


def labels_in(reference: str) -> list[str]:
    """Return the units, variables and words in a reference, which its bare value does not show."""
    return re.findall(r"(?<![\\a-zA-Z])[^\W\d_]+|%", tidy(reference))


def spellings(symbols: str) -> tuple[str, ...] | None:
    """Return an answer of symbols both bare and as a LaTeX box must hold it, if the two differ."""
    escaped = re.sub(r"[{}]", r"\\\g<0>", symbols)
    return (symbols, escaped) if escaped != symbols else None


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
    if sum(map(_is_words, references)) > 0.8 * len(references):
        return True
    # Strings of two letters are no products of variables where no answer is anything else.
    short = {each.lower() for each in references if len(each) == 2} - {"no"}
    return len(short) > 1 and all(each.isalpha() for each in references)


def mostly_symbols(cells: list[Any]) -> bool:
    """Return whether over 80% of the cells are symbols alone, such as `] )` or `<`."""
    symbols = [each for each in cells if isinstance(each, str) and SYMBOLS.fullmatch(each.strip())]
    return len(symbols) > 0.8 * len(cells) and not set(map(str.strip, symbols)) <= PLACEHOLDERS


def _is_words(reference: str) -> bool:
    if len(reference) >= 100:
        return bool(WORD_LIST.fullmatch(reference))
    return bool(WORDY.fullmatch(reference)) and not reference[0].isdigit()

"""An answer that is a list: alternatives, or one answer with several members."""

import re
from collections.abc import Mapping
from typing import Any

from outrider.data.columns import plain
from outrider.data.files import Row
from outrider.data.references import reference_of

FORMS = ("any", "all", "ordered")
TYPE_COLUMNS = ("answer_type", "answertype", "ans_type", "answer_format")
ASKS_FOR_A_LIST = re.compile(
    r"\b(?:as|in|return|give|output) (?:an?|the) (?:\w+ )?(?:list|vector|tuple|array|sequence)\b",
    re.I,
)
ANY_ORDER = re.compile(r"\b(?:any|arbitrary) order|\border does(?: not|n't) matter|unordered", re.I)
ORDER_WORDS = re.compile(
    r"\b(?:order\w*|sort\w*|sequence|path|vector|tuple|array|coordinates|respectively)\b", re.I
)
SET_WORDS = re.compile(
    r"\b(?:roots|zeros|solutions|solve|set|factors|divisors|(?:find|list) all|all \w* ?values)\b",
    re.I,
)
ALL_VALUES = re.compile(r"\b(?:roots|zeros|(?:find|list|determine|what are) all)\b", re.I)
SEVERAL_UNKNOWNS = re.compile(
    r"\((?:b|2|ii)\)|\b(?:b|2|ii)\) |\?.*\?|\b(?:and|then|also|systems?|pairs?|triples?)\b",
    re.I | re.S,
)


def asks_for_a_set(question: str) -> bool:
    """Whether a question asks for all values of one unknown, so that their order cannot matter."""
    if SEVERAL_UNKNOWNS.search(question):
        return False
    if ANY_ORDER.search(question):
        return True
    return bool(ALL_VALUES.search(question)) and not ORDER_WORDS.search(question)


def members_of(value: Any) -> list[str]:
    """Return the references in a cell that holds a list, in order and with repeats."""
    value = value.get("text") if isinstance(value, Mapping) else value  # as in SQuAD
    return list(filter(None, map(reference_of, value if isinstance(value, list) else [])))


def form_of(value: Any, row: Row, question: str, given: str | None) -> str | None:
    """Return which of FORMS a row's list has, or None if neither the row nor the user says.

    `given` is the user's --answer-form. With `all`, the order counts unless the list is a set.
    """
    if given in ("any", "ordered"):
        return given
    members = members_of(value)
    asks = ASKS_FOR_A_LIST.search(question) and (given == "all" or are_numbers(value))
    if asks or is_typed_as_list(row):
        return "all" if ANY_ORDER.search(question) else "ordered"
    if given != "all":
        # Several annotators may have given the same text, but 2, 2 may well be a pair.
        return "any" if len(set(members)) < 2 and not are_numbers(value) else None
    if ANY_ORDER.search(question):
        return "all"
    if len(set(members)) < len(members) or ORDER_WORDS.search(question):
        return "ordered"
    is_sorted = value == sorted(value) if are_numbers(value) else members == sorted(members)
    return "all" if is_sorted or SET_WORDS.search(question) else "ordered"


def is_typed_as_list(row: Row) -> bool:
    """Return whether a column such as `answer_type` says that the answer is a list."""
    types = (str(row[name]).lower() for name in row if plain(str(name)) in TYPE_COLUMNS)
    return any(kind.startswith(("list", "vector", "tuple")) for kind in types)


def are_numbers(value: Any) -> bool:
    """Return whether a cell is a list of numbers, as opposed to one of texts."""
    return isinstance(value, list) and all(isinstance(each, int | float) for each in value)

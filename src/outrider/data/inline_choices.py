"""Multiple-choice problems whose options stand inside the question, in no column of their own."""

import re
from string import ascii_uppercase

from outrider.data import option_lists
from outrider.data.choices import Options
from outrider.rewards.notation import canonical, tidy

LETTER_COLUMNS = (
    *("choice_answer", "answer_letter", "answer_choice", "answer_option", "answer_label"),
    *("correct_letter", "correct_option", "correct_choice"),
)
"""The columns that give the correct letter beside an answer that is the option's value."""
LEAST_SHARE = 0.05
"""Below this share of a table's rows, questions that list options are graded like the others."""
STYLING = re.compile(r"\\(?:textbf|text|mathrm|mathbf)\s*\{([^{}]*)\}")
LETTERED = re.compile(r"[(（\[]?([A-Za-z])(?:[)）\].．、:]+\s*(.*))?", re.S)


def inline_choice(
    question: str, answer: str | None, letter: str | None
) -> tuple[str, Options] | str | None:
    """Return the correct letter and the options, or the reason why they cannot be told.

    `letter` is the row's value in a letter column. The result is None for an open question.
    """
    options = option_lists.in_question(question)
    lettered = _lettered(letter or "")
    given = lettered[0] if lettered and not lettered[1] else None
    if not options:
        return "whose options cannot be told apart in the question" if given else None
    named = _named(answer, options) if answer else []
    if given:
        if given not in ascii_uppercase[: len(options)] or (named and given not in named):
            return "whose answer and whose letter do not name the same option"
        return given, options
    if len({options[ascii_uppercase.index(each)] for each in named}) > 1:
        return "whose answer is the letter of one option and the text of another"
    return (named[0], options) if named else None


def _lettered(text: str) -> tuple[str, str] | None:
    found = LETTERED.fullmatch(STYLING.sub(r"\1", text).strip("$ "))
    return (found[1].upper(), found[2] or "") if found else None


def _named(answer: str, options: Options) -> list[str]:
    """Return the letters of the options that the answer names, by letter, by text or by both."""
    texts = dict(zip(ascii_uppercase, options, strict=False))
    values = {letter: canonical(text) for letter, text in texts.items()}
    named = [letter for letter, value in values.items() if value == canonical(answer)]
    named = [each for each in named if tidy(texts[each]) == tidy(answer)] or named
    letter, text = _lettered(answer) or ("", "")
    if letter in values and (not text or canonical(text) == values[letter]):
        # Among upper-case labels, a bare `b` that is also an option's text is that text.
        return named if named and answer.islower() else [letter, *named]
    return named

"""The verifier for multiple choice: a response must name one option, by letter or by text."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from outrider.rewards.final_answer import after_thinking, stated_answer
from outrider.rewards.notation import canonical
from outrider.rewards.text import plain_text
from outrider.rewards.verifier import CORRECT, NO_ANSWER, Attempt, BuiltIn, Grade, wrong

LETTERED = re.compile(
    r"(?:(?:option|choice) )?\$?[(\[]?([a-z])(?![\w'])[)\]]?\$?\**([.):,]?) ?(.*)"
)
ANOTHER = re.compile(r"\b(?:or|and|nor)\b[ (]*[a-z]\b|^[ ,/&(]*[a-z]\)?(?:$|[ ,/])|\([a-z]\)")
LONGEST_ANSWER = 2000


def chosen_letter(answer: str, options: Sequence[str]) -> str | None:
    """Return the letter of the one option that an answer names, or None."""
    text, letters = plain_text(answer), ascii_uppercase[: len(options)]
    lettered = LETTERED.fullmatch(text)
    if lettered and lettered[1].upper() not in letters:
        lettered = None
    if lettered and not lettered[3]:
        return lettered[1].upper()
    if named := _letters_with_text(text, options):
        return named[0]
    if not lettered:
        return None
    letter, rest = lettered[1].upper(), lettered[3]
    if named := _letters_with_text(rest.strip("()"), options):
        return letter if letter in named else None
    # "A good guess is..." names no option, and "B or C" names more than one.
    is_word = letter in "AI" and not lettered[2] and text[0] not in "(["
    return None if is_word or ANOTHER.search(rest) else letter


def _letters_with_text(text: str, options: Sequence[str]) -> list[str]:
    value = canonical(text)
    pairs = zip(ascii_uppercase, options, strict=False)
    return [letter for letter, option in pairs if canonical(plain_text(option)) == value]


class ChoiceVerifier(BuiltIn):
    """Gives 1 to a response that names the correct option, and 0 to any other."""

    def start(self, attempt: Attempt) -> Grade:
        problem, completion, response = attempt
        text, options = after_thinking(response, problem.opens_thinking), problem.checks
        answer = stated_answer(text, completion.finished)
        if not answer and completion.finished and "\n" not in text.strip():
            answer = text.strip()
        letter = answer and len(answer) < LONGEST_ANSWER and chosen_letter(answer, options)
        if not letter:
            return NO_ANSWER
        assert problem.answer
        given, right = (options[ascii_uppercase.index(each)] for each in (letter, problem.answer))
        # Texts are compared, and not letters, because some datasets list an option twice.
        return CORRECT if given == right else wrong(letter)

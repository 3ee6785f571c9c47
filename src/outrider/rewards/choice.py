"""The verifier for multiple choice: a response must name one option, by letter or by text."""

import re
from collections.abc import Sequence
from functools import cache, partial
from string import ascii_uppercase

from outrider.rewards.final_answer import stated_option
from outrider.rewards.notation import canonical
from outrider.rewards.text import plain_text
from outrider.rewards.verifier import CORRECT, NO_ANSWER, Attempt, BuiltIn, Grade, wrong

LETTERED = re.compile(
    r"(?:(?:option|choice) )?\$?[(\[]?([a-z])(?![\w'])[)\]]?\$?\**([.):,]?) ?(.*)"
)
ANOTHER = re.compile(
    r"\b(?:or|and|nor|maybe|perhaps|possibly)\b[ (]*(?:option |choice )?[a-z]\b"
    r"|^[ ,;/&(或和、]*[a-z]\)?(?:$|[ ,/])|\([a-z]\)| [a-z][.):] \S"
    r"|^[ ,(]*(?:or|maybe|perhaps|possibly)\b"
)
REJECTED = re.compile(r"(?:is |seems )?(?:wrong|incorrect|false)\b|is(?: not|n't)|can(?:not|'t)")
LONGEST_ANSWER = 2000


def chosen_letter(answer: str, options: Sequence[str]) -> str | None:
    """Return the letter of the one option that an answer names, or None."""
    if len(answer) >= LONGEST_ANSWER:
        return None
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
    return None if is_word or ANOTHER.search(rest) or REJECTED.match(rest) else letter


def _letters_with_text(text: str, options: Sequence[str]) -> list[str]:
    """Return the letters of the one option, which may be listed twice, that has this text."""
    texts = dict(zip(ascii_uppercase, map(plain_text, options), strict=False))
    if exact := [letter for letter, option in texts.items() if option == text]:
        return exact
    # `canonical` drops units, so the words are compared too, unless one side has none.
    value, words = canonical(text), _words(text)
    named = [
        letter
        for letter, option in texts.items()
        if canonical(option) == value and (not words or _words(option) in (words, []))
    ]
    return named if len({texts[letter] for letter in named}) == 1 else []


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"\\[a-z]+", " ", text))


class ChoiceVerifier(BuiltIn):
    """Gives 1 to a response that names the correct option, and 0 to any other."""

    def start(self, attempt: Attempt) -> Grade:
        problem, completion, text = attempt
        options = problem.checks
        option_of = cache(partial(chosen_letter, options=options))
        letter = stated_option(text, completion.finished, option_of) if text.strip() else None
        if not letter:
            return NO_ANSWER
        assert problem.answer
        given, right = (options[ascii_uppercase.index(each)] for each in (letter, problem.answer))
        # Texts are compared, and not letters, because some datasets list an option twice.
        return CORRECT if given == right else wrong(letter)

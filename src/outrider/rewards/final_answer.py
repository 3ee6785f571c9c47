"""Extracting a response's final answer. docs/rewards.md states the rules."""

import re
from collections.abc import Callable
from typing import NamedTuple

from outrider.rewards.announcements import announcements, first_clause, has_rival, only_answer
from outrider.rewards.reasoning import after_thinking

BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\[\\{}]|[{}]")
BARE_BOX = re.compile(r"\\boxed +(-?\d+(?:\.\d+)?)(?![\w\\/^])")
TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S)
HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(?=[-$\\(.\d]|[A-Z]\s*$)(?!\d+[.)] +[A-Za-z*])(.+)")
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?(?: \d+/\d+|/\d+)?%?(?!\w)")
CHANGES_NUMBER = re.compile(
    r"[-−+±*/^×÷\\(<>≤≥≠√π∞\d]|illion|thousand|hundred|\bdozen\s*\W?$"
    r"|\b(?:squared|cubed|factorial|pi)\b|\b(?:negative|minus|than|twice|root of|half of) +\$?\0"
)
"""What makes a number, which stands here as NUL, only a part of the result."""
MEASURE = re.compile(
    r" ?°[CF]?| (?:(?:square|cubic|sq) )?"
    r"(?:(?:kilo|centi|milli|micro|nano|deci|mega|giga)?"
    r"(?:meter|metre|liter|litre|gram|second|joule|watt|volt|newton|byte)s?"
    r"|(?:minute|hour|day|week|month|year|mile|yard|pound|ounce|ton|tonne|gallon|quart|pint|cup"
    r"|acre|hectare|radian|cent|min|sec|gal|mol|yd)s?|inch(?:es)?|feet|foot|oz|mi|percent"
    r"|degrees?(?: Celsius| Fahrenheit)?|increase|decrease|[apAP]\.?[mM]"
    r"|[b-df-hj-np-tv-xzB-DF-HJ-NP-TV-XZ]{1,3}|[yz]|[\u4e00-\u9fff]+)"
    r"(?: per (?:second|minute|hour))?(?![\w'’])"
)
"""What follows a number in a sentence and is part of its value: a unit, a letter or a direction."""
HEDGE = re.compile(r"\b(?:not|no|never|cannot|or|maybe|perhaps|possibly)\b|n't", re.I)
JOINS_BOXES = re.compile(
    r"(?:[\s$,;/*()，、；或者和]|\\[()\[\],; ]|\\q?quad|\\text\{[\w ,]{0,20}\}"
    r"|\b(?i:and|or|maybe|perhaps|possibly|alternatively|else)\b|\.(?= Or\b))*"
)
DOUBT = re.compile(r"maybe|perhaps|possibly", re.I)
GUESS_BEFORE = re.compile(
    r"(?:(?:\d|\b[A-J])[$)*]*,? or (?:maybe|perhaps|possibly)|\b[Ee]ither [$(]?[-\w./]+[$)]? or)"
    r"[\s$*]*(?:\\[(\[])?\s*\Z"
)
ASSIGNS = re.compile(r"\$?[A-Za-z](?:_\w)? *=[^=]*(?:, *[A-Za-z](?:_\w)? *=[^=]*)*")
LATER_OPTION = re.compile(r"\(?[B-E][):] ")
STARTS_IN_WORDS = re.compile(r"(?:[aAI] )?[A-Za-z][a-z']+(?![\w(^])")


class Box(NamedTuple):
    """The content of a LaTeX box, and the span of the whole box in the text."""

    content: str
    start: int
    end: int


def boxes(text: str) -> list[Box]:
    """Return the innermost closed, non-empty boxes. A box that is left open hides no later one."""
    found, depth, opening = [], 0, None
    for match in BOX_OR_BRACE.finditer(text):
        if len(match[0]) > 2:
            opening, depth = match, 1
        elif opening and match[0] not in ("\\{", "\\}", "\\\\"):
            depth += -1 if match[0] == "}" else 1
            if depth == 0:
                if content := text[opening.end() : match.start()].strip():
                    found.append(Box(content, opening.start(), match.end()))
                opening = None
    return found


def final_answer(response: str, finished: bool = True, opens_thinking: bool = False) -> str | None:
    """Return the final answer of a response to a math problem, or None if it has no clear one.

    If no answer is marked or announced, the result in a finished response's last sentence counts.
    """
    text = after_thinking(response, opens_thinking)
    if (marked := _marked(text, finished, _value)) is not None:
        return marked or None
    found = announcements(text if finished else _whole_sentences(text))
    closing = _closing_result(text) if finished and all(each.aside for each in found) else None
    return closing or only_answer(found, _value, lambda clause: not STARTS_IN_WORDS.match(clause))


def stated_answer(text: str, finished: bool = True) -> str | None:
    """Return the answer, of any kind, that the text marks or announces, if there is just one."""
    if (marked := _marked(text, finished, str)) is not None:
        return marked or None
    found = announcements(text if finished else _whole_sentences(text))
    return only_answer(found, str, lambda clause: clause.count(" ") < 5)


def stated_option(text: str, finished: bool, option_of: Callable[[str], str | None]) -> str | None:
    """Return the one option that a reply names. `option_of` reads an answer as an option.

    A finished reply of one line that states nothing is itself the answer.
    """
    if (marked := _marked(text, finished, str)) is not None:
        return option_of(marked) if marked else None
    if found := announcements(text if finished else _whole_sentences(text)):
        return only_answer(found, option_of, lambda clause: bool(option_of(clause)))
    line = text.strip()
    clause, rest = first_clause(line)
    return (
        option_of(line) if finished and "\n" not in line and not has_rival(clause, rest) else None
    )


def _marked(text: str, finished: bool, read_clause: Callable[[str], str]) -> str | None:
    """Return the answer that is boxed, else tagged, else after `####`. It is "" for a hedge."""
    if (boxed := _last_boxes(BARE_BOX.sub(r"\\boxed{\1}", text))) is not None:
        return boxed
    if tags := list(TAGGED.finditer(text)):
        answer = tags[-1][1].strip()
        earlier = tags[-2] if len(tags) > 1 and tags[-2][1].strip() != answer else None
        between = text[earlier.end() : tags[-1].start()] if earlier else ""
        return "" if between.strip() and JOINS_BOXES.fullmatch(between) else answer
    if "####" in text and (found := HASHES.findall(text if finished else _whole_sentences(text))):
        clause, rest = first_clause(found[-1])
        return "" if has_rival(clause, rest) else read_clause(clause)
    return None


def _whole_sentences(text: str) -> str:
    """Return a truncated text without its unfinished sentence, where a number may be cut short."""
    return text[: max((match.end() for match in SENTENCE_END.finditer(text)), default=0)]


def _last_boxes(text: str) -> str | None:
    """Return the last box's content, joined with that of the boxes directly before it.

    Boxes that stand side by side count as one list, so that a row of guesses earns nothing.
    Returns "" if the box is offered as one guess of two.
    """
    found = boxes(text)
    if not found:
        return None
    run, doubts = found[-1:], False
    for box in reversed(found[:-1]):
        if not (joint := JOINS_BOXES.fullmatch(text, box.end, run[-1].start)):
            break
        doubts |= box.content != run[-1].content and bool(DOUBT.search(joint[0]))
        run.append(box)
    answer = ", ".join(dict.fromkeys(box.content for box in reversed(run)))
    start, end = run[-1].start, run[0].end
    doubts |= bool(GUESS_BEFORE.search(text, max(0, start - 40), start))
    return "" if doubts or has_rival(answer, text[end:]) else answer


def _value(clause: str) -> str:
    """Return the value that a clause states. An assignment keeps its variable."""
    if "=" in clause and len(clause) < 200 and ASSIGNS.fullmatch(clause):
        return clause
    return _stated_result(clause) or clause


def _closing_result(text: str) -> str | None:
    sentence = SENTENCE_END.split(text.strip())[-1]
    complete = "=" in sentence or sentence.endswith((".", "!")) or NUMBER.fullmatch(sentence)
    return _stated_result(sentence) if complete and not LATER_OPTION.match(sentence) else None


def _stated_result(sentence: str) -> str | None:
    """Return the only number after the last `=`, or in the sentence if it has no `=`.

    The number keeps its unit. Returns None if the sentence hedges or leaves something to compute.
    """
    result = sentence.rpartition("=")[2].replace("**", "")
    numbers = NUMBER.findall(result)
    if len(numbers) != 1 or HEDGE.search(sentence):
        return None
    rest = NUMBER.sub("\0", result)
    if CHANGES_NUMBER.search(rest):
        return None
    measure = MEASURE.match(rest.rpartition("\0")[2].removeprefix("$"))
    return numbers[0] + (measure[0] if measure else "")

"""Extracting a response's final answer. docs/rewards.md states the rules."""

import re
from collections.abc import Callable
from typing import NamedTuple

BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\[\\{}]|[{}]")
BARE_BOX = re.compile(r"\\boxed +(-?\d+(?:\.\d+)?)(?![\w\\/^])")
TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S)
HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(?=[-$\\(.\d]|[A-Z]\s*$)(?!\d+[.)] +[A-Za-z*])(.+)")
ANNOUNCED = re.compile(
    r"(?:\b(?i:answer)\b[ *]*(?:is\b[ *]*:?|:)|^A:|答案[是为：]+)[\s*]*(.+)", re.M
)
CLAUSE_END = re.compile(r"[.!;](?:\s|$)|。|, (?=[a-z]{2})")
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?(?: \d+/\d+|/\d+)?%?(?!\w)")
ARITHMETIC = re.compile(r"[-+*/^×÷\\(]")
HEDGE = re.compile(r"\b(?:not|no|never|cannot|or|maybe|perhaps)\b|n't", re.I)
JOINS_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\],;]|\\q?quad|\b(?:and|or)\b|\\text\{ *\w+ *\})*")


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


def after_thinking(response: str, opens_thinking: bool = False) -> str:
    """Return the text after the last `</think>`, up to any new `<think>`.

    `opens_thinking` means that the prompt ended in `<think>`, so a response that never closes it
    has no such text.
    """
    _, closed, text = response.rpartition("</think>")
    return "" if opens_thinking and not closed else text.partition("<think>")[0]


def final_answer(response: str, finished: bool = True, opens_thinking: bool = False) -> str | None:
    """Return the final answer of a response to a math problem, or None if it has no clear one.

    If no answer is marked or announced, the result in a finished response's last sentence counts.
    """
    text = after_thinking(response, opens_thinking)
    if stated := _statements(text, finished, lambda clause: _stated_result(clause) or clause):
        return _only(stated)
    return _closing_result(text) if finished else None


def stated_answer(text: str, finished: bool = True) -> str | None:
    """Return the answer, of any kind, that the text marks or announces, if there is just one."""
    return _only(_statements(text, finished, str))


def _only(answers: set[str]) -> str | None:
    return (answers.pop() or None) if len(answers) == 1 else None


def _statements(text: str, finished: bool, read_clause: Callable[[str], str]) -> set[str]:
    """Return the text's stated answers: boxed, else tagged, else after `####`, else in words."""
    if boxed := _last_boxes(BARE_BOX.sub(r"\\boxed{\1}", text)):
        return {boxed}
    if tagged := TAGGED.findall(text):
        return {tagged[-1].strip()}
    if not finished:
        # Truncation may have cut a number short, so the unfinished sentence does not count.
        text = text[: max((match.end() for match in SENTENCE_END.finditer(text)), default=0)]
    found = HASHES.findall(text)[-1:]
    if not found and ("A:" in text or "答案" in text or "answer" in text.lower()):
        sentences = re.split(r"(?<=[.!?])\s+", text)
        found = [match[1] for sentence in sentences for match in ANNOUNCED.finditer(sentence)]
    return {read_clause(CLAUSE_END.split(each, maxsplit=1)[0].strip(" *")) for each in found}


def _last_boxes(text: str) -> str | None:
    """Return the last box's content, joined with that of the boxes directly before it.

    Boxes that stand side by side count as one list, so that a row of guesses earns nothing.
    """
    found = boxes(text)
    run = found[-1:]
    for box in reversed(found[:-1]):
        if not JOINS_BOXES.fullmatch(text, box.end, run[-1].start):
            break
        run.append(box)
    return ", ".join(dict.fromkeys(box.content for box in reversed(run))) or None


def _closing_result(text: str) -> str | None:
    sentence = SENTENCE_END.split(text.strip())[-1]
    complete = "=" in sentence or sentence.endswith((".", "!")) or NUMBER.fullmatch(sentence)
    return _stated_result(sentence) if complete else None


def _stated_result(sentence: str) -> str | None:
    """Return the only number after the last `=`, or in the sentence if it has no `=`.

    Returns None if the sentence hedges or leaves something to compute.
    """
    result = sentence.rpartition("=")[2].replace("**", "")
    numbers = NUMBER.findall(result)
    if len(numbers) != 1 or HEDGE.search(sentence):
        return None
    rest = NUMBER.sub(" ", result)
    part_of_more = ARITHMETIC.search(rest) or re.search(r"\d|√|π|[mb]illion|thousand|hundred", rest)
    return None if part_of_more else numbers[0]

"""Answers that are announced in words, as in "the answer is 7", and the hedges that undo them."""

import re
from collections.abc import Callable
from typing import NamedTuple

ANNOUNCER = re.compile(
    r"\b(?P<final>(?i:final) )?(?i:answer)\b[ *]*(?:is\b[ *]*:?|:)"
    r"|\b(?i:(?:correct|right|best) (?:option|choice))\b[ *]*(?:is\b[ *]*:?|:)"
    r"|^(?P<turn>A:)|(?P<last>最终)?答案[是为：:]+|故选[：:]?",
    re.M,
)
MAY_ANNOUNCE = ("answer", "a:", "option", "choice", "答案", "故选")
LINE = re.compile(r"([\s*]*)(.*)")
CLAUSE_END = re.compile(
    r"[.!?](?:\s|$)|。|;(?:\s(?=[A-Za-z][a-z])|\s*$)"
    r"|, (?=[a-z]{2})(?!(?:or|maybe|perhaps|possibly)\b|and [-$\\(]*(?:\d|[A-J]\b))"
)
SUPPOSES = re.compile(r"\b(?:if|whether|suppose|assume|assuming)(?: that)? (?:\w+ ){1,2}\Z", re.I)
ALTERNATIVE = re.compile(r"\bor,? (?:(?:maybe|perhaps|possibly|else|the) ){1,2}\Z", re.I)
ONLY_LEADS_IN = re.compile(r"(?:[\W_]|\b(?:the|my|our|so|thus|therefore|final|correct)\b)*", re.I)
REMARK = re.compile(
    r"(?:(?:indeed|also|still|therefore|thus|now|\w+ly) )?"
    r"(?:consistent|correct|right(?! angle| tri)|reasonable|plausible|valid|verified|confirmed"
    r"|unique|unchanged|the same|as (?:expected|follows|above)|in line with|supported by)\b"
    r"(?![ :,]*(?:at |as |and (?:is |equals )?)?[-$\\]*\d)"
    r"|let(?:'s|’s| us| me)\b",
    re.I,
)
"""What is said about an answer, or leads up to one, without giving one."""
WALK = re.compile(
    r"[\s*-]*\(?A[.):].{0,500}\n[\s*-]{0,20}\(?B[.):]"
    r"|[\s*-]*\(?A[.):] [^.\n]{1,100}[ .]\(?B[.):] [^.\n]{1,100}[ .]\(?C[.):] "
)
SECOND_LABEL = re.compile(r"^(?:A:.*\s|[ *]{0,9})B:", re.M)
GUESS = r"(?:option |choice )?[(*$]*(?P<guess>-?\d+(?:[.,/]\d+)*|[B-HJ]\b|[AI]\b(?! [a-z]|'))"
CLOSING = r"(?:[\s$*).,;(—-]|\\[)\]]){0,12}"
RIVAL = re.compile(
    rf"{CLOSING}(?i:(?:(?:or|but|though|although|however),? )?(?:it |the answer )?"
    r"(?:maybe|perhaps|possibly|(?:could|might|may) (?:also |well |equally )?be)"
    rf"(?: it(?:'s| is))?|(?<=\. )or) {GUESS}(?![ ]*[-+*/×=])"
)
ALSO = re.compile(
    rf"{CLOSING}(?i:(?:and|but|though|although|however),? )?{GUESS}[)*$]* "
    r"(?:is (?:also|equally) (?:possible|plausible|correct|right|likely)|also works)"
)
OR_LETTER = re.compile(rf"{CLOSING}(?:or|或者?) ?{GUESS}")
LETTER = re.compile(r"(?:\\text\w*\{)?\(?([A-J])\)?\}?")


class Announcement(NamedTuple):
    """The clause that follows "the answer is" or the like."""

    clause: str
    final: bool
    """It is called the final answer."""
    aside: bool
    """It is a remark on an answer, or the start of the working."""
    hedged: bool


def announcements(text: str) -> list[Announcement]:
    """Return a text's announcements in order, without questions, suppositions and option lists."""
    lowered = text.lower()
    if not any(word in lowered for word in MAY_ANNOUNCE):
        return []
    matches = list(ANNOUNCER.finditer(text))
    if "B:" in text:
        # An "A:" that a "B:" follows is an option's label.
        listed = max((match.end() for match in SECOND_LABEL.finditer(text)), default=0)
        matches = [match for match in matches if not match["turn"] or match.start() > listed]
    found: list[Announcement] = []
    indent = len(text) - len(text.lstrip(" \n*#"))
    ends = [match.start() for match in matches[1:]] + [len(text)]
    for match, end in zip(matches, ends, strict=False):
        line = LINE.match(text, match.end(), end)
        assert line
        clause, rest = first_clause(line[2])
        lead = max(0, match.start() - 40)
        if (
            not clause
            or (end < len(text) and line.end() == end and ONLY_LEADS_IN.fullmatch(line[2]))
            or (rest.startswith("?") and match[0][-1] != ":")
            or SUPPOSES.search(text, lead, match.start())
            or (("\n" in line[1] or "C" in line[2]) and WALK.match(text, line.start(2), end))
        ):
            continue
        # A base model writes "Answer:" and then its working, on the same line.
        heads = match.start() == indent and match[0][-1] == ":" and clause.count(" ") > 2
        aside = REMARK.match(clause) or (heads and rest[:1] == "." and re.search(r"\d", rest))
        hedged = has_rival(clause, rest + text[line.end() : min(line.end() + 80, end)])
        hedged |= bool(found and ALTERNATIVE.search(text, lead, match.start()))
        final = bool(match["final"] or match["last"])
        found.append(Announcement(clause, final, bool(aside), hedged))
    return found


def only_answer(
    found: list[Announcement], read: Callable[[str], str | None], is_clear: Callable[[str], bool]
) -> str | None:
    """Return the answer on which the announcements agree, as `read` reads it, or None.

    Asides do not count beside anything else. Nor does what comes before a final answer, or what is
    vague and comes before a clear one.
    """
    found = [each for each in found if not each.aside] or found
    if len(found) > 1:
        clear = [n for n, each in enumerate(found) if is_clear(each.clause)]
        if clear:
            finals = [n for n in clear if found[n].final]
            kept = [n for n in clear[:-1] if n >= (finals[0] if finals else 0)]
            found = [found[n] for n in kept] + found[clear[-1] :]
    answers = {None if each.hedged else read(each.clause) for each in found}
    return (answers.pop() or None) if len(answers) == 1 else None


def first_clause(line: str) -> tuple[str, str]:
    """Return a line's first clause without emphasis around it, and the rest of the line."""
    end = match.start() if (match := CLAUSE_END.search(line)) else len(line)
    return line[:end].strip().strip(" *"), line[end:]


def has_rival(answer: str, after: str) -> bool:
    """Whether the text after an answer offers another as a second guess.

    A plain "or" counts only between two options, since "1/2, or 0.5" is one answer.
    """
    letter = LETTER.fullmatch(answer)
    if rival := RIVAL.match(after) or ALSO.match(after):
        return rival["guess"] != (letter[1] if letter else answer.strip("$"))
    other = letter and OR_LETTER.match(after)
    return bool(letter and other and other["guess"].isalpha() and other["guess"] != letter[1])

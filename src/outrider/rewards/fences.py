"""Finding the fenced code blocks in Markdown."""

import re
from typing import NamedTuple

FENCE = re.compile(r"```+[ \t]*([\w+-]*)[ \t]*\r?\n|```+")


class Block(NamedTuple):
    """A fenced block: its language tag in lower case, which may be empty, and its content."""

    language: str
    text: str


def fenced_blocks(text: str) -> list[Block]:
    """Return the closed blocks.

    A fence in the middle of a block's line is part of its content, and one that a sentence only
    mentions opens nothing.
    """
    fences = list(FENCE.finditer(text))
    untagged = [0] * (len(fences) + 1)  # how many fences in a row, from each on, name no language
    for index in reversed(range(len(fences))):
        untagged[index] = 0 if fences[index][1] else untagged[index + 1] + 1
    blocks, opening = [], None
    for fence, ahead in zip(fences, untagged, strict=False):
        if opening is None or _was_mentioned(text, opening, fence, ahead):
            opening = fence
        elif not fence[1] and (fence[0].endswith("\n") or _at_edge(text, fence, opening)):
            blocks.append(Block((opening[1] or "").lower(), text[opening.end() : fence.start()]))
            opening = None
    return blocks


def _was_mentioned(text: str, opening: re.Match[str], fence: re.Match[str], ahead: int) -> bool:
    """Return whether `opening` was only prose, as `fence` opens a block and nothing closes it."""
    opens = fence[0].endswith("\n") and ahead % 2 == 0
    if not opening[0].endswith("\n"):
        return opens and (bool(fence[1]) or _starts_line(text, fence))
    if not opens or _starts_line(text, opening) or not _starts_line(text, fence):
        return False
    return bool(fence[1]) or not text[opening.end() : fence.start()].strip()


def _starts_line(text: str, fence: re.Match[str]) -> bool:
    before = text[max(0, fence.start() - 16) : fence.start()].rstrip(" \t")
    return before.endswith("\n") or (not before and fence.start() <= 16)


def _at_edge(text: str, fence: re.Match[str], opening: re.Match[str]) -> bool:
    starts_line = _starts_line(text, fence)
    inline = not opening[0].endswith("\n")
    return starts_line or inline or not text[fence.end() : fence.end() + 16].strip()

"""Finding the fenced code blocks in Markdown."""

import re
from typing import NamedTuple

FENCE = re.compile(r"```+[ \t]*([\w+-]*)[ \t]*\r?\n|```+")


class Block(NamedTuple):
    """A fenced block: its language tag in lower case, which may be empty, and its content."""

    language: str
    text: str


def fenced_blocks(text: str) -> list[Block]:
    """Return the closed blocks. A fence in the middle of a block's line is part of its content."""
    blocks, opening = [], None
    for fence in FENCE.finditer(text):
        if opening is None:
            opening = fence
        elif not fence[1] and (fence[0].endswith("\n") or _at_edge(text, fence, opening)):
            blocks.append(Block((opening[1] or "").lower(), text[opening.end() : fence.start()]))
            opening = None
    return blocks


def _at_edge(text: str, fence: re.Match[str], opening: re.Match[str]) -> bool:
    starts_line = text[max(0, fence.start() - 16) : fence.start()].rstrip(" \t").endswith("\n")
    inline = not opening[0].endswith("\n")
    return starts_line or inline or not text[fence.end() : fence.end() + 16].strip()

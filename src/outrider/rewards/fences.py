"""Markdown's fenced blocks."""

import re
from typing import NamedTuple

FENCE = re.compile(r"```+[ \t]*([\w+-]*)[ \t]*\r?\n|```+")


class Block(NamedTuple):
    language: str
    text: str


def fenced_blocks(text: str) -> list[Block]:
    """Closed blocks only. A fence in the middle of a line of a block belongs to that block."""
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

"""Telling a response's reasoning from its reply, by the markers that models put around it."""

import re
from functools import cache

from outrider.types import Markers, Problem

TAG_NAMES = ("think", "thinking", "thought", "reasoning", "scratchpad", "seed:think", "mm:think")
COMMON: tuple[Markers, ...] = (
    *((f"<{name}>", f"</{name}>") for name in TAG_NAMES),
    *((f"<{name.upper()}>", f"</{name.upper()}>") for name in TAG_NAMES[:4]),
    ("[THINK]", "[/THINK]"),  # Mistral
    ("◁think▷", "◁/think▷"),  # Kimi
    ("<|channel|>analysis", "<|channel|>final"),  # gpt-oss
    ("<|channel|>commentary", "<|channel|>final"),
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<unused94>", "<unused95>"),  # MedGemma
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
    ("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<start_working_out>", "<end_working_out>"),
)
IN_WORDS: tuple[Markers, ...] = (
    ("Here is my thought process:", "Here is my response:"),  # Granite 3.2
    ("Here's my thought process:", "Here's my response:"),
    ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
)
"""Any model may write these openings, so one that is left open counts only if the model's own."""
BARE_CHANNELS = re.compile(r"analysis(?=[A-Z])")
"""How a response of gpt-oss begins once its special tokens are removed."""
CLOSE_ONLY = ("assistantfinal", "[BEGIN FINAL RESPONSE]", "<|START_RESPONSE|>")
REPLY_START = re.compile(
    r"(?: ?<\|constrain\|>\w*)?<\|message\|>|\s*(?:<\|begin_of_solution\|>|<response>)"
)
REPLY_END = re.compile(
    r"<\|(?:end|return|END_RESPONSE|end_of_solution)\|>|\[END FINAL RESPONSE\]|</response>\s*\Z"
)


def reply_to(problem: Problem, response: str) -> str:
    """Return a response to the problem without its reasoning."""
    return after_thinking(response, problem.opens_thinking, problem.thinking_markers)


def after_thinking(
    response: str, opens_thinking: bool = False, markers: tuple[Markers, ...] = ()
) -> str:
    """Return the reply: the text after the last block of reasoning, up to any that is left open.

    `markers` are recognised beside the common ones. `opens_thinking` means that the prompt left a
    block open, so a response that never closes it has no reply. That block's markers come first.
    """
    bare = BARE_CHANNELS.match(response)
    if not _any_marker(markers).search(response):
        return "" if opens_thinking or bare else response
    if opens_thinking and markers and markers[0][1] not in response:
        return ""
    start, end = max(_end_of_last(closer, response) for closer in CLOSE_ONLY), len(response)
    spoken = [p for p in IN_WORDS if response.lstrip().startswith(p[0]) and p[1] in response]
    for opener, closer in (*markers, *COMMON, *spoken):
        closed = _end_of_last(closer, response)
        start = max(start, closed)
        if (reopened := response.find(opener, closed)) >= 0:
            end = min(end, reopened)
    if not start:
        return "" if opens_thinking or bare else response[:end]
    if wrapper := REPLY_START.match(response, start):
        start = wrapper.end()
    return REPLY_END.split(response[start:end], maxsplit=1)[0]


def left_open(text: str, markers: tuple[Markers, ...] = ()) -> Markers | None:
    """Return the markers of a block of reasoning that the text opens and does not close."""
    return next((p for p in (*markers, *COMMON) if text.rfind(p[0]) > text.rfind(p[1])), None)


def _end_of_last(marker: str, text: str) -> int:
    position = text.rfind(marker)
    return position + len(marker) if position >= 0 else 0


@cache
def _any_marker(markers: tuple[Markers, ...]) -> re.Pattern[str]:
    every = {each for pair in (*markers, *COMMON, *IN_WORDS, CLOSE_ONLY) for each in pair}
    return re.compile("|".join(map(re.escape, sorted(every))))

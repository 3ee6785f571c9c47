"""Recognising chat markup: a model's reasoning markers, and prompts that hold turns already."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from outrider.rewards.final_answer import stated_answer
from outrider.rewards.reasoning import COMMON, IN_WORDS, after_thinking, left_open
from outrider.types import Markers, Messages

TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?g?[A-Z_]{3,40}\]|◁[^◁▷\s]{1,40}▷")
NAMES_REASONING = re.compile(r"think|thought|reason", re.I)
CLOSES = re.compile(r"/|(?<![a-z])(?:end|stop|close|suffix)(?![a-z])", re.I)
OPENS = re.compile(r"(?<![a-z])(?:begin|start|open|prefix)(?![a-z])", re.I)

USER_TURN = re.compile(
    r"<\|im_start\|>user(?:\n|<\|im_sep\|>)|<start_of_turn>user\n|<\|turn>user\n|<seed:bos>user\n"
    r"|<\|(?:start_header_id|header_start|start_of_role)\|>user<\|\w+\|>\n*|\[INST\] ?"
    r"|<[|｜](?:[Uu]ser|USER_TOKEN)[|｜]>\n?|<\|start\|>user<\|message\|>"
)
TURN_END = re.compile(
    r"<\|(?:im_end|eot_id|eot|end|end_of_text|endoftext|END_OF_TURN_TOKEN)\|>|<end_of_turn>"
    r"|<turn\|>|<seed:eos>| ?\[/INST\]|(?:</s>)?\n?<[|｜][Aa]ssistant[|｜]>"
)
PLAIN_USER_TURN = re.compile(r"(?:^|(?<=\. ))(?:User|Human): ?", re.M)
PLAIN_TURN_END = re.compile(r"\sAssistant:")

LONGEST_PREFILL = 200
LEADS_ON = re.compile(
    r"(?:[:,{(=]|\bis|\.\.\.|…|<[^<>/\s]+>|\A```\w*|\n```\w+|\bstep[ -]by[ -]step\.?)\Z"
    r"|\A(?:(?:Okay|OK|Sure|Alright|First),? )?[Ll]et(?:'s| me| us) [a-z ]+\.?\Z"
)


class Turns(NamedTuple):
    """A prompt that holds its chat template, cut around the text of the user's last turn."""

    before: str
    question: str
    after: str
    """The end of that turn, the start of the assistant's, and any prefill."""


def written_turns(text: str, turn_end: str = "") -> Turns | None:
    """Return the parts of a prompt that holds a chat template, or None for any other prompt.

    `turn_end` is what the model's own template puts between the user's text and the reply.
    A prompt that only quotes markup does not begin with it.
    """
    if TAG.match(text.lstrip()):
        users = list(USER_TURN.finditer(text))
        if users and (end := TURN_END.search(text, users[-1].end())):
            return _cut(text, users[-1].end(), end.start())
    if turn_end and turn_end in text:
        end_at = text.rindex(turn_end)
        if TAG.match(text.lstrip()) or _awaits_reply(text[end_at + len(turn_end) :]):
            return _cut(text, 0, end_at)
    if "Assistant:" in text and (users := list(PLAIN_USER_TURN.finditer(text))):
        end = PLAIN_TURN_END.search(text, users[-1].end())
        if end and _awaits_reply(text[end.end() :]):
            return _cut(text, users[-1].end(), end.start())
    return None


def in_question(text: str, change: Callable[[str], str], turn_end: str = "") -> str:
    """Return the text with `change` applied to it, or to the user's last turn if it holds turns."""
    turns = written_turns(text, turn_end)
    return turns.before + change(turns.question) + turns.after if turns else change(text)


def is_prefill(content: str) -> bool:
    """Whether an assistant's message is the start of a reply, as opposed to a worked solution."""
    text = content.strip()
    if not text or len(text) > LONGEST_PREFILL or re.search(r"\d", text):
        return False
    if stated_answer(re.sub(r"\\boxed\{\Z|<answer>\Z", "", text)):
        return False
    only_markers = not TAG.sub("", text).strip() and not after_thinking(text).strip()
    return bool(only_markers or left_open(text) or LEADS_ON.search(text))


def thinking_of(
    prompt: str | Messages, rendered: str = "", markers: tuple[Markers, ...] = ()
) -> tuple[bool, tuple[Markers, ...]]:
    """Return a problem's `opens_thinking` and `thinking_markers`.

    `rendered` is the prompt as the model reads it, and `markers` are the model's, if known.
    A marker that an instruction only mentions opens nothing.
    """
    text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
        opened = left_open(text, markers)
    else:
        turns = written_turns(text)
        opened = left_open(turns.after, markers) if turns else None
    ending = (rendered or (prompt if isinstance(prompt, str) else "")).rstrip()
    ending = ending.removesuffix("<|message|>")
    opened = opened or next((p for p in (*markers, *COMMON) if ending.endswith(p[0])), None)
    if not opened and rendered and (turns := written_turns(rendered)):
        opened = left_open(turns.after, markers)
    return (True, (opened, *markers)) if opened else (False, markers)


def named_markers(template: str, tokens: Iterable[str]) -> list[Markers]:
    """Return the pairs of tags, in a template or a vocabulary, whose names speak of reasoning."""
    tags = sorted({t for t in (*TAG.findall(template), *tokens) if NAMES_REASONING.search(t)})

    def name(tag: str) -> str:
        return re.sub(r"[\W_]", "", OPENS.sub("", CLOSES.sub("", tag))).lower()

    closers = {name(tag): tag for tag in tags if CLOSES.search(tag)}
    pairs = [(t, closers[name(t)]) for t in tags if name(t) in closers and not CLOSES.search(t)]
    return pairs + [pair for pair in IN_WORDS if pair[0] in template and pair[1] in template]


def shown_markers(render: Callable[[Messages], str]) -> list[Markers]:
    """Return the tags that a chat template puts around a message's reasoning, if it shows that."""
    thought, user = "THE_THOUGHT", {"role": "user", "content": "Q"}
    reply = {"role": "assistant", "content": "R"}
    fields = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
    text = render([user, reply, user, reply | fields])
    before, _, after = text.partition(thought)
    openers, closer = TAG.findall(before), TAG.match(after.lstrip())
    if not (openers and closer and before.rstrip().endswith(openers[-1])):
        return []
    pair = openers[-1], closer[0]
    # Tags that also stand around other text mark turns, and not reasoning.
    rest = re.sub(r"\s*".join(map(re.escape, pair)), "", text)
    return [pair] if all(rest.count(tag) == 1 for tag in pair) else []


def _awaits_reply(reply: str) -> bool:
    return not reply.strip() or is_prefill(reply)


def _cut(text: str, start: int, end: int) -> Turns:
    return Turns(text[:start], text[start:end], text[end:])

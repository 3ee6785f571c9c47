"""Reading a prompt, as text or as chat messages, from a cell, and changing its question."""

import re
from collections.abc import Callable
from typing import Any

from outrider.data import columns
from outrider.data.chat_markup import in_question, is_prefill
from outrider.types import Messages

ROLES = {
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
    "system": "system",
}
"""The role for each `from` of a ShareGPT chat."""
WRITTEN_CHAT = re.compile(r"""\[\s*\{\s*["'](?:role|content|from|value)""")


def text_of(prompt: str | Messages) -> str:
    """Return a prompt's text. For a chat, this is the user's messages."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(message["content"] for message in prompt if message["role"] == "user")


def prompt_of(value: Any) -> str | Messages | None:
    """Return the text or chat messages in a cell, or None if it holds neither.

    Every message that it returns has text as its content.
    """
    if isinstance(value, str) and not WRITTEN_CHAT.match(value):
        return value if value.strip() else None
    chat = list(map(_message, _turns(value)))
    if not chat or not all("role" in m and isinstance(m.get("content"), str) for m in chat):
        return None
    if not any(message.get("tool_calls") for message in chat):
        return chat
    # Arrow gives each message every key, and templates ask only whether `tool_calls` is there.
    return [{key: each for key, each in m.items() if each is not None} for m in chat]


def media_in(value: Any) -> str | None:
    """Return the type, such as `image`, of the first part of a chat's content that is no text."""
    contents = (turn.get("content") for turn in _turns(value))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    kinds = (part.get("type") for part in parts if isinstance(part, dict))
    return next((str(kind) for kind in kinds if kind not in (None, "text")), None)


def ends_in_tool_call(prompt: str | Messages | None) -> bool:
    """Whether the prompt is a chat whose last message calls a tool."""
    return isinstance(prompt, list) and bool(prompt[-1].get("tool_calls"))


def final_reply(prompt: str | Messages | None) -> str | None:
    """Return the content of a chat's last message if it is the assistant's, and no prefill.

    A conversation that was saved complete ends in its solution, which the model must not see.
    """
    ends_in_one = isinstance(prompt, list) and prompt[-1]["role"] == "assistant"
    reply = prompt[-1]["content"] if ends_in_one else None  # type: ignore[index]
    return None if reply and is_prefill(reply) else reply


def extended(prompt: str | Messages, change: Callable[[str], str]) -> str | Messages:
    """Return the prompt with `change` applied to its text, or to the user's last message."""
    if isinstance(prompt, str):
        return in_question(prompt, change)
    last = max((i for i, message in enumerate(prompt) if message["role"] == "user"), default=0)
    content = in_question(prompt[last]["content"], change)
    return [m | {"content": content} if i == last else m for i, m in enumerate(prompt)]


def _turns(value: Any) -> Messages:
    """Return the list of dicts in a cell, or [] if it holds anything else."""
    value = columns.structured(value.tolist() if hasattr(value, "tolist") else value)
    return value if isinstance(value, list) and all(isinstance(t, dict) for t in value) else []


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    """Return a turn with a `role`, and with its text in `content`, where it has them."""
    if "role" not in turn and str(turn.get("from")).lower() in ROLES:
        return {"role": ROLES[turn["from"].lower()], "content": turn.get("value")}
    content = turn.get("content")
    if content is None and turn.get("tool_calls"):
        return turn | {"content": ""}
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return turn | {"content": "".join(part["text"] for part in content)}
    return turn


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str

"""The ways in which models write tool calls, as response templates of `transformers`."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

ResponseTemplate = dict[str, Any]
BY_NAME = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
JSON_IN_TAGS = {  # Hermes, Qwen2.5 and Qwen3
    "open_pattern": r"\s*<tool_call>",
    "close_pattern": r"</tool_call>\s*",
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}
XML_IN_TAGS = {  # Qwen3-Coder and Qwen3.5
    "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^>]+)>",
    "close_pattern": r"</tool_call>\s*",
    "content": "xml-inline",
    "content_args": {
        "tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
        "value_parser": {"name": "text"},
    },
    "transform": BY_NAME,
}
BARE_JSON = {  # Llama 3
    "open_pattern": (
        r'(?:<\|python_tag\|>)?\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]*)",'
        r'\s*"parameters":'
    ),
    "close_pattern": r"\}\s*\Z",
    "content": "json",
    "transform": BY_NAME,
}


def own_templates() -> Iterator[ResponseTemplate]:
    """Yield Outrider's templates. They read a reply that has no end token."""
    for calls in JSON_IN_TAGS, XML_IN_TAGS, BARE_JSON:
        yield {
            "defaults": {"role": "assistant"},
            # Of the text before the reply, only a block of reasoning that is left open counts.
            "start_anchor_pattern": r"(?s)\A.*?(?=(?:<think>\s*)?\Z)",
            "fields": {
                "reasoning_content": {"open": "<think>", "close_pattern": r"</think>\s*"},
                "tool_calls": calls | {"repeats": True},
                "content": {"content": "text"},
            },
        }


def trl_template(tokenizer: Any) -> ResponseTemplate | None:
    """Return TRL's template for the tokenizer, if TRL is installed and has one."""
    if find_spec("trl"):
        with suppress(ImportError, ValueError):
            from trl.chat_template_utils import add_response_schema

            return add_response_schema(copy.copy(tokenizer)).response_template
    return None

"""A model's chat format within an episode: reading its replies, and writing what follows them.

The tokens of an episode are only ever appended to. What follows a reply is therefore cut out of a
short stand-in chat, so it does not matter if the template would write the earlier turns anew.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from outrider.data.chat_markup import TAG
from outrider.data.prompts import PromptBuilder
from outrider.episodes.call_formats import ResponseTemplate, own_templates, trl_template
from outrider.episodes.environment import error_message
from outrider.errors import InputError
from outrider.rewards.reasoning import COMMON
from outrider.types import Ints, Messages

REPLY, RESULT = "THE_REPLY", "THE_RESULT"
QUESTION = {"role": "user", "content": "?"}
WITHHELD = error_message("The result is withheld, because it holds the chat's control tokens.")
NO_TOOLS = (
    "Use a model that was trained to call tools, or an environment that reads plain replies in "
    "its method `on_reply`."
)


class ChatFormat:
    """Converts between the tokens of an episode and its messages."""

    def __init__(self, builder: PromptBuilder, end_tokens: frozenset[int], has_tools: bool) -> None:
        if not builder.templated:
            raise InputError("Tools and environments need a model with a chat template, in use.")
        self.builder, self.tokenizer, self.end_tokens = builder, builder.tokenizer, end_tokens
        self._end = _any_of(self.tokenizer.decode([token]) for token in end_tokens)

        added = self.tokenizer.added_tokens_decoder
        tags = {token.content for token in added.values() if token.special}
        tags |= {self.tokenizer.decode([token]) for token in end_tokens}
        tags |= set(TAG.findall(str(self.tokenizer.chat_template)))
        tags |= {tag for pair in builder.markers for tag in pair if TAG.fullmatch(tag)}
        tags.discard(self.tokenizer.unk_token)
        in_replies = {tag for pair in (*COMMON, *builder.markers) for tag in pair}
        in_replies |= {"<tool_call>", "</tool_call>"}
        # An environment's own text may tell the model how to write a reply.
        self._markup = {"tool": _any_of(tags), "user": _any_of(tags - in_replies)}
        self._control_tokens = [
            number for number, token in added.items() if token.content in tags - in_replies
        ]
        self._template, self._reads_end_token = self._find_template() if has_tools else ({}, False)

    def as_text(self, text: str, role: str) -> str:
        """Return the text with a space put into each piece of chat markup, which makes it text."""
        text = text.encode(errors="replace").decode()  # a tokenizer refuses lone surrogates
        return self._markup[role].sub(lambda tag: f"{tag[0][0]} {tag[0][1:]}".rstrip(), text)

    def decode(self, tokens: Ints) -> str:
        """Return the text of tokens, with their special tokens."""
        return self.tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False)

    def parse(self, reply: str, end: str, before: Ints, schemas: list[Any]) -> dict[str, Any]:
        """Return a reply as a chat message. Raises ValueError if it has a malformed tool call.

        `end` is its end token, and `before` is the prompt or the observation that it follows.
        """
        if not schemas:
            return {"role": "assistant", "content": reply}
        text = reply + end if self._reads_end_token else reply
        return self._parsed(text, self.decode(before), schemas, self._template)

    def observation(
        self, messages: Messages, ended: bool, variables: dict[str, Any]
    ) -> tuple[Ints, Messages]:
        """Return the tokens from the end of a reply to the start of the next, and their messages.

        `ended` says whether the model has written the end token of its reply itself.
        """
        tokens = self._encode(self._after_reply(messages, ended, variables))
        blank = [each | {"content": WITHHELD} for each in messages]
        expected = self._encode(self._after_reply(blank, ended, variables))
        # A tokenizer that normalises text could still make a control token of a look-alike.
        if self._controls_in(tokens) != self._controls_in(expected):
            return expected, blank
        return tokens, messages

    def _after_reply(self, messages: Messages, ended: bool, variables: dict[str, Any]) -> str:
        reply: dict[str, Any] = {"role": "assistant", "content": REPLY}
        if messages[0]["role"] == "tool":
            reply = _call_of(messages[0]["name"])
        marked = [messages[0] | {"content": RESULT}]
        frame = self.builder.render_messages([QUESTION, reply, *marked], **variables)
        start = frame.rfind(REPLY, 0, frame.rfind(RESULT)) + len(REPLY)
        end = self._end.search(frame, start, frame.rfind(RESULT))
        if REPLY not in frame or RESULT not in frame or not (end or reply["content"]):
            role = messages[0]["role"]
            raise InputError(
                f"The model's chat template has no form for a `{role}` turn. {NO_TOOLS}"
            )
        if end:
            start = end.end() if ended else end.start()
        return self.builder.render_messages([QUESTION, reply, *messages], **variables)[start:]

    def _encode(self, text: str) -> Ints:
        return self.builder.encode([text])[0]

    def _controls_in(self, tokens: Ints) -> list[int]:
        return tokens[np.isin(tokens, self._control_tokens)].tolist()

    def _find_template(self) -> tuple[ResponseTemplate, bool]:
        """Return the response template that reads back a call as the chat template writes it."""
        call, result = _call_of("look_up"), {"role": "tool", "name": "look_up", "content": RESULT}
        text = self.builder.render_messages([QUESTION, call, result])
        if REPLY not in text or RESULT not in text:
            raise InputError(f"The model's chat template does not show tool calls. {NO_TOOLS}")
        before = self.builder.render_messages([QUESTION])
        opening = text[: text.rindex(REPLY)]
        reply_at = next((i for i, c in enumerate(before) if opening[i : i + 1] != c), len(before))
        if end := self._end.search(text, len(opening)):
            for template, reads_end_token in self._candidates():
                reply = text[reply_at : end.end() if reads_end_token else end.start()]
                try:
                    message = self._parsed(reply, text[:reply_at], [], template)
                except ValueError:
                    continue
                if message.get("tool_calls") == call["tool_calls"]:
                    return template, reads_end_token
        raise InputError(
            "Outrider cannot read the tool calls of this model. Give its tokenizer a "
            "`response_template`, or install TRL, which has more: pip install 'outrider[trl]'"
        )

    def _candidates(self) -> Iterator[tuple[ResponseTemplate, bool]]:
        if template := getattr(self.tokenizer, "response_template", None):
            yield template, True
        yield from ((template, False) for template in own_templates())
        if template := trl_template(self.tokenizer):
            yield template, True

    def _parsed(
        self, text: str, before: str, schemas: list[Any], template: ResponseTemplate
    ) -> dict[str, Any]:
        try:
            message = self.tokenizer.parse_response(text, template, prefix=before, tools=schemas)
        except (TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError(str(error)) from error
        for call in message.get("tool_calls", ()):
            function = call.get("function") if isinstance(call, dict) else None
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError("it has no name")
            if "arguments" not in function and function.keys() != {"name"}:
                raise ValueError("it has no `arguments`")
            if function.get("arguments") is None:
                function["arguments"] = {}
            if not isinstance(function["arguments"], dict):
                raise ValueError("its arguments are not an object")
        return message | {"content": message.get("content") or ""}


def _call_of(name: str) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": name, "arguments": {"text": REPLY}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, texts), key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

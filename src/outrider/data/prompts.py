"""From a row's prompt to the tokens that the model reads."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from functools import cache, cached_property
from itertools import cycle
from typing import Any

import numpy as np
from jinja2 import TemplateError

from outrider.config.grading import PromptConfig
from outrider.data import chat_markup
from outrider.data.column_mapping import RawExample
from outrider.data.prompt_columns import template_variables, without
from outrider.errors import InputError
from outrider.rewards.reasoning import COMMON, left_open
from outrider.types import Ints, Markers, Messages, Problem

INSTRUCTIONS = {
    "math": "Reason step by step, and write the final answer inside \\boxed{}.",
    "choice": "Reason step by step, and write the letter of your choice inside \\boxed{}.",
    "text": "Write the final answer inside \\boxed{}.",
    "gym": "Write the final answer between <answer> and </answer>.",
    "function": "Write the complete Python code in one ```python block.",
    "pytest": "Write the complete Python code in one ```python block.",
    "stdin": "Write a Python program that reads standard input and prints the result, "
    "in one ```python block.",
}
ASKS_FOR_AN_ANSWER = re.compile(r"\\boxed|####|<answer>|\bAnswer:")
ASKS_FOR_CODE = re.compile(
    r"\b(?:code ?block|code fence|backticks)|```python(?! *\r?\n *def )", re.I
)
PROBE = "THE_QUESTION"
USUAL_ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class PromptBuilder:
    """Turns examples into chat messages, prompt text and token ids.

    Without a tokenizer it can still build messages and plain text.
    """

    config: PromptConfig
    tokenizer: Any = None
    tools: Callable[[RawExample], list[dict[str, Any]]] | None = None
    """Gives the schemas of the tools that an example's episodes may call."""

    @property
    def templated(self) -> bool:
        """Whether prompts go through the tokenizer's chat template."""
        return self.config.chat_template and bool(self.tokenizer and self.tokenizer.chat_template)

    @cached_property
    def markers(self) -> tuple[Markers, ...]:
        """The model's markers of reasoning, from its tokenizer and its chat template."""
        if not self.tokenizer:
            return ()
        template = str(self.tokenizer.chat_template or "")
        found = chat_markup.named_markers(template, self.tokenizer.get_added_vocab())
        found += chat_markup.shown_markers(self._probe)
        return tuple(pair for pair in dict.fromkeys(found) if pair not in COMMON)

    def problems(self, examples: list[RawExample]) -> list[Problem]:
        """Render and tokenise the examples."""
        texts = list(map(self.render, examples))
        thinking = [
            chat_markup.thinking_of(example.prompt, text, self.markers)
            for example, text in zip(examples, texts, strict=True)
        ]
        return [
            Problem(
                example.prompt,
                example.answer,
                tokens,
                dict(example.columns),
                opens_thinking=opens,
                domain=example.domain,
                checks=example.checks,
                thinking_markers=markers,
            )
            for example, (opens, markers), tokens in zip(
                examples, thinking, self.encode(texts), strict=True
            )
        ]

    def render(self, example: RawExample) -> str:
        """Return the example's prompt as the text that the model reads."""
        messages, variables = self.messages(example), self.variables(example)
        if self.tokenizer and (written := self._as_written(example, messages, variables)):
            return written
        text = self.render_messages(messages, **variables)
        if self.tokenizer and any(message.get("tool_calls") for message in messages):
            bare = [{k: v for k, v in m.items() if k != "tool_calls"} for m in messages]
            if text == self.render_messages(bare, **variables):
                raise InputError(
                    f"{example.source}, row {example.number} has tool calls in its chat, and the "
                    f"model has no chat template that shows them."
                )
        for role in dict.fromkeys(m["role"] for m in messages if m["role"] not in USUAL_ROLES):
            marked = [m | {"content": PROBE} if m["role"] == role else m for m in messages]
            if PROBE not in self.render_messages(marked, **variables):
                raise InputError(
                    f"{example.source}, row {example.number} has a message with the role "
                    f"{role!r:.40}, which the model's chat template leaves out."
                )
        has_tools = self.tokenizer and variables.pop("tools", None)
        if has_tools and text == self.render_messages(messages, **variables):
            raise InputError(
                f"{example.source}, row {example.number} has tools, and the model has no chat "
                f"template that shows them. {without('tools')}"
            )
        return text

    def variables(self, example: RawExample) -> dict[str, Any]:
        """Return the chat template variables, such as `tools`, that the example sets."""
        variables = template_variables(example.columns, self.config.ignore_columns)
        if self.tools and (schemas := self.tools(example)):
            variables["tools"] = schemas
        return variables

    def render_messages(self, messages: Messages, /, **variables: Any) -> str:
        """Apply the chat template, or join the messages with blank lines if none is used.

        The template treats a final assistant message as a prefill for the model to continue.
        """
        if not self.templated:
            return "\n\n".join(message["content"] for message in messages)
        config, prefilled = self.config, messages[-1]["role"] == "assistant"
        template = self.tokenizer.get_chat_template(tools=variables.get("tools"))
        options = {
            "chat_template": _with_fixed_date(template, config.template_date),
            **config.template_options,
        }
        if config.thinking is not None:
            options["enable_thinking"] = config.thinking
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
                **options | variables,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The model's chat template refuses a prompt: {error}") from error
        if prefilled and (opened := left_open(messages[-1]["content"], self.markers)):
            # Some templates put an empty block before a reply, though the prefill opens its own.
            opener, closer = map(re.escape, opened)
            prefill = re.escape(messages[-1]["content"].strip())
            text = re.sub(rf"{opener}\s*{closer}\s*(?={prefill}\s*\Z)", "", text)
        return text

    def encode(self, texts: list[str]) -> list[Ints]:
        """Tokenise rendered prompts."""
        if not texts:
            return []
        # A chat template writes its own BOS.
        encoded = self.tokenizer(texts, add_special_tokens=not self.templated, verbose=False)
        return [np.array(ids, dtype=np.int32) for ids in encoded["input_ids"]]

    def messages(self, example: RawExample) -> Messages:
        """Return the example as a chat, with system prompt, few-shot turns and instruction."""
        config, prompt = self.config, example.prompt
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        messages = [dict(message) for message in prompt]
        if config.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": config.system_prompt})
        turns = zip(cycle(("user", "assistant")), config.few_shot)
        start = int(messages[0]["role"] == "system")
        messages[start:start] = [{"role": role, "content": content} for role, content in turns]
        text = "\n".join(message["content"] for message in messages)
        instruction = config.instruction
        if instruction is None:
            instruction = self._default_instruction(example, text)
        users = [message for message in messages if message["role"] == "user"]
        if instruction and instruction not in text and users:
            users[-1]["content"] = chat_markup.in_question(
                users[-1]["content"], lambda question: f"{question}\n{instruction}", self._turn_end
            )
        return messages

    def _as_written(
        self, example: RawExample, messages: Messages, variables: dict[str, Any]
    ) -> str | None:
        """Return the text of a prompt that holds its chat template, or None for any other."""
        asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        if not asked or not chat_markup.written_turns(asked[-1]["content"], self._turn_end):
            return None
        text, bos = "".join(message["content"] for message in messages), self.tokenizer.bos_token
        if not self.templated:
            # The tokenizer may add a BOS of its own.
            doubled = bos and text.startswith(bos) and self.encode([""])[0].size
            return text.removeprefix(bos) if doubled and len(messages) == 1 else None
        if len(asked) > 1 or variables:
            raise InputError(
                f"{example.source}, row {example.number} already holds a chat template, so a "
                f"system prompt, earlier turns, --few-shot and template arguments cannot be added "
                f"to it. Leave them out, or give the prompt as plain chat messages."
            )
        lacks_bos = bos and self._bare_chat.startswith(bos) and not text.startswith(bos)
        return bos + text if lacks_bos else text

    @cached_property
    def _bare_chat(self) -> str:
        return self._probe([{"role": "user", "content": PROBE}])

    @cached_property
    def _turn_end(self) -> str:
        """What the template puts between the user's text and the reply, if that has a tag."""
        text = self._bare_chat.partition(PROBE)[2]
        for opener, _ in (*self.markers, *COMMON):
            text = text.partition(opener)[0]
        return text.rstrip() if chat_markup.TAG.search(text) else ""

    def _probe(self, messages: Messages) -> str:
        """Return what the chat template makes of the messages, or "" if it refuses them."""
        if not self.templated:
            return ""
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=messages[-1]["role"] == "user",
                **self.config.template_options,
            )
        except (TemplateError, TypeError, ValueError):
            return ""

    def _default_instruction(self, example: RawExample, text: str) -> str | None:
        if example.domain != "code":
            return None if ASKS_FOR_AN_ANSWER.search(text) else INSTRUCTIONS.get(example.domain)
        # A base model continues a code stub directly, so no instruction may follow it.
        completes = example.checks.stub and self.tokenizer and not self.templated
        return (
            None if completes or ASKS_FOR_CODE.search(text) else INSTRUCTIONS[example.checks.kind]
        )


def refuse_written_turns(examples: list[RawExample]) -> None:
    """Refuse prompts that hold a chat template, for a server that would apply its own to them."""
    for example in examples:
        if chat_markup.written_turns(example.text):
            raise InputError(
                f"{example.source}, row {example.number} already holds a chat template, and the "
                f"endpoint would add another. Send the prompts as text with --no-chat-template."
            )


@cache
def _with_fixed_date(template: str, day: date) -> str:
    """Return the template with its date fixed to `day`.

    Otherwise a resume on another day would change every prompt. transformers passes no function to
    a template, so a macro stands in for its `strftime_now`.
    """
    if "strftime_now" not in template:
        return template
    codes = (f"%{pad}{letter}" for letter in "aAbBcdDeFHIjmMpSTxXyY" for pad in ("", "-"))
    filters = "".join(f" | replace({code!r}, {day.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(form) %}{{ form" + filters + " }}{% endmacro %}\n" + template

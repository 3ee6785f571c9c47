"""From a row's prompt to the tokens that the model reads."""

import re
from dataclasses import dataclass
from datetime import date
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np
from jinja2 import TemplateError

from outrider.config.grading import PromptConfig
from outrider.data.column_mapping import RawExample
from outrider.data.prompt_columns import template_variables, without
from outrider.errors import InputError
from outrider.types import Ints, Messages, Problem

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


@dataclass(frozen=True)
class PromptBuilder:
    """Turns examples into chat messages, prompt text and token ids.

    Without a tokenizer it can still build messages and plain text.
    """

    config: PromptConfig
    tokenizer: Any = None

    @property
    def templated(self) -> bool:
        """Whether prompts go through the tokenizer's chat template."""
        return self.config.chat_template and bool(self.tokenizer and self.tokenizer.chat_template)

    def problems(self, examples: list[RawExample]) -> list[Problem]:
        """Render and tokenise the examples."""
        texts = list(map(self.render, examples))
        return [
            Problem(
                example.prompt,
                example.answer,
                tokens,
                dict(example.columns),
                opens_thinking=text.rstrip().endswith("<think>"),
                domain=example.domain,
                checks=example.checks,
            )
            for example, text, tokens in zip(examples, texts, self.encode(texts), strict=True)
        ]

    def render(self, example: RawExample) -> str:
        """Return the example's prompt as the text that the model reads."""
        messages, variables = self.messages(example), self.variables(example)
        text = self.render_messages(messages, **variables)
        has_tools = self.tokenizer and variables.pop("tools", None)
        if has_tools and text == self.render_messages(messages, **variables):
            raise InputError(
                f"{example.source}, row {example.number} has tools, and the model has no chat "
                f"template that shows them. {without('tools')}"
            )
        return text

    def variables(self, example: RawExample) -> dict[str, Any]:
        """Return the chat template variables, such as `tools`, that the example's row sets."""
        return template_variables(example.columns, self.config.ignore_columns)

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
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
                **options | variables,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The model's chat template refuses a prompt: {error}") from error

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
            users[-1]["content"] += f"\n{instruction}"
        return messages

    def _default_instruction(self, example: RawExample, text: str) -> str | None:
        if example.domain != "code":
            return None if ASKS_FOR_AN_ANSWER.search(text) else INSTRUCTIONS.get(example.domain)
        # A base model continues a code stub directly, so no instruction may follow it.
        completes = example.checks.stub and self.tokenizer and not self.templated
        return (
            None if completes or ASKS_FOR_CODE.search(text) else INSTRUCTIONS[example.checks.kind]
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

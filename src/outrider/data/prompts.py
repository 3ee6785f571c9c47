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
    config: PromptConfig
    tokenizer: Any = None

    @property
    def templated(self) -> bool:
        return self.config.chat_template and bool(self.tokenizer and self.tokenizer.chat_template)

    def problems(self, items: list[RawExample]) -> list[Problem]:
        texts = list(map(self.render, items))
        return [
            Problem(
                item.prompt,
                item.answer,
                tokens,
                dict(item.columns),
                opens_thinking=text.rstrip().endswith("<think>"),
                domain=item.domain,
                checks=item.checks,
            )
            for item, text, tokens in zip(items, texts, self.encode(texts), strict=True)
        ]

    def render(self, item: RawExample) -> str:
        messages, variables = self.messages(item), self.variables(item)
        text = self.render_messages(messages, **variables)
        has_tools = self.tokenizer and variables.pop("tools", None)
        if has_tools and text == self.render_messages(messages, **variables):
            raise InputError(
                f"{item.source}, row {item.number} has tools, and the model has no chat "
                f"template that shows them. {without('tools')}"
            )
        return text

    def variables(self, item: RawExample) -> dict[str, Any]:
        return template_variables(item.columns, self.config.ignore_columns)

    def render_messages(self, messages: Messages, /, **variables: Any) -> str:
        if not self.templated:
            return "\n\n".join(message["content"] for message in messages)
        config, prefilled = self.config, messages[-1]["role"] == "assistant"
        template = self.tokenizer.get_chat_template(tools=variables.get("tools"))
        options = {
            "chat_template": _dated(template, config.template_date),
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
        if not texts:
            return []
        # A chat template writes its own BOS.
        encoded = self.tokenizer(texts, add_special_tokens=not self.templated, verbose=False)
        return [np.array(ids, dtype=np.int32) for ids in encoded["input_ids"]]

    def messages(self, item: RawExample) -> Messages:
        config, prompt = self.config, item.prompt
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
            instruction = self._usual_instruction(item, text)
        users = [message for message in messages if message["role"] == "user"]
        if instruction and instruction not in text and users:
            users[-1]["content"] += f"\n{instruction}"
        return messages

    def _usual_instruction(self, item: RawExample, text: str) -> str | None:
        if item.domain != "code":
            return None if ASKS_FOR_AN_ANSWER.search(text) else INSTRUCTIONS.get(item.domain)
        # A base model completes a stub as it stands.
        completes = item.checks.stub and self.tokenizer and not self.templated
        return None if completes or ASKS_FOR_CODE.search(text) else INSTRUCTIONS[item.checks.kind]


@cache
def _dated(template: str, day: date) -> str:
    """The template with its clock stopped, or a resume on another day would change every prompt.

    transformers passes no function to a template, so a macro stands in for its `strftime_now`.
    """
    if "strftime_now" not in template:
        return template
    codes = (f"%{pad}{letter}" for letter in "aAbBcdDeFHIjmMpSTxXyY" for pad in ("", "-"))
    filters = "".join(f" | replace({code!r}, {day.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(form) %}{{ form" + filters + " }}{% endmacro %}\n" + template

"""From a row's prompt to the tokens that the model reads."""

import re
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from outrider.errors import InputError
from outrider.types import Ints, Messages

BOXED_INSTRUCTION = "Reason step by step, and write the final answer inside \\boxed{}."
ASKS_FOR_A_FORMAT = re.compile(r"\\boxed|####|<answer>|\bAnswer:")


@dataclass(frozen=True)
class PromptBuilder:
    tokenizer: PreTrainedTokenizerBase
    use_template: bool
    system_prompt: str | None
    few_shot: list[str]
    instruction: str | None
    """None asks for a boxed answer, unless the prompt asks for a format itself."""

    @property
    def templated(self) -> bool:
        return self.use_template and self.tokenizer.chat_template is not None

    def render(self, prompt: str | Messages) -> str:
        messages = self._messages(prompt)
        if not self.templated:
            return "\n\n".join(message["content"] for message in messages)
        prefilled = messages[-1]["role"] == "assistant"
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
            )
        except TemplateError as error:
            raise InputError(f"The model's chat template refuses a prompt: {error}") from error

    def encode(self, texts: list[str]) -> list[Ints]:
        # A chat template writes its own BOS.
        encoded = self.tokenizer(texts, add_special_tokens=not self.templated, verbose=False)
        return [np.array(ids, dtype=np.int32) for ids in encoded["input_ids"]]

    def _messages(self, prompt: str | Messages) -> Messages:
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        messages = [dict(message) for message in prompt]
        if self.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        turns = zip(cycle(("user", "assistant")), self.few_shot)
        start = int(messages[0]["role"] == "system")
        messages[start:start] = [{"role": role, "content": content} for role, content in turns]
        text = "\n".join(message["content"] for message in messages)
        instruction = self.instruction
        if instruction is None and not ASKS_FOR_A_FORMAT.search(text):
            instruction = BOXED_INSTRUCTION
        users = [message for message in messages if message["role"] == "user"]
        if instruction and instruction not in text and users:
            users[-1]["content"] += f"\n{instruction}"
        return messages

"""Summaries of the base model's hidden states, which methods get without importing torch."""

from typing import NamedTuple

from outrider.types import Floats


class HiddenStates(NamedTuple):
    """The frozen base's hidden states, with a row for each prompt and response."""

    response: Floats
    """Means over the first and the second third, side by side."""
    prompt: Floats
    prompt_end: Floats
    early_prompt_end: Floats
    """From the first layer. The others are from the middle one."""

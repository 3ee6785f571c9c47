"""Summaries of the reference model's hidden states, which methods get without importing torch."""

from typing import NamedTuple

from outrider.types import Floats


class HiddenStates(NamedTuple):
    """The reference model's pooled hidden states, with one row per (prompt, response) pair.

    Each token's state has unit norm before pooling. All are from the middle layer, except the last.
    """

    response: Floats
    """(N, 2 × hidden size): the means over the response's first and second third, concatenated."""
    prompt: Floats
    """(N, hidden size): the mean over the prompt."""
    prompt_end: Floats
    """(N, hidden size): the state of the prompt's last token."""
    early_prompt_end: Floats
    """(N, hidden size): the state of the prompt's last token after the first layer."""

"""Strings that end a response."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from outrider.types import Ints


class StopStrings:
    """Detects stop strings in generated tokens, and decodes only where one could have ended."""

    def __init__(self, strings: Sequence[str], tokenizer: Any) -> None:
        self.strings, self.tokenizer = strings, tokenizer
        self.window = max(len(string.encode()) for string in strings) + 1
        # Only a token with a string's last character can complete it. Decoded alone, a token may
        # lose its space or be part of a character.
        ends = {string[-1] for string in strings} | {"\ufffd"}
        pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        self.closing_tokens = np.flatnonzero(
            [" " in ends or not ends.isdisjoint(p) for p in pieces]
        )

    def may_end(self, tokens: Ints) -> list[int]:
        """Return the indices of the tokens that could complete a stop string."""
        return np.flatnonzero(np.isin(tokens, self.closing_tokens)).tolist()

    def reached(self, response: Ints) -> bool:
        """Return whether the last few tokens of a response contain a stop string."""
        tail = response[-self.window :].tolist()
        text = self.tokenizer.decode(tail, clean_up_tokenization_spaces=False)
        return any(string in text for string in self.strings)


def before_stop(text: str, strings: Sequence[str]) -> str:
    """Return the text before the first stop string, or all of it if there is none."""
    starts = [text.index(string) for string in strings if string in text]
    return text[: min(starts, default=len(text))]

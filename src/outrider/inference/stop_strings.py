"""Strings that end a response."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from outrider.types import Ints


class StopStrings:
    def __init__(self, strings: Sequence[str], tokenizer: Any) -> None:
        self.strings, self.tokenizer = strings, tokenizer
        self.window = max(len(string.encode()) for string in strings) + 1
        # Only a token with a string's last character can complete it. Decoded alone, a token may
        # lose its space or be part of a character.
        ends = {string[-1] for string in strings} | {"\ufffd"}
        pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        self.closing = np.flatnonzero([" " in ends or not ends.isdisjoint(p) for p in pieces])

    def may_end(self, tokens: Ints) -> list[int]:
        """The places of those tokens for which `reached` is worth asking."""
        return np.flatnonzero(np.isin(tokens, self.closing)).tolist()

    def reached(self, response: Ints) -> bool:
        tail = response[-self.window :].tolist()
        text = self.tokenizer.decode(tail, clean_up_tokenization_spaces=False)
        return any(string in text for string in self.strings)


def before_stop(text: str, strings: Sequence[str]) -> str:
    return text[: min((text.index(s) for s in strings if s in text), default=len(text))]

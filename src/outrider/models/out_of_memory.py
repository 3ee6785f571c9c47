"""The errors with which a run ends when smaller budgets cannot save it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from outrider.errors import InputError, first_line


class RankOutOfMemory(InputError):
    """One of several ranks ran out of memory. Only a restart of all can use a lower budget."""

    def __init__(self, message: str, token_budget: int) -> None:
        super().__init__(message)
        self.token_budget = token_budget


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turn PyTorch's error into one that says what to do."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"The GPU ran out of memory, and a smaller batch would not help. Another process may "
            f"have taken some of it. Otherwise use a smaller --model, or in training --offload or "
            f"--lora.rank 16. ({first_line(error):.200})"
        ) from error

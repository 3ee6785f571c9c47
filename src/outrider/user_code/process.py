"""Context managers that change global state of PyTorch or transformers, and then restore it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's random generator, which initialises new weights, and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide the bars that transformers shows while it loads and saves weights."""
    shown = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            transformers.logging.enable_progress_bar()

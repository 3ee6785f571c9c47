"""Reinforcement learning with verifiable rewards that raises pass@1 and keeps pass@k."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from outrider.errors import InputError

if TYPE_CHECKING:
    from outrider.api import evaluate, train

__all__ = ["InputError", "evaluate", "train"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that verifier workers and `--help` start at once.
    if name in __all__:
        return getattr(import_module("outrider.api"), name)
    raise AttributeError(f"module 'outrider' has no attribute {name!r}")

"""Reinforcement learning with verifiable rewards that raises pass@1 and keeps pass@k."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from outrider.errors import InputError

if TYPE_CHECKING:
    from outrider.algorithms.part import Part, Step, Tokens
    from outrider.api import (
        check,
        compare,
        evaluate,
        export,
        find_strategies,
        grade,
        inspect_data,
        run_study,
        train,
        write_report,
    )
    from outrider.training.callbacks import Callback
    from outrider.types import Batch, Group, Request

__all__ = [
    "Batch", "Callback", "Group", "InputError", "Part", "Request", "Step", "Tokens",
    "check", "compare", "evaluate", "export", "find_strategies",
    "grade", "inspect_data", "run_study", "train", "write_report",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that verifier workers start at once.
    for module in ("types", "part", "callbacks", "api") if name in __all__ else ():
        if hasattr(found := import_module(f"outrider.{module}"), name):
            return getattr(found, name)
    raise AttributeError(f"module 'outrider' has no attribute {name!r}")

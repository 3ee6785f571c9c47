"""Reinforcement learning with verifiable rewards that raises pass@1 and keeps pass@k."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors and type checkers, which do not run __getattr__
    from outrider.algorithms.context import MethodContext
    from outrider.algorithms.part import Part, Step, Tokens
    from outrider.algorithms.psra.command import find_strategies
    from outrider.api import (
        check,
        compare,
        export,
        grade,
        inspect_data,
        run_study,
        write_report,
    )  # fmt: skip
    from outrider.config.training import LossConfig, TrainConfig
    from outrider.errors import EndEpisode, InputError
    from outrider.evaluation.evaluation import Evaluation
    from outrider.rewards.reward_model import RewardModel
    from outrider.runs.run import Run
    from outrider.signatures import evaluate, train
    from outrider.training.callbacks import Callback
    from outrider.types import (
        Batch,
        Completion,
        Episode,
        Group,
        Problem,
        Request,
        Rollout,
        TrainingSample,
        Verdict,
    )  # fmt: skip

__all__ = [
    "Batch", "Callback", "Completion", "EndEpisode", "Episode", "Evaluation", "Group", "InputError",
    "LossConfig", "MethodContext", "Part", "Problem", "Request", "RewardModel", "Rollout", "Run",
    "Step", "Tokens", "TrainConfig", "TrainingSample", "Verdict", "check", "compare", "evaluate",
    "export", "find_strategies", "grade", "inspect_data", "run_study", "train", "write_report",
]  # fmt: skip
_MODULES = (
    *("errors", "types", "algorithms.part", "algorithms.context", "training.callbacks", "api"),
    *("rewards.reward_model", "algorithms.psra.command"),
)


def __getattr__(name: str) -> Any:
    # Names are loaded on first use, so that verifier workers start at once.
    for module in _MODULES if name in __all__ else ():
        if hasattr(found := import_module(f"outrider.{module}"), name):
            return getattr(found, name)
    raise AttributeError(f"module 'outrider' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

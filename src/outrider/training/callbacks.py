"""Callbacks, which follow a run from Python and can end it early."""

from collections.abc import Sequence
from pathlib import Path

from outrider.evaluation.evaluation import Evaluation
from outrider.types import Group, Metrics
from outrider.user_code.hooks import refuse_misspelt_hooks


class Callback:
    """The base class of callbacks. Override the hooks that you need.

    If `on_step` or `on_evaluation` returns True, the run is evaluated, saved and ended.
    """

    def __init_subclass__(cls) -> None:
        refuse_misspelt_hooks(cls, Callback)

    def on_step(self, metrics: Metrics, groups: list[Group]) -> bool | None:
        """Called after each step, with all its groups, even those that the method dropped."""

    def on_evaluation(self, evaluation: Evaluation) -> bool | None:
        """Called after the evaluation of each evaluation set."""

    def on_checkpoint(self, folder: Path) -> None:
        """Called after a checkpoint has been written to `folder`."""


def levelled_off(scores: Sequence[float], patience: int, least_gain: float) -> bool:
    """Whether none of the last `patience` scores beat all before them by `least_gain`."""
    earlier, recent = scores[:-patience], scores[-patience:]
    return bool(earlier) and max(recent) < max(earlier) + least_gain

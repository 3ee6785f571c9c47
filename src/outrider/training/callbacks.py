"""Validatoring a run from Python, and ending it early."""

from collections.abc import Sequence
from pathlib import Path

from outrider.evaluation.evaluation import Evaluation
from outrider.types import Group, Metrics
from outrider.user_code.hooks import refuse_misspelt_hooks


class Callback:
    """Override what you need. Returning True ends the run there, saved and evaluated."""

    def __init_subclass__(cls) -> None:
        refuse_misspelt_hooks(cls, Callback)

    def on_step(self, metrics: Metrics, groups: list[Group]) -> bool | None:
        """`groups` holds all that were sampled, also those that the method dropped."""

    def on_evaluation(self, evaluation: Evaluation) -> bool | None:
        pass

    def on_checkpoint(self, folder: Path) -> None:
        pass


def levelled_off(scores: Sequence[float], patience: int, least_gain: float) -> bool:
    """Whether none of the last `patience` scores beat all before them by `least_gain`."""
    earlier, recent = scores[:-patience], scores[-patience:]
    return bool(earlier) and max(recent) < max(earlier) + least_gain

"""Training on chosen accuracy buckets only, as the BBG paper does to show what each one teaches."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from outrider.algorithms.estimators import DrGrpo, GradedMaxRl, Grpo, MaxRl, PassAtK, Rloo
from outrider.algorithms.method import estimator_of, parts_of
from outrider.algorithms.part import Part
from outrider.config.fields import BUILT_IN_REWARDS
from outrider.config.training import TrainConfig
from outrider.errors import InputError
from outrider.storage import CONFIG_FILE
from outrider.types import Floats, Group

Accuracy = Annotated[float, Field(ge=0, le=1)]


class Buckets(Part):
    """Train only on the groups whose accuracy lies in a range."""

    lowest: Accuracy = 0.0
    """The lowest accuracy that is trained on."""
    highest: Accuracy = 0.5
    """The highest accuracy that is trained on."""

    needs_verdicts: ClassVar[bool] = True

    def prepare(self, config: TrainConfig) -> None:
        if self.lowest > self.highest:
            raise InputError("--buckets.lowest exceeds --buckets.highest.")
        if config.resume and (config.out / CONFIG_FILE).exists():  # a stored run must still open
            return
        if self._holds_mixed_groups(config):
            return
        chosen = f"--buckets.lowest {self.lowest:g} and --buckets.highest {self.highest:g}"
        if not (self._holds(0) or self._holds(1)):
            raise InputError(f"No group of --group-size {config.group_size} lies within {chosen}.")
        if not _trains_unmixed_groups(config):
            raise InputError(
                f"{chosen} keep only groups that are all wrong or all correct, to which --method "
                f"{config.method} gives no gradient. Use --method w-reinforce+buckets, or widen "
                f"the range."
            )

    def weigh(self, groups: list[Group]) -> Floats:
        return np.array([float(self._holds(g.correct.mean())) for g in groups])

    def _holds_mixed_groups(self, config: TrainConfig) -> bool:
        if any(part.does("explore") for part in parts_of(config).values()):  # any size may occur
            return self.highest > 0 and self.lowest < 1
        return any(self._holds(c / config.group_size) for c in range(1, config.group_size))

    def _holds(self, accuracy: float) -> bool:
        return self.lowest <= accuracy <= self.highest


def _trains_unmixed_groups(config: TrainConfig) -> bool:
    """Whether a group with only one verdict can get a gradient under the run's method."""
    parts = parts_of(config).values()
    dropped = any(p.drops_unmixed for p in parts) and not any(p.trains_unmixed for p in parts)
    estimator = estimator_of(parts)
    if dropped or config.uses("dapo") or not estimator or type(estimator) in (MaxRl, PassAtK):
        return False
    if type(estimator) not in (Grpo, DrGrpo, Rloo, GradedMaxRl):
        return True
    # These subtract the group's mean, so rollouts with the same verdict must differ in reward.
    built_in = all(reward in BUILT_IN_REWARDS for reward in config.reward)
    return not built_in or config.code.partial_credit or any(part.does("rewards") for part in parts)

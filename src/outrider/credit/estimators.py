"""Advantage estimators. r is a rollout's reward and m the mean of its group."""

from typing import Any, ClassVar

import numpy as np

from outrider.part import Part
from outrider.types import Floats, Group

EPSILON = 1e-6


def centred(rewards: Floats) -> Floats:
    # The mean of equal floats can differ from them in the last bit, and scaling would blow that up.
    return rewards - rewards.mean() if np.ptp(rewards) else np.zeros(len(rewards))


class Grpo(Part):
    """A = (r − m) / std."""

    def advantages(self, group: Group) -> Floats:
        spread = group.rewards.std(ddof=1) if len(group) > 1 else 0
        return centred(group.rewards) / (spread + EPSILON)


class DrGrpo(Part):
    """A = r − m, with no bias from the std or from a response's length."""

    defaults: ClassVar[dict[str, Any]] = {"loss": {"average": "max-length"}}

    def advantages(self, group: Group) -> Floats:
        return centred(group.rewards)

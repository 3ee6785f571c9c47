"""Training on chosen accuracy buckets only, as the BBG paper does to show what each one teaches."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from outrider.algorithms.part import Part
from outrider.config.training import TrainConfig
from outrider.errors import InputError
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

    def weigh(self, groups: list[Group]) -> Floats:
        return np.array([float(self.lowest <= g.correct.mean() <= self.highest) for g in groups])

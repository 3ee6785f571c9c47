"""Train only on the tokens where the policy was least sure, which is where its paths fork.

outrider train ... --method dapo+examples/high_entropy.py:HighEntropy --high-entropy.share 0.2
"""

from dataclasses import replace

import numpy as np
from pydantic import Field

from outrider import Batch, Part


class HighEntropy(Part):
    share: float = Field(default=0.2, gt=0, le=1)
    """The share of the step's tokens to train on."""

    def revise(self, batch: Batch) -> Batch:
        entropies = [example.completion.entropies for group in batch.groups for example in group]
        if not entropies:
            return batch
        threshold = np.quantile(np.concatenate(entropies), 1 - self.share)
        groups = [
            [replace(e, weight=e.weight * (e.completion.entropies >= threshold)) for e in group]
            for group in batch.groups
        ]
        return Batch(groups, batch.divisor * self.share)

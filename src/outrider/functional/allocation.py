"""How much each problem gets: DARS's extra rollouts, and BBG's weights."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from outrider.types import Floats

Schedule = Literal["et", "hw", "fixed"]
BBG_POSITIVE = 0.3
"""A correct rollout's advantage in the W-REINFORCE estimator that BBG builds on."""


def extra_rollouts(
    correct: int, n: int, schedule: Schedule = "hw", cap: int = 64, std: bool = False
) -> int:
    """Return how many rollouts to add to a problem with `correct` successes in `n` rollouts."""
    room, a = max(0, cap - n), (correct or 0.5) / n
    if schedule == "fixed":
        return room
    if a >= 0.5:
        return 0
    per_rollout, peak = (2 * math.sqrt(a * (1 - a)), n) if std else (2 * a * (1 - a), n / 2)
    target = {"et": peak, "hw": 2 * (1 - a) * peak}[schedule]
    # Exact whole numbers are common, and float noise must not round them up.
    return min(math.ceil(round(target / per_rollout - n, 9)), room)


def boundary_utility(correct: int, n: int, k: int = 16) -> float:
    """Return the expected slope of pass@k, E[k(1−p)^(k−1)], under p ~ Beta(c+1, n−c+1)."""
    return k * math.prod((n - correct + j) / (n + 1 + j) for j in range(1, k))


def gate_weights(
    correct: Sequence[int], sizes: Sequence[int], k: int = 16, threshold: float = 0.01
) -> Floats:
    """Return each problem's loss weight: 0 if gated, else its utility, scaled to a mean of 1."""
    utilities = np.array([boundary_utility(c, n, k) for c, n in zip(correct, sizes, strict=True)])
    # The threshold is a share of the utilities' sum over all success counts, which is n + 1.
    utilities[utilities < threshold * (np.asarray(sizes) + 1)] = 0
    return utilities / utilities.mean() if utilities.any() else utilities

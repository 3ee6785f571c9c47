"""Advantage estimators. Each takes one group, and returns an advantage for each of its rollouts.

r is a rollout's reward and m the mean of its group.
"""

from collections.abc import Iterable
from math import comb, sqrt

import numpy as np
from numpy.typing import ArrayLike

from outrider.functional.arrays import numbers, verdicts
from outrider.types import Floats

EPSILON = 1e-6


def dr_grpo_advantages(rewards: ArrayLike) -> Floats:
    """Return r − m, and exactly 0 if the rewards are all equal."""
    r = numbers(rewards, "rewards")
    # The mean of equal floats can differ from them in the last bit, and scaling would blow that up.
    return r - r.mean() if np.ptp(r) else np.zeros(len(r))


def grpo_advantages(rewards: ArrayLike) -> Floats:
    """Return (r − m) / the sample standard deviation."""
    r = numbers(rewards, "rewards")
    return dr_grpo_advantages(r) / ((r.std(ddof=1) if len(r) > 1 else 0) + EPSILON)


def rloo_advantages(rewards: ArrayLike) -> Floats:
    """Return each reward minus the mean of the others."""
    centred = dr_grpo_advantages(rewards)
    return centred * len(centred) / max(len(centred) - 1, 1)


def reinforce_advantages(rewards: ArrayLike, baseline: float = 0.0) -> Floats:
    """Return 2r − 1 − baseline. `reinforce_baseline` gives the next step's baseline."""
    return 2 * numbers(rewards, "rewards") - 1 - baseline


def reinforce_baseline(baseline: float, groups: Iterable[ArrayLike], decay: float = 0.9) -> float:
    """Return the moving average of 2r − 1 after a step whose groups had these rewards."""
    means = [2 * numbers(rewards, "rewards").mean() - 1 for rewards in groups]
    return decay * baseline + (1 - decay) * float(np.mean(means)) if means else baseline


def w_reinforce_advantages(correct: ArrayLike, positive: float = 0.1) -> Floats:
    """Return `positive` for a correct rollout and −1 for a wrong one."""
    return np.where(verdicts(correct), positive, -1.0)


def maxrl_advantages(correct: ArrayLike) -> Floats:
    """Return (correct − accuracy) / accuracy."""
    return binary_maxrl_advantages(verdicts(correct))


def binary_maxrl_advantages(rewards: ArrayLike) -> Floats:
    """Return MaxRL's advantages for rewards of two values, of which the higher is a success."""
    r = numbers(rewards, "rewards")
    return dr_grpo_advantages(r) / ((r - r.min()).mean() + EPSILON)


def graded_maxrl_advantages(rewards: ArrayLike, correct: ArrayLike) -> Floats:
    """Return MaxRL's advantages for rewards of any size: A = w·(r − b).

    A rollout's weight w and baseline b depend on the other rollouts of its group alone. The
    expected update to a problem is therefore a positive multiple of the gradient of its mean
    reward. With j of the others correct, w = n/(j + 1), and b mixes their mean correct and mean
    wrong reward in the shares 1/w and 1 − 1/w. With none correct, w = n − 1 and b is their mean.
    """
    r = numbers(rewards, "rewards")
    n = len(r)
    right = verdicts(correct, n)
    if not np.ptp(r):
        return np.zeros(n)
    r = r - r.min()  # so that large rewards which nearly tie lose no digits
    others_right = right.sum() - right
    others_wrong = n - 1 - others_right
    mean_right = (r[right].sum() - r * right) / np.maximum(others_right, 1)
    mean_wrong = (r[~right].sum() - r * ~right) / np.maximum(others_wrong, 1)
    share = np.where(others_right > 0, (others_right + 1) / n, 0)
    weights = np.where(others_right > 0, n / (others_right + 1), n - 1)
    return weights * (r - share * mean_right - (1 - share) * mean_wrong)


def pass_at_k_advantages(correct: ArrayLike, k: int = 4) -> Floats:
    """Return each rollout's mean advantage over the sets of k that hold it, or 0 if n < k."""
    right = verdicts(correct)
    n, wrong = len(right), int((~right).sum())
    if wrong in (0, n) or n < k:
        return np.zeros(n)
    miss = comb(wrong, k) / comb(n, k)
    miss_given_one_wrong = comb(wrong - 1, k - 1) / comb(n - 1, k - 1)
    std = sqrt(miss * (1 - miss)) + EPSILON
    return np.where(right, miss, miss - miss_given_one_wrong) / std

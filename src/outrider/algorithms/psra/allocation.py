"""Rollout allocation: a posterior for each arm of each problem, and where more rollouts go.

An arm is a way to prompt a problem: arm 0 is unguided, and each other adds one strategy's
instruction. Arrays have a row per problem and a column per arm.
"""

from typing import NamedTuple

import numpy as np

from outrider.types import Floats, Ints

PRIOR_ROLLOUTS = 2
RIDGE = 4.0


class Effects(NamedTuple):
    """The fitted coefficients of the prior on an arm's success rate."""

    arms: Floats
    """Each arm's effect e, in log-odds. The effects sum to 0."""
    opportunity: float
    """The coefficient γ of the coverage opportunity, which is never below 0."""


def difficulty(successes: Ints, tries: Ints) -> Floats:
    """Return d for each arm: the smoothed log-odds of success in the problem's other arms."""
    right = successes.sum(1, keepdims=True) - successes
    wrong = tries.sum(1, keepdims=True) - tries - right
    return np.log((right + 0.5) / (wrong + 0.5))


def fit_effects(probes: Floats, arms: int) -> Effects:
    """Fit a ridge logistic regression to rows of (arm, d, opportunity, successes, tries)."""
    from scipy.optimize import minimize
    from scipy.special import expit

    if not len(probes):
        return Effects(np.zeros(arms), 0.0)
    arm, offset, opportunity, successes, tries = probes.T
    features = np.column_stack([np.eye(arms)[arm.astype(int)] - 1 / arms, opportunity])

    def loss(weights: Floats) -> tuple[float, Floats]:
        logits = offset + features @ weights
        value = tries @ np.logaddexp(0, logits) - successes @ logits + RIDGE / 2 * weights @ weights
        return value, features.T @ (tries * expit(logits) - successes) + RIDGE * weights

    bounds = [(None, None)] * arms + [(0, None)]
    weights = minimize(loss, np.zeros(arms + 1), jac=True, bounds=bounds, method="L-BFGS-B").x
    return Effects(weights[:-1] - weights[:-1].mean(), float(weights[-1]))


def prior_mean(d: Floats, opportunity: Floats, effects: Effects) -> Floats:
    """Return each arm's prior success rate, sigmoid(d + e + γ·opportunity)."""
    return 1 / (1 + np.exp(-(d + effects.arms + effects.opportunity * opportunity)))


def gains(mean: Floats, successes: Ints, tries: Ints, depth: int) -> Floats:
    """Return the chance that each of an arm's next `depth` rollouts is the one to make it mixed.

    Under Beta(a, b), the rollout after j more failures is the first success with probability
    B(a+1, b+j) / B(a, b). An all-correct arm is the mirror image, and a mixed one gains nothing.
    """
    a = PRIOR_ROLLOUTS * mean + successes
    b = PRIOR_ROLLOUTS * (1 - mean) + tries - successes
    a, b = (np.where(successes > 0, x, y)[..., None] for x, y in ((b, a), (a, b)))
    j = np.arange(depth - 1)
    factors = np.concatenate([a / (a + b), (b + j) / (a + b + 1 + j)], axis=-1)
    unmixed = (tries > 0) & ((successes == 0) | (successes == tries))
    return factors.cumprod(-1) * unmixed[..., None]


def allocate(values: Floats, room: Ints, budget: int) -> Ints:
    """Return the number of rollouts for each arm, given their gains and each arm's room.

    An arm's gains decrease, so taking the largest of all gains is the same as choosing greedily.
    """
    allowed = np.where(np.arange(values.shape[-1]) < room[..., None], values, 0).ravel()
    best = np.argsort(-allowed, kind="stable")[:budget]
    arms = best[allowed[best] > 0] // values.shape[-1]
    return np.bincount(arms, minlength=room.size).reshape(room.shape)


def at_random(room: Ints, depth: int, budget: int, rng: np.random.Generator) -> Ints:
    """Allocate the budget uniformly over the arms' free slots, as a control for `allocate`."""
    free = np.flatnonzero(np.arange(depth) < room[..., None])
    arms = rng.choice(free, min(budget, len(free)), replace=False) // depth
    return np.bincount(arms, minlength=room.size).reshape(room.shape)

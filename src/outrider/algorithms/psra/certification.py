"""The tests of whether guidance really steers the model into a candidate's components.

Arrays of components or verdicts have a row per problem and a column per rollout.
"""

from collections.abc import Sequence

import numpy as np

from outrider.evaluation.pass_at_k import pass_at_k
from outrider.types import Floats, Ints

FLIPS = 20_000
FOOTPRINT_MASS = 0.5
RANDOM_SETS = 200


def occupancy(components: Ints, members: Sequence[int]) -> Floats:
    """Return, for each problem, the share of its rollouts whose component is in `members`."""
    return np.isin(components, members).mean(1)


def p_value(guided: Sequence[Floats], controls: Sequence[Floats]) -> float:
    """Return the p-value for the claim that every kind of guidance beats every control.

    It is the largest p-value among the paired sign-flip tests.
    """
    differences = np.array([ours - theirs for ours in guided for theirs in controls])
    # If guidance did nothing, each problem's difference could as well have had the other sign.
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (differences.shape[1], FLIPS))
    as_large = (differences @ signs >= differences.sum(1, keepdims=True) - 1e-9).sum(1)
    return float((as_large.max() + 1) / (FLIPS + 1))


def holm(p_values: Sequence[float]) -> list[float]:
    """Return the p-values after Holm's correction for multiple tests."""
    order = np.argsort(p_values)
    raised = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    return np.minimum(np.maximum.accumulate(raised), 1)[np.argsort(order)].tolist()


def footprint(members: Sequence[int], guided: Ints, unguided: Ints) -> list[int]:
    """Return the components that guidance lifts most, up to half the strategy's guided mass."""
    mass = np.array([(guided == each).mean() for each in members])
    # Half a rollout keeps the lift finite where the unguided model never goes.
    usual = np.array([((unguided == each).sum() + 0.5) / unguided.size for each in members])
    order = np.argsort(-mass / usual, kind="stable")
    needed = np.searchsorted(mass[order].cumsum(), FOOTPRINT_MASS * mass.sum() - 1e-12) + 1
    return [members[index] for index in order[:needed]]


def gap_mass(predicted: Floats, components: Ints) -> Floats:
    """Return each problem's predicted probability of each component that its rollouts missed."""
    gaps = predicted.copy()
    np.put_along_axis(gaps, components, 0, axis=1)
    return gaps


def coverage(gaps: Floats, footprints: Sequence[Sequence[int]]) -> dict[str, list[float]]:
    """Return the share of all gap mass in the n footprints that hold the most, for each n.

    The baseline is the share in the same number of random components, with a 95% interval.
    """
    mass = gaps.sum(0) / (gaps.sum() or 1)
    largest_first = sorted(footprints, key=lambda members: -mass[list(members)].sum())
    sizes = np.cumsum([len(members) for members in largest_first], dtype=int)
    rng = np.random.default_rng(0)
    chance = np.array([rng.permutation(mass).cumsum()[sizes - 1] for _ in range(RANDOM_SETS)])
    low, high = np.quantile(chance, [0.025, 0.975], axis=0)
    return {
        "strategies": np.cumsum([mass[list(members)].sum() for members in largest_first]).tolist(),
        "random": chance.mean(0).tolist(),
        "random_low": low.tolist(),
        "random_high": high.tolist(),
    }


def rescue(
    unguided: Ints, components: Ints, guided: Sequence[Ints], strategies: Sequence[Sequence[int]]
) -> dict[str, list[float] | int]:
    """Return Rescue@B: pass@B on the problems whose first half of unguided rollouts is all wrong.

    "Switched" is an oracle: for each problem, the best of the strategies that it did not keep to.
    """
    first, second = np.split(unguided, 2, axis=1)
    failed = ~first.any(1)
    if not (failed.any() and guided):
        return {"problems": int(failed.sum())}
    habits = components[failed, : first.shape[1]]
    shares = np.array([occupancy(habits, members) for members in strategies])
    own = (shares == shares.max(0)) & (shares > 0)
    own &= own.cumsum(0) == 1
    curves = np.array([pass_at_k(each[failed].sum(1), each.shape[1]) for each in guided])
    usual = pass_at_k(second[failed].sum(1), second.shape[1])
    # A problem that kept to none of the strategies can only go on as it did.
    same = np.where(own.any(0)[:, None], (curves * own[..., None]).sum(0), usual)
    switched = (curves * ~own[..., None]).max(0)
    named = {"unguided": usual, "same": same, "switched": switched}
    return {
        "problems": int(failed.sum()),
        **{name: c.mean(0).tolist() for name, c in named.items()},
    }

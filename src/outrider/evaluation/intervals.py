"""Confidence intervals over problems. Rows are problems, and each column gets its own interval."""

from collections.abc import Sequence

import numpy as np

from outrider.types import Floats


def share_interval(values_PK: Floats) -> tuple[Floats, Floats]:
    """Return the ends of a 95% interval for the mean of values in [0, 1].

    It is the interval of the Bayesian bootstrap, with half a problem added at 0 and half a problem
    at 1, approximated by the Beta distribution with the same mean and variance. For values that are
    all 0 or 1, this is Jeffreys' interval. It therefore stays valid on a small set whose problems
    are all failed or all solved.
    """
    from scipy.special import betaincinv

    count = len(values_PK) + 1
    mean = (values_PK.sum(0) + 0.5) / count
    variance = (((values_PK**2).sum(0) + 0.5) / count - mean**2) / (count + 1)
    size = mean * (1 - mean) / variance - 1
    low, high = (betaincinv(size * mean, size * (1 - mean), q) for q in (0.025, 0.975))
    return np.minimum(low, values_PK.mean(0)), np.maximum(high, values_PK.mean(0))


def paired_margin(differences_PK: Floats, steps_K: Floats, level: float = 0.05) -> Floats:
    """Return the half-width of a paired t interval, with half a problem added at each of ± √step.

    A step is the change that one more correct sample can make. Without the added problems, a few
    problems that happen to agree would give an interval of zero width. The square root allows for
    rare large changes, which a small set may lack. `level` is the significance level.
    """
    from scipy.special import stdtrit

    if (count := len(differences_PK)) < 2:
        return np.full_like(differences_PK.mean(0), 2.0)
    return stdtrit(count - 1, 1 - level / 2) * np.sqrt(_paired_variance(differences_PK, steps_K))


def margin_over_seeds(differences_P1: Floats, step: float, *sides: Sequence[float]) -> float | None:
    """Return the half-width of a 95% interval over both problems and training seeds.

    `differences_P1` are per-problem differences of means over seeds. Each of `sides` holds one
    method's mean for each seed. The variances are summed, with Satterthwaite's degrees of freedom.
    The result is None if there is only one seed or one problem.
    """
    from scipy.special import stdtrit

    if min(map(len, (differences_P1, *sides))) < 2:
        return None
    of_problems = float(_paired_variance(differences_P1, np.array([step]))[0])
    variances = np.array([of_problems, *(np.var(each, ddof=1) / len(each) for each in sides)])
    counts = np.array([len(each) for each in (differences_P1, *sides)])
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return float(stdtrit(freedom, 0.975) * np.sqrt(variances.sum()))


def _paired_variance(differences_PK: Floats, steps_K: Floats) -> Floats:
    mean = differences_PK.mean(0)
    squares = ((differences_PK - mean) ** 2).sum(0) + steps_K + mean**2
    return squares / len(differences_PK) ** 2

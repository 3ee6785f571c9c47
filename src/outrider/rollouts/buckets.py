"""Groups by accuracy, in eighths. The first bucket is all wrong and the last all correct."""

from collections.abc import Sequence

from outrider.types import Group

EIGHTHS = 8


def totals_by_accuracy(groups: Sequence[Group], values: Sequence[float]) -> list[float] | None:
    """Sum one value per group into the accuracy buckets. Return None without verdicts."""
    if not all(group.has_verdicts for group in groups):
        return None
    totals: list[float] = [0] * (EIGHTHS + 1)
    for group, value in zip(groups, values, strict=True):
        bucket = round(EIGHTHS * group.successes / len(group))
        if group.mixed:  # it must not be rounded into the all-wrong or the all-correct bucket
            bucket = min(max(bucket, 1), EIGHTHS - 1)
        totals[bucket] += value
    return totals

"""The unbiased estimator of pass@k."""

import numpy as np

from outrider.types import Floats, Ints


def pass_at_k(correct_P: Ints, n: int) -> Floats:
    """1 − C(n−c, k) / C(n, k) for each problem (rows) and each k from 1 to n (columns)."""
    draws = np.arange(n)
    miss_PK = np.maximum(n - correct_P[:, None] - draws, 0) / (n - draws)
    return 1 - miss_PK.cumprod(axis=1)

"""The unbiased estimator of pass@k."""

import numpy as np

from outrider.types import Floats, Ints


def pass_at_k(correct_P: Ints, n: int | Ints) -> Floats:
    """Return 1 − C(n−c, k) / C(n, k) for each problem (rows) and k up to the least n (columns)."""
    n_P1, draws = np.reshape(n, (-1, 1)), np.arange(np.min(n))
    miss_PK = np.maximum(n_P1 - np.asarray(correct_P)[:, None] - draws, 0) / (n_P1 - draws)
    return 1 - miss_PK.cumprod(axis=1)


def doublings(n: int) -> list[int]:
    """Return the ks that are shown and tested: the powers of two up to n, and n itself."""
    return sorted({2**i for i in range(n.bit_length())} | {n})

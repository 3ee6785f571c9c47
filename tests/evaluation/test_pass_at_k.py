from itertools import combinations

import numpy as np

from outrider.evaluation.pass_at_k import pass_at_k


def test_it_equals_enumeration():
    n = 7
    expected = [
        [np.mean([min(picks) < c for picks in combinations(range(n), k)]) for k in range(1, n + 1)]
        for c in range(n + 1)
    ]
    np.testing.assert_allclose(pass_at_k(np.arange(n + 1), n), expected, atol=1e-12)

import numpy as np
import pytest
from tiny import group_of, make_method

from outrider.functional import boundary_utility, gate_weights


def solved(correct, n):
    return group_of([1] * correct + [0] * (n - correct), lengths=[1] * n)


def test_the_papers_values():
    utilities = [boundary_utility(c, 8) for c in range(4)]
    np.testing.assert_allclose(utilities, [6, 2.0870, 0.6640, 0.1897], atol=5e-5)
    weights = gate_weights(range(9), [8] * 9)
    np.testing.assert_allclose(weights, [*(9 * u / sum(utilities) for u in utilities), *[0] * 5])


@pytest.mark.parametrize("n", [1, 5, 8, 64])
@pytest.mark.parametrize("k", [1, 2, 16, 128])
def test_the_closed_form_equals_the_integral(n, k):
    nodes, masses = np.polynomial.legendre.leggauss(128)
    p = (nodes + 1) / 2
    utilities = [boundary_utility(c, n, k) for c in range(n + 1)]
    for c, utility in enumerate(utilities):
        posterior = masses * p**c * (1 - p) ** (n - c)
        assert utility == pytest.approx(np.average(k * (1 - p) ** (k - 1), weights=posterior))
    assert sum(utilities) == pytest.approx(n + 1)


def test_a_gated_group_stays_in_the_divisor():
    batch, metrics = make_method("bbg").credit([solved(0, 8), solved(4, 8)])
    assert [group[0].weight for group in batch.groups] == [2, 0]
    assert (batch.divisor, metrics["gated_groups"]) == (16, 1)
    assert [example.advantage for example in batch.groups[1]] == [0.3] * 4 + [-1] * 4
    assert metrics["advantage_by_accuracy"] == [16, *[0] * 8]


def test_an_all_gated_step_costs_no_backward_pass_even_with_an_entropy_bonus(train):
    settings = {"reward": lambda prompts: [1] * len(prompts), "loss": {"entropy": 0.1}}
    (metrics,) = train(method="bbg", steps=1, **settings).metrics
    assert (metrics["trained_tokens"], metrics["grad_norm"]) == (0, None)


def test_with_dars_all_wrong_groups_stay_and_their_size_does_not_multiply_their_weight():
    groups = [solved(0, 64), solved(0, 8), solved(8, 8)]
    totals = [
        sum(e.weight * e.advantage for e in g)
        for g in make_method("dars+bbg").credit(groups)[0].groups
    ]
    assert totals[0] / totals[1] == pytest.approx(13 / 6)
    assert totals[0] < totals[2] == 0
    assert make_method("dars+bbg+rloo").credit(groups)[1]["dropped_groups"] == 3


def test_buckets_gate_the_other_accuracies():
    method = make_method("w-reinforce+buckets", buckets={"lowest": 0.125, "highest": 0.25})
    batch, _ = method.credit([solved(c, 8) for c in range(5)])
    assert [group[0].weight for group in batch.groups] == [0, 1, 1, 0, 0]

from itertools import product

import numpy as np
import pytest
from scipy.special import betaln, expit

from outrider.algorithms.psra import allocation, certification


def chance_of_mixing(mean, successes, tries, extra):
    """From the Beta-binomial, with no use of the code under test."""
    a, b = 2 * mean + successes, 2 * (1 - mean) + tries - successes
    stays_wrong = np.exp(betaln(a, b + extra) - betaln(a, b)) * (successes == 0)
    stays_right = np.exp(betaln(a + extra, b) - betaln(a, b)) * (successes == tries)
    return 1 - stays_wrong - stays_right


def test_the_gains_of_beta_1_3_and_of_its_mirror_image():
    gains = allocation.gains(np.full((1, 3), 0.5), np.array([[0, 2, 1]]), np.full((1, 3), 2), 4)
    np.testing.assert_allclose(gains[0], [[1 / 4, 3 / 20, 1 / 10, 1 / 14]] * 2 + [[0] * 4])


def test_one_round_equals_the_brute_force_optimum():
    rng = np.random.default_rng(0)
    for _ in range(40):
        mean, tries = rng.uniform(0.02, 0.98, (2, 2)), rng.integers(2, 5, (2, 2))
        successes = tries * rng.choice([0, 0, 1], (2, 2))
        successes[0, 0] = rng.integers(0, 2)
        room, budget = rng.integers(0, 4, (2, 2)), rng.integers(0, 9)
        plans = (np.reshape(p, (2, 2)) for p in product(*(range(r + 1) for r in room.ravel())))
        best = max(
            chance_of_mixing(mean, successes, tries, p).sum() for p in plans if p.sum() <= budget
        )
        ours = allocation.allocate(allocation.gains(mean, successes, tries, 3), room, budget)
        assert ours.sum() <= budget and (ours <= room).all()
        assert chance_of_mixing(mean, successes, tries, ours).sum() == pytest.approx(best)


def test_greedy_yields_more_mixed_groups_than_even_or_random_at_one_budget():
    rng = np.random.default_rng(0)
    chances = expit(rng.normal(-2, 2, (3072, 1)) + rng.normal(0, 1, (3072, 6)))
    tries, room = np.full(chances.shape, 2), np.full(chances.shape, 8)
    successes, budget = rng.binomial(2, chances), 12 * 3072
    prior = expit(allocation.difficulty(successes, tries))
    plans = {
        "greedy": allocation.allocate(allocation.gains(prior, successes, tries, 8), room, budget),
        "even": tries,
        "random": allocation.at_random(room, 8, budget, rng),
    }
    mixed = {}
    for name, extra in plans.items():
        total = successes + rng.binomial(extra, chances)
        mixed[name] = ((total > 0) & (total < 2 + extra)).sum()
        assert extra.sum() == budget and extra.max() <= 8
    assert mixed["greedy"] > 1.1 * max(mixed["even"], mixed["random"])


def test_an_arms_own_probes_do_not_enter_its_difficulty():
    d = allocation.difficulty(np.array([[2, 0, 1]]), np.array([[2, 2, 2]]))
    np.testing.assert_allclose(d, [np.log([1.5 / 3.5, 3.5 / 1.5, 1])])


@pytest.mark.parametrize("gamma", [2.0, -2.0])
def test_the_fit_finds_centred_arm_effects_and_a_gamma_of_at_least_0(gamma):
    rng, effects = np.random.default_rng(0), np.array([-1.0, 0.2, 0.8])
    arm, d, o = rng.integers(0, 3, 20_000), rng.normal(size=20_000), rng.uniform(-1, 1, 20_000)
    successes = rng.binomial(2, expit(d + effects[arm] + gamma * o))
    fit = allocation.fit_effects(np.column_stack([arm, d, o, successes, np.full(20_000, 2)]), 3)
    assert fit.opportunity == pytest.approx(max(gamma, 0), abs=0.1)
    assert fit.arms.sum() == pytest.approx(0, abs=1e-9)
    np.testing.assert_allclose(fit.arms, effects, atol=0.1 if gamma > 0 else 0.3)


def test_candidates_that_steer_nothing_pass_no_more_often_than_the_level(monkeypatch):
    monkeypatch.setattr(certification, "FLIPS", 999)
    rng, passes = np.random.default_rng(0), 0
    for _ in range(200):
        p_values = []
        for _ in range(5):
            usual = rng.beta(1, 3, 24)
            instructed, unguided = rng.binomial(8, usual, (2, 24)) / 8
            # The hardest case: all but one of the four comparisons are truly won.
            p_values.append(certification.p_value([instructed, usual + 1], [unguided, usual - 1]))
        passes += min(certification.holm(p_values)) <= 0.05
    assert passes <= 0.05 * 200 + 2 * (0.05 * 0.95 * 200) ** 0.5


def test_holm_and_the_sign_test_on_known_values():
    assert certification.holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])
    assert certification.p_value([np.ones(5)], [np.zeros(5)]) == pytest.approx(1 / 32, abs=0.004)


def test_a_footprint_is_the_most_lifted_components_that_hold_half_the_mass():
    guided = np.repeat([0, 1, 2, 3], [40, 25, 15, 20])[None]
    unguided = np.repeat([0, 1, 2, 3], [40, 5, 1, 54])[None]
    assert certification.footprint([0, 1, 2], guided, unguided) == [2, 1]


def test_rescue_goes_by_the_strategy_that_a_problem_kept_to():
    unguided, components = np.array([[0, 0, 0, 1], [1, 0, 0, 0]]), np.zeros((2, 4), int)
    guided = [np.array([[0, 0], [1, 1]]), np.array([[1, 1], [0, 0]])]
    assert certification.rescue(unguided, components, guided, [[0], [1]]) == {
        "problems": 1,
        "unguided": [0.5, 1],
        "same": [0, 0],
        "switched": [1, 1],
    }

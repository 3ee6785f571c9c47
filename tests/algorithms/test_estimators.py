from itertools import combinations

import numpy as np
import pytest
from tiny import group_of, make_method

from outrider.algorithms.estimators import (
    DrGrpo,
    GradedMaxRl,
    Grpo,
    MaxRl,
    PassAtK,
    Reinforce,
    Rloo,
    WReinforce,
)
from outrider.algorithms.registry import PARTS

ESTIMATORS = [part for part in PARTS.values() if part.does("advantages")]


def test_values():
    group = group_of([1, 0, 0, 0])
    np.testing.assert_allclose(Grpo().advantages(group), [1.5, -0.5, -0.5, -0.5], rtol=1e-5)
    np.testing.assert_allclose(DrGrpo().advantages(group), [0.75, -0.25, -0.25, -0.25])
    np.testing.assert_allclose(Rloo().advantages(group), [1, -1 / 3, -1 / 3, -1 / 3])
    np.testing.assert_allclose(MaxRl().advantages(group), [3, -1, -1, -1], rtol=1e-5)
    assert WReinforce().advantages(group).tolist() == [0.1, -1, -1, -1]


@pytest.mark.parametrize(("correct", "expected"), [(1, (1.0, -0.1429)), (2, (0.5222, -0.1741))])
def test_pass_at_k_values(correct, expected):
    advantages = PassAtK(k=4).advantages(group_of([1] * correct + [0] * (8 - correct)))
    np.testing.assert_allclose(advantages[[0, -1]], expected, atol=1e-4)


@pytest.mark.parametrize("correct", range(1, 8))
def test_pass_at_k_equals_its_definition_over_all_subsets(correct):
    subsets = list(combinations(range(8), 3))
    passes = np.array([min(subset) < correct for subset in subsets], float)
    standardised = (passes - passes.mean()) / (passes.std() + 1e-6)
    expected = [standardised[[i in subset for subset in subsets]].mean() for i in range(8)]
    group = group_of([1] * correct + [0] * (8 - correct))
    np.testing.assert_allclose(PassAtK(k=3).advantages(group), expected, atol=1e-9)


@pytest.mark.parametrize("estimator", [MaxRl, PassAtK, WReinforce])
def test_verdict_estimators_ignore_the_size_of_rewards(estimator):
    graded, binary = group_of([2.5, 0.7, -3, 1, 0]), group_of([1, 0, 0, 1, 0])
    assert estimator().advantages(graded).tolist() == estimator().advantages(binary).tolist()


@pytest.mark.parametrize("correct", range(1, 8))
@pytest.mark.parametrize(("wrong", "right"), [(0, 1), (-1, 1)])
def test_graded_maxrl_is_maxrl_for_binary_rewards(correct, wrong, right):
    group = group_of([right] * correct + [wrong] * (8 - correct))
    expected = [8 / correct - 1] * correct + [-1] * (8 - correct)
    np.testing.assert_allclose(GradedMaxRl().advantages(group), expected, rtol=1e-4)


@pytest.mark.parametrize("correct", range(1, 8))
@pytest.mark.parametrize(("wrong", "right"), [(0.1, 1.3), (-40, 90)])
def test_for_two_other_rewards_it_is_maxrl_times_their_gap(correct, wrong, right):
    group = group_of([right] * correct + [wrong] * (8 - correct))
    expected = np.array([8 / correct - 1] * correct + [-1] * (8 - correct)) * (right - wrong)
    np.testing.assert_allclose(GradedMaxRl().advantages(group), expected)


def test_reinforce_subtracts_the_moving_average_of_earlier_steps():
    estimator, group = Reinforce(decay=0.5), group_of([1, 0, 0, 0])
    for baseline in 0, -0.25, -0.375:
        np.testing.assert_allclose(estimator.advantages(group)[:2], [1 - baseline, -1 - baseline])
        estimator.finish_step([group])


@pytest.mark.parametrize("estimator", [Grpo, DrGrpo, Rloo, MaxRl, GradedMaxRl, PassAtK])
@pytest.mark.parametrize("rewards", [[1], [0.1] * 3, [0.35] * 7, [0] * 8])
def test_equal_rewards_give_exactly_zero(estimator, rewards):
    assert estimator().advantages(group_of(rewards)).tolist() == [0] * len(rewards)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("other", [0, 0.35 + 1e-9, 0.36, 1])
def test_one_reward_among_equal_ones_gives_bounded_advantages(estimator, other):
    assert np.abs(estimator().advantages(group_of([0.35] * 7 + [other]))).max() <= 8


def test_uneven_groups_with_the_same_prompt_keep_their_own_baselines():
    batch, _ = make_method("dr-grpo").credit(
        [group_of([1, 0]), group_of([1, 1, 1, 0]), group_of([1])]
    )
    advantages = [[example.advantage for example in group] for group in batch.groups]
    assert advantages == [[0.5, -0.5], [0.25, 0.25, 0.25, -0.75], [0]]


@pytest.mark.parametrize(
    ("settings", "token_weights"),
    [
        ({"method": "grpo"}, [1 / 8, 1 / 24, 1 / 4, 1 / 4]),
        ({"method": "grpo", "loss.average": "token"}, [1 / 10] * 4),
        ({"method": "dr-grpo"}, [1 / 40] * 4),
        ({"method": "dars"}, [1 / 20] * 2),
    ],
)
def test_the_divisor_counts_every_rollout_that_is_not_dropped(settings, token_weights):
    groups = [group_of([1, 0], lengths=[2, 6]), group_of([0, 0], lengths=[1, 1])]
    batch, _ = make_method(max_new_tokens=10, **settings).credit(groups)
    weights = [example.weight / batch.divisor for group in batch.groups for example in group]
    assert weights == pytest.approx(token_weights)

import numpy as np
import pytest
from tiny import group_of

from outrider.credit.estimators import DrGrpo, Grpo
from outrider.method import PARTS, Method
from outrider.settings import train_config

ESTIMATORS = [part for part in PARTS.values() if part.does("advantages")]


def make_method(name, **settings):
    return Method(
        train_config(None, {"model": "-", "data": "-", "out": "-", "method": name} | settings)
    )


def test_values():
    group = group_of([1, 0, 0, 0])
    np.testing.assert_allclose(Grpo().advantages(group), [1.5, -0.5, -0.5, -0.5], rtol=1e-5)
    np.testing.assert_allclose(DrGrpo().advantages(group), [0.75, -0.25, -0.25, -0.25])


@pytest.mark.parametrize("estimator", [Grpo, DrGrpo])
@pytest.mark.parametrize("rewards", [[1], [0.1] * 3, [0.35] * 7, [0] * 8])
def test_equal_rewards_give_exactly_zero(estimator, rewards):
    assert estimator().advantages(group_of(rewards)).tolist() == [0] * len(rewards)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("other", [0, 0.35 + 1e-9, 0.36, 1])
def test_one_reward_among_equal_ones_gives_bounded_advantages(estimator, other):
    assert np.abs(estimator().advantages(group_of([0.35] * 7 + [other]))).max() <= 8


def test_uneven_groups_with_the_same_prompt_keep_their_own_baselines():
    batch = make_method("dr-grpo").credit([group_of([1, 0]), group_of([1, 1, 1, 0]), group_of([1])])
    advantages = [[example.advantage for example in group] for group in batch.groups]
    assert advantages == [[0.5, -0.5], [0.25, 0.25, 0.25, -0.75], [0]]


@pytest.mark.parametrize(
    ("settings", "token_weights"),
    [
        ({"method": "grpo"}, [1 / 8, 1 / 24, 1 / 4, 1 / 4]),
        ({"method": "grpo", "loss.average": "token"}, [1 / 10] * 4),
        ({"method": "dars"}, [1 / 40] * 4),
    ],
)
def test_the_divisor_counts_rollouts_without_signal(settings, token_weights):
    groups = [group_of([1, 0], lengths=[2, 6]), group_of([0, 0], lengths=[1, 1])]
    batch = make_method("", max_new_tokens=10, **settings).credit(groups)
    weights = [example.weight / batch.divisor for group in batch.groups for example in group]
    assert weights == pytest.approx(token_weights)

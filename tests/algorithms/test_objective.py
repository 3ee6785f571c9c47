"""What a method's expected update favours, by exact enumeration over all groups.

The policy chooses between two strategies with one logit, and takes the first with probability q.
That choice is one token of a response, so a rollout's ∂log π/∂θ is 1 − q or −q.
"""

from collections import Counter
from dataclasses import replace
from itertools import combinations_with_replacement
from math import factorial, prod
from typing import NamedTuple

import numpy as np
import pytest
from tiny import group_of, make_method

from outrider.config.training import TrainConfig
from outrider.types import Verdict

N = 8


class Outcome(NamedTuple):
    chance: float
    """Under its strategy."""
    reward: float
    correct: bool | None
    length: int = 3


def judged(outcomes):
    group = group_of([each.reward for each in outcomes], [each.length for each in outcomes])
    names = {True: "correct", False: "wrong", None: "unknown"}
    pairs = zip(group.rollouts, outcomes, strict=True)
    group.rollouts = [replace(r, verdict=Verdict(names[each.correct])) for r, each in pairs]
    return group


def push_towards_first(method, first, second, q):
    """The expected update to the logit, in a batch so large that its divisor is constant."""
    outcomes, scores = [*first, *second], [1 - q] * len(first) + [-q] * len(second)
    chances = [q * each.chance for each in first] + [(1 - q) * each.chance for each in second]
    draws = list(combinations_with_replacement(range(len(outcomes)), N))
    method = make_method(method or TrainConfig.model_fields["method"].default)
    groups = [judged([outcomes[i] for i in drawn]) for drawn in draws]
    method.credit(groups)  # so that it has seen every reward
    batch, _ = method.credit(groups)
    total = 0.0
    for drawn, examples in zip(draws, batch.groups, strict=True):
        orders = factorial(N) / prod(map(factorial, Counter(drawn).values()))
        update = sum(
            e.weight * e.advantage * scores[i] for e, i in zip(examples, drawn, strict=True)
        )
        total += orders * prod(chances[i] for i in drawn) * update
    return total


def mean(strategy):
    return sum(each.chance * each.reward for each in strategy)


@pytest.mark.parametrize("q", [0.02, 0.5, 0.98])
@pytest.mark.parametrize("verdicts", [(True, False), (False, False), (None, None)], ids=str)
@pytest.mark.parametrize(("chance", "prize"), [(0.14, 1), (0.02, 7)])
def test_the_default_prefers_a_sure_half_to_a_gamble_worth_less(q, verdicts, chance, prize):
    won, lost = verdicts
    gamble = [Outcome(chance, prize, won), Outcome(1 - chance, 0, lost)]
    assert push_towards_first(None, gamble, [Outcome(1, 0.5, lost)], q) < 0


@pytest.mark.parametrize("seed", range(12))
def test_its_update_is_the_gradient_of_the_mean_reward_times_maxrls_weight(seed):
    rng = np.random.default_rng(seed)
    first, second = (
        [Outcome(p, rng.normal(), rng.random() < 0.4) for p in rng.dirichlet([1, 1])]
        for _ in range(2)
    )
    q = rng.uniform(0.05, 0.95)
    p = sum(w * o.chance * o.correct for w, each in [(q, first), (1 - q, second)] for o in each)
    weight = sum((1 - p) ** k for k in range(N - 1))  # the slope of the sum of pass@k / k
    gradient = q * (1 - q) * (mean(first) - mean(second))
    assert push_towards_first(None, first, second, q) == pytest.approx(N * weight * gradient)


def advantages(rewards):
    batch, _ = make_method("graded-maxrl").credit([group_of(rewards)])
    return np.array([example.advantage for example in batch.groups[0]])


@pytest.mark.parametrize("level", [0, 0.3])
def test_a_small_edge_earns_a_small_advantage(level):
    edge, solution = advantages([level + 0.001] + [level] * 7), advantages([1] + [0] * 7)
    assert edge[0] == pytest.approx(0.001 * solution[0], rel=1e-4)


def test_a_lone_success_stays_large_when_a_side_reward_varies():
    rewards = [1.9] + [0.9] * 6 + [0]
    assert 7 <= advantages(rewards)[0] < 8


@pytest.mark.parametrize("method", ["graded-maxrl", "maxrl", "bbg", "w-reinforce"])
@pytest.mark.parametrize("accuracy", [0.17, 0.45])
def test_rambling_when_wrong_does_not_beat_being_right_more_often(method, accuracy):
    rambler = [Outcome(accuracy, 1, True, 4), Outcome(1 - accuracy, 0, False, 400)]
    steady = [Outcome(0.5, 1, True, 4), Outcome(0.5, 0, False, 4)]
    assert push_towards_first(method, rambler, steady, 0.5) < 0


@pytest.mark.parametrize("method", ["graded-maxrl", "maxrl", "bbg", "w-reinforce"])
def test_length_alone_earns_nothing(method):
    long, short = ([Outcome(0.1, 1, True, 4), Outcome(0.9, 0, False, n)] for n in (400, 4))
    assert push_towards_first(method, long, short, 0.3) == pytest.approx(0, abs=1e-9)

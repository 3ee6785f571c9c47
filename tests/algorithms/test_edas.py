import math

import numpy as np
import pytest
from tiny import group_of, make_method

from outrider.functional import shape_advantages


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        ("aaab", {"a": -1.079248, "b": -0.762256}),
        ("aaaabbc", {"a": -1.081419, "b": -0.938936, "c": -0.796453}),
        ("aaa", {"a": -1.3}),
        ("abcd", dict.fromkeys("abcd", -1)),
        ("a", {"a": -1}),
    ],
)
def test_the_authors_values(classes, expected):
    n = len(classes)
    shaped = shape_advantages([2, *[-1] * n], [True, *[False] * n], [None, *classes], beta=0.3)
    np.testing.assert_allclose(shaped, [2, *(expected[c] for c in classes)], atol=1e-6)


def test_the_clip_binds_with_a_large_beta():
    assert shape_advantages([-1, -1], [False, False], "aa", beta=0.9).tolist() == [-1.5, -1.5]


@pytest.mark.parametrize("seed", range(20))
def test_among_different_errors_the_shaping_sums_to_zero(seed):
    rng = np.random.default_rng(seed)
    classes = [0, 1, *rng.zipf(2, rng.integers(1, 63))]
    before = np.full(len(classes), -rng.uniform(0.1, 3))
    after = shape_advantages(before, np.zeros(len(classes), bool), classes)
    assert after.sum() == pytest.approx(before.sum())
    assert (after < 0).all()


@pytest.mark.parametrize(
    ("method", "errors", "expected"),
    [
        ("grpo+edas", "aaa", 0),
        ("w-reinforce+edas", "aaa", -1.2),
        ("w-reinforce+edas", None, -1),
    ],
)
def test_an_all_wrong_group(method, errors, expected):
    batch, _ = make_method(method).credit([group_of([0, 0, 0], errors=errors)])
    assert [example.advantage for example in batch.groups[0]] == [expected] * 3


def test_a_users_error_classes_are_logged(train):
    def reward(completions):
        return [{"score": 0, "error_class": each} for each in "aaaaaabbabcd"]

    (metrics,) = train(method="edas", reward=reward, steps=1).metrics
    assert metrics["error_entropy"] == pytest.approx((0 + math.log(2) + math.log(4)) / 3)
    assert metrics["stuck_on_one_error"] == pytest.approx(1 / 3)


def test_a_reward_without_classes_is_pointed_out(train, capsys):
    train(method="edas", reward=lambda prompts: [0] * len(prompts), steps=1)
    assert "Return `error_class` from --reward" in capsys.readouterr().err

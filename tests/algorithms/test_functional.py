"""The plain functions, as a user of another trainer calls them."""

import numpy as np
import pytest
from isolated import output_with_only

from outrider import InputError, functional


def test_they_need_nothing_but_numpy():
    script = "from outrider.functional import *; print(answer_class('It is 1/2.'))"
    assert output_with_only(["numpy"], script) == functional.canonical("0.5")


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("grpo_advantages", [[1, 0, 0, 0]], [1.5, -0.5, -0.5, -0.5]),
        ("dr_grpo_advantages", [[3, 0, 0]], [2, -1, -1]),
        ("rloo_advantages", [[3, 1, 0]], [2.5, -0.5, -2]),
        ("reinforce_advantages", [[1, 0], 0.25], [0.75, -1.25]),
        ("reinforce_baseline", [0.5, [[1, 1], [1, 0, 0, 0]]], 0.475),
        ("w_reinforce_advantages", [[1, 0]], [0.1, -1]),
        ("maxrl_advantages", [[1, 0, 0, 0]], [3, -1, -1, -1]),
        ("binary_maxrl_advantages", [[1, -1, -1, -1]], [3, -1, -1, -1]),
        ("graded_maxrl_advantages", [[1, 0, 0, 0], [1, 0, 0, 0]], [3, -1, -1, -1]),
        ("pass_at_k_advantages", [[1, 0, 0, 0, 0, 0, 0, 0]], [1, *[-1 / 7] * 7]),
        ("length_penalty", [[10, 80, 90, 100], 100], [0, 0, 0.5, 1]),
        ("length_penalty", [[10, 100], 100, 0], [0, 0]),
    ],
)
def test_lists_of_integers_give_the_published_values(name, arguments, expected):
    assert getattr(functional, name)(*arguments) == pytest.approx(expected, abs=1e-4)


def test_shaping_leaves_its_argument_as_it_was():
    advantages = np.full(2, -1.0)
    assert functional.shape_advantages(advantages, [0, 0], "aa") == pytest.approx([-1.2, -1.2])
    assert advantages.tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("grpo_advantages", [[[1, 0], [0, 0]]], "one group"),
        ("dr_grpo_advantages", [[]], "one group"),
        ("maxrl_advantages", [[1, -1]], "True and False"),
        ("w_reinforce_advantages", [[0.5, 0]], "True and False"),
        ("graded_maxrl_advantages", [[1, 0], [True]], "group of 2"),
        ("shape_advantages", [[1, -1, -1], [1, 0, 0], "ab"], "group of 3"),
    ],
)
def test_arguments_that_would_give_a_wrong_number_are_refused(name, arguments, message):
    with pytest.raises(InputError, match=message):
        getattr(functional, name)(*arguments)

import math

import numpy as np
import pytest
import tiny

from outrider import InputError
from outrider.types import Problem, Verdict
from outrider.verifiers.rewards import Rewards
from outrider.verifiers.verifier import Attempt

TEXT = Problem("2+2", "4", np.empty(0), {"question": "2+2", "level": 3})
CHAT = Problem([{"role": "user", "content": "hi"}], None, np.empty(0), {"tag": "x"})


def grade(rewards, problems=(TEXT,), text="\\boxed{4}"):
    attempts = [Attempt(problem, tiny.completion([5, 6]), text) for problem in problems]
    return Rewards(rewards, problems).grade(attempts)


def returning(result):
    return lambda completions: [result] * len(completions)


def test_a_function_is_called_as_trl_calls_it():
    calls = []
    grade([lambda **arguments: calls.append(arguments) or [0, 0]], [TEXT, CHAT], "yo")
    assert calls == [
        {
            "prompts": ["2+2", CHAT.prompt],
            "completions": ["yo", [{"role": "assistant", "content": "yo"}]],
            "completion_ids": [[5, 6], [5, 6]],
            "answer": ["4", None],
            "question": ["2+2", None],
            "level": [3, None],
            "tag": [None, "x"],
        }
    ]


@pytest.mark.parametrize(
    ("result", "reward", "verdict"),
    [
        (1, 1.0, Verdict("correct")),
        (True, 1.0, Verdict("correct")),
        (np.float32(0.5), 0.5, Verdict("wrong")),
        ({"score": 0.2, "correct": True}, 0.2, Verdict("correct")),
        ({"score": 3, "correct": False, "error_class": 7}, 3.0, Verdict("wrong", "7")),
    ],
)
def test_results(result, reward, verdict):
    assert grade([returning(result)]) == [(reward, verdict)]


def test_rewards_add_up_and_the_first_that_applies_gives_the_verdict():
    assert grade([returning(None), "math", returning(-0.25)]) == [(0.75, Verdict("correct"))]
    assert math.isnan(grade([returning(None), returning(None)])[0].reward)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: 1.0, "returned a float"),
        (lambda completions: [1, 2], "For 1 completions it returned 2"),
        (returning("good"), "returned 'good'"),
        (returning({"reward": 1}), "a dict with a `score`"),
        (lambda completions, solution: [], "`solution`, which is not a column"),
    ],
)
def test_a_function_of_the_wrong_shape_is_named(function, message):
    with pytest.raises(InputError, match=message):
        grade([function])

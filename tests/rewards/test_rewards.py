import asyncio
import json
import math
from contextlib import closing

import numpy as np
import pytest
import tiny

import outrider
from outrider import InputError
from outrider.config.grading import GradingConfig
from outrider.rewards import function
from outrider.rewards.combined import Rewards
from outrider.rewards.verifier import Attempt
from outrider.types import Problem, Verdict

TEXT = Problem("2+2", "4", np.empty(0), {"question": "2+2", "level": 3})
CHAT = Problem([{"role": "user", "content": "hi"}], None, np.empty(0), {"tag": "x"})


def grade(rewards, problems=(TEXT,), text="\\boxed{4}", **settings):
    attempts = [Attempt(problem, tiny.completion([5, 6]), text) for problem in problems]
    with closing(Rewards.for_examples(GradingConfig(reward=rewards, **settings), problems)) as each:
        return each.grade(attempts)


def returning(result):
    return lambda completions: [result] * len(completions)


def test_a_function_is_called_as_trl_calls_it():
    calls = []
    grade([lambda **arguments: calls.append(arguments) or [0, 0]], [TEXT, CHAT], "yo")
    assert [calls[0].pop(name) for name in ("trainer_state", "log_extra", "log_metric")]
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
    assert grade([returning(result)]) == [(reward, verdict, {})]


def test_rewards_add_up_and_the_first_that_applies_gives_the_verdict():
    rewards = [returning(None), "math", returning(-0.25)]
    assert grade(rewards)[0][:2] == (0.75, Verdict("correct"))
    assert grade(rewards, reward_weights=[9, 0.5, 4])[0][:2] == (-0.5, Verdict("correct"))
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


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_function_is_called_as_verl_calls_it(asynchronous):
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {
            "score": -0.2,
            "acc": solution_str == ground_truth,
            "from": (data_source, extra_info),
        }

    async def later(data_source, solution_str, ground_truth, **rest):
        return compute_score(data_source, solution_str, ground_truth, **rest)

    columns = {"data_source": "d", "reward_model": {"ground_truth": "x y"}, "extra_info": {"i": 1}}
    problem = Problem("q", "y", np.empty(0), columns)
    (result,) = grade([later if asynchronous else compute_score], [problem], "x y")
    assert (result.reward, result.verdict.correct) == (-0.2, True)
    assert ("d", {"i": 1}) in result.extras.values()


def test_async_functions_run_together_also_from_inside_an_event_loop():
    ready = asyncio.Event()

    async def waits(completions):
        await asyncio.wait_for(ready.wait(), 30)
        return [1]

    async def signals(completions):
        ready.set()
        return [2]

    async def notebook():
        return grade([waits, signals, "math"])

    assert asyncio.run(notebook())[0].reward == 4


def test_what_functions_report_is_logged(train):
    def style(completions, trainer_state, log_metric, log_extra):
        log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
        log_extra("initial", [text[:1] for text in completions])
        return [{"score": 0.25, "tidy": True}] * len(completions)

    run = train(reward=[tiny.digits, style])
    assert [step["rewards/style/progress"] for step in run.metrics] == [0, 0.5]
    last = run.metrics[-1]
    assert (last["rewards/style"], last["rewards/style/tidy"]) == (0.25, 1)
    assert last["reward"] == pytest.approx(last["rewards/digits"] + 0.25)
    rollout = json.loads((run.path / "rollouts.jsonl").read_text().splitlines()[0])["rollouts"][0]
    assert rollout["extras"]["style/initial"] == rollout["text"][:1]


def test_a_function_is_retried_and_then_stops_the_run_with_its_own_error(
    train, tmp_path, monkeypatch
):
    monkeypatch.setattr(function, "RETRY_SECONDS", (0, 0, 0))
    failures = iter([True, True, False, *[True] * 4, False])

    def flaky(completions):
        if next(failures):
            raise ConnectionError("the judge is down")
        return tiny.digits(completions)

    with pytest.raises(ConnectionError, match="the judge is down") as raised:
        train(reward=flaky)
    assert raised.traceback[-1].name == "flaky"
    assert len(outrider.train(out=tmp_path / "run", resume=True, reward=flaky).metrics) == 2
    assert next(failures, "all used") == "all used"

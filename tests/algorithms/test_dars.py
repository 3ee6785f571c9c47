import numpy as np
import pytest

from outrider.functional import extra_rollouts


@pytest.mark.parametrize(
    ("schedule", "std", "cap", "expected"),
    [
        ("et", False, 32, [24, 11, 3, 1]),
        ("et", False, 64, [27, 11, 3, 1]),
        ("hw", False, 32, [24, 24, 8, 3]),
        ("hw", False, 64, [56, 24, 8, 3]),
        ("et", True, 32, [9, 5, 2, 1]),
        ("et", True, 64, [9, 5, 2, 1]),
        ("hw", True, 32, [23, 14, 6, 3]),
        ("hw", True, 64, [23, 14, 6, 3]),
    ],
)
def test_the_papers_allocations(schedule, std, cap, expected):
    assert [extra_rollouts(c, 8, schedule, cap, std) for c in range(9)] == [*expected, *[0] * 5]


def test_whole_numbers_are_not_rounded_up_by_float_noise():
    for n in range(2, 65):
        for c in range(1, (n + 1) // 2):  # HW's total is n²/2c
            assert extra_rollouts(c, n, "hw", cap=10**6) == -(-n * n // (2 * c)) - n


def test_a_run_pools_both_rounds_and_drops_unmixed_groups(train):
    rounds = []

    def reward(completions, level):
        """Level 0 is never solved, level 1 on one try in 8, and level 8 always."""
        rounds.append(np.bincount(level, minlength=9)[[0, 1, 8]].tolist())
        return [float(i % 8 < each) for i, each in enumerate(level)]

    data = [{"question": str(level), "level": level} for level in (0, 1, 8)]
    run = train(method="dars", data=data, reward=reward, group_size=8, steps=1)
    assert rounds == [[8, 8, 8], [56, 24, 0]]
    (metrics,) = run.metrics
    assert (metrics["rollouts"], metrics["trained_rollouts"]) == (104, 32)
    assert metrics["reward"] == pytest.approx(9 / 24)


def never(prompts):
    return [0] * len(prompts)


def test_the_cap_falls_over_the_run(train):
    run = train(method="dars", dars={"cap": 12, "final_cap": 4}, reward=never, steps=3)
    assert [step["rollouts_per_prompt"] for step in run.metrics] == [12, 8, 4]


@pytest.mark.parametrize("result", [0, 1])
def test_the_fixed_control_gives_every_problem_32(train, result):
    settings = {"dars": {"schedule": "fixed"}, "reward": lambda prompts: [result] * len(prompts)}
    assert train(method="dars", steps=1, **settings).metrics[0]["rollouts_per_prompt"] == 32


def test_a_second_round_starts_before_the_first_has_ended(train):
    """With the built-in verifier; a user's function grades whole rounds, which must wait."""
    settings = {"method": "dars", "steps": 1, "prompts_per_step": 7, "group_size": 2}
    settings |= {"dars": {"cap": 3}, "max_new_tokens": 200}
    streamed = train("streamed", reward="math", **settings).metrics[0]
    waited = train("waited", reward=["math", never], **settings).metrics[0]
    assert streamed["generated_tokens"] == waited["generated_tokens"]
    assert streamed["sampler_steps"] < waited["sampler_steps"]

import numpy as np
import pytest
from tiny import group_of, make_method


@pytest.mark.parametrize(("mixed", "rounds"), [(6, 1), (3, None), (0, 3)])
def test_the_step_is_refilled_with_mixed_groups_a_bounded_number_of_times(train, mixed, rounds):
    calls = []

    def reward(level):
        calls.append(len(level))
        return [float(each < mixed and i % 2) for i, each in enumerate(level)]

    data = [{"question": str(level), "level": level} for level in range(6)]
    settings = {"dapo": {"refills": 2, "penalty_zone": 0}, "prompts_per_step": 6, "steps": 1}
    (metrics,) = train(method="dapo", data=data, reward=reward, **settings).metrics
    assert len(calls) == (rounds or 2)
    assert metrics["trained_rollouts"] == (6 * 4 if mixed else 0)
    assert metrics["rollouts"] == sum(calls)


def test_the_length_penalty_changes_rewards_and_not_who_is_wrong():
    group = group_of([1, 1, 0, 0], lengths=[100, 80, 90, 10], errors=[None, None, "a", "a"])
    batch, _ = make_method("dapo+dr-grpo+edas", max_new_tokens=100).credit([group])
    centred = np.array([0, 1, -0.5, 0]) - 0.125
    # One error class: β = 0.3 of the wrong rollouts' mean |A|, clipped at half of their own.
    expected = centred - [0, 0, 0.3 * 0.375, 0.125 / 2]
    np.testing.assert_allclose([example.advantage for example in batch.groups[0]], expected)
    assert batch.divisor == 280

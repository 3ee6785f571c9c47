"""A method says which estimator it falls back on, and is refused if it could learn nothing."""

import pytest
import tiny
from tiny import group_of, make_method

from outrider import InputError, Part


class Halve(Part):
    def shape(self, group, advantages):
        return advantages / 2


@pytest.mark.parametrize(
    ("method", "warns"),
    [("edas", True), ("svs", True), (Halve, True), ("maxrl+edas", False), ("dapo+edas", False)],
)
def test_a_method_without_an_estimator_says_that_it_uses_grpos(train, capsys, method, warns):
    train(method=method, steps=1, quiet=True)
    said = " ".join(capsys.readouterr().err.split())
    assert ("advantages of grpo, and not with those of the default method" in said) == warns


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("buckets", {}),
        ("buckets", {"reward": tiny.digits}),
        ("grpo+buckets", {}),
        ("maxrl+buckets", {"reward": tiny.digits}),
        ("w-reinforce+dars+buckets", {}),
        ("w-reinforce+dapo+buckets", {}),
        ("grpo+buckets", {"buckets": {"highest": 0.1}}),
        ("grpo+buckets", {"buckets": {"lowest": 1, "highest": 1}}),
    ],
)
def test_buckets_without_a_gradient_are_refused(method, settings):
    with pytest.raises(InputError, match=r"gives no gradient\. Use --method w-reinforce"):
        make_method(method, **{"buckets": {"highest": 0}} | settings)


def test_buckets_that_no_group_can_fall_in_are_refused():
    with pytest.raises(InputError, match="No group of --group-size 8 lies within"):
        make_method("w-reinforce+buckets", buckets={"lowest": 0.3, "highest": 0.35})


@pytest.mark.parametrize(
    ("method", "settings", "rewards"),
    [
        ("w-reinforce+buckets", {}, [0] * 8),
        ("bbg+dars+buckets", {}, [0] * 8),
        ("grpo+buckets", {"reward": tiny.digits}, [0, 0.5] * 4),
        ("dars+buckets", {"buckets": {"highest": 0.1}}, [1] + [0] * 63),
    ],
)
def test_buckets_that_are_accepted_have_a_gradient(method, settings, rewards):
    made = make_method(method, **{"buckets": {"highest": 0}} | settings)
    batch, _ = made.credit([group_of(rewards)])
    assert any(sample.advantage * sample.weight for sample in batch.groups[0])

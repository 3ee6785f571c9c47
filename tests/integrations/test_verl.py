"""The verl plug-in. The last tests need verl itself, and docs/integrations.md says how."""

import tomllib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from isolated import output_with_only

from outrider import InputError
from outrider.algorithms.method import Method
from outrider.algorithms.settings import train_config
from outrider.integrations.verl import Estimator, wrong_score
from outrider.integrations.verl.settings import ESTIMATORS
from outrider.types import Group, Problem, Rollout, Verdict

needs_verl = pytest.mark.skipif(not find_spec("verl"), reason="verl needs its own environment")
METHODS = [
    *((name, {}) for name in (*ESTIMATORS, "bbg", "maxrl+edas", "bbg+edas", "bbg+grpo")),
    ("bbg", {"bbg": {"k": 4, "threshold": 0.05, "positive": 0.5}}),
    ("pass-at-k+edas", {"pass_at_k": {"k": 2}, "edas": {"alpha": 2, "beta": 0.9, "kappa": 3}}),
    ("reinforce", {"reinforce": {"decay": 0.5}}),
]
SIZE = 6


def batch_of(scores, index, seed=0):
    """verl's tensors, with the reward on each response's last token."""
    lengths = torch.as_tensor(np.random.default_rng(seed).integers(1, 6, len(scores)))
    mask = (torch.arange(5) < lengths[:, None]).long()
    rewards = torch.zeros(mask.shape)
    rewards[torch.arange(len(scores)), lengths - 1] = torch.tensor(scores, dtype=torch.float32)
    return {"token_level_rewards": rewards, "response_mask": mask, "index": np.array(index, object)}


def step(method, seed, right=1.0):
    """A shuffled batch with two rows of padding, and the advantages that `method` gives it."""
    rng, tokens = np.random.default_rng(seed), np.zeros(1)
    groups, scores = [], []
    for successes in range(SIZE + 1):
        verdicts = [Verdict("correct")] * successes
        verdicts += [Verdict("wrong", str(rng.integers(3))) for _ in range(SIZE - successes)]
        rollouts = [Rollout(*[tokens] * 3, True, "", right * v.correct, v) for v in verdicts]
        groups.append(Group(Problem("", None, tokens), rollouts))
        scores += [right if v.correct else wrong_score(v.error_class) for v in verdicts]
    expected = [s.advantage * s.weight for each in method.credit(groups)[0].groups for s in each]
    index = np.array([*(f"uid-{row // SIZE}" for row in range(len(scores))), "pad", "pad"])
    order = rng.permutation(len(index))
    batch = batch_of(np.array([*scores, 0, 0])[order], index[order], seed)
    batch["response_mask"][torch.as_tensor(index[order] == "pad")] = 0
    return batch, np.array([*expected, 0, 0])[order, None] * batch["response_mask"].numpy()


def our_method(name, settings):
    fixed = {"model": "-", "data": "-", "out": "-", "loss": {"average": "token"}}
    return Method(train_config(None, fixed | {"method": name, "group_size": SIZE} | settings))


@pytest.mark.parametrize(("name", "settings"), METHODS)
@pytest.mark.parametrize("threshold", [None, 0.7])
def test_the_advantages_are_ours(name, settings, threshold):
    estimator, method = Estimator(), our_method(name, settings)
    config = {"outrider": {"method": name, "verdict_threshold": threshold, **settings}}
    for seed in range(2):
        batch, expected = step(method, seed, threshold or 1.0)
        advantages, returns = estimator(**batch, config=config)
        assert advantages.dtype == torch.float32 and returns.equal(advantages)
        np.testing.assert_allclose(advantages, expected, rtol=1e-6, atol=1e-7)


def test_marked_scores_are_equal_rewards_and_nan_is_left_out():
    batch = batch_of([wrong_score("a"), wrong_score("b"), 1, np.nan, 0], [0, 0, 1, 1, 1])
    advantages, _ = Estimator()(**batch, config={"outrider": {"method": "dr-grpo"}})
    assert advantages[:, 0].tolist() == [0, 0, 0.5, 0, -0.5]


@pytest.mark.parametrize(
    ("settings", "scores", "message"),
    [
        ({"method": "dars"}, [1, 0], "samples more rollouts"),
        ({"method": "gspo"}, [1, 0], "loss_mode=gspo"),
        ({"method": "maxlr"}, [1, 0], "Did you mean maxrl"),
        ({"method": "edas"}, [1, 0], "exactly one"),
        ({"method": "grpo+maxrl"}, [1, 0], "exactly one"),
        ({"method": "maxrl", "edas": {"alpha": 1}}, [1, 0], "edas is not a setting of maxrl"),
        ({"method": "bbg", "bbg": {"treshold": 1}}, [1, 0], "Did you mean threshold"),
        ({"method": "bbg", "bbg": {"k": 0.5}}, [1, 0], "whole number"),
        ({"method": "bbg", "bbg": {"threshold": 0.99}}, [1, 0], "gate every problem"),
        ({"method": "pass-at-k"}, [1, 0], "must exceed"),
        ({"method": "maxrl"}, [1, 0.1], "verdict_threshold"),
        ({"method": "maxrl+edas"}, [1, 0], "wrong_score"),
    ],
)
def test_what_would_give_a_wrong_number_is_refused(settings, scores, message):
    with pytest.raises(InputError, match=message):
        Estimator()(**batch_of(scores, [0, 0]), config={"outrider": settings})


def test_a_kl_penalty_in_the_reward_is_refused_where_it_would_hide_the_verdicts():
    with pytest.raises(InputError, match="use_kl_loss"):
        Estimator()(**batch_of([1, 0], [0, 0]), config={"use_kl_in_reward": True})


def test_the_entry_point_needs_only_numpy_and_torch():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    script = f"""
import types, torch
registry, name = {{}}, "verl.trainer.ppo.core_algos"
sys.modules[name] = types.ModuleType(name)
sys.modules[name].register_adv_est = lambda key: lambda value: registry.update({{key: value}})
import {project["entry-points"]["verl.plugins"]["outrider"]}
rewards = torch.tensor([[1.0], [0.0]])
print(registry["outrider"](rewards, torch.ones(2, 1), [0, 0])[0].round().flatten().tolist())
"""
    assert (
        output_with_only(["numpy", "torch", "torchgen", "typing_extensions"], script)
        == "[1.0, -1.0]"
    )


def in_verl(batch, *overrides):
    """Return the advantages from verl's own call, under its own config with these overrides."""
    from hydra import compose, initialize_config_module
    from verl import DataProto
    from verl.trainer.ppo.ray_trainer import compute_advantage

    with initialize_config_module("verl.trainer.config", version_base=None):
        algorithm = compose("ppo_trainer", list(overrides)).algorithm
    tensors = {key: batch[key].clone() for key in ("token_level_rewards", "response_mask")}
    data = DataProto.from_dict(tensors, {"uid": batch["index"]})
    return compute_advantage(data, algorithm.adv_estimator, config=algorithm).batch["advantages"]


@needs_verl
@pytest.mark.parametrize(("name", "settings"), METHODS[:-1])  # only one may keep a baseline
def test_verl_finds_the_plug_in_and_gets_our_advantages(name, settings):
    flags = [f"{t}.{key}={value}" for t, table in settings.items() for key, value in table.items()]
    overrides = [f"+algorithm.outrider.{flag}" for flag in (f"method={name}", *flags)]
    batch, expected = step(our_method(name, settings), 0)
    found = in_verl(batch, "algorithm.adv_estimator=outrider", *overrides)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-7)


@needs_verl
@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_verls_own_estimators_agree_with_ours_and_ignore_the_marks(name):
    batch, expected = step(our_method(name, {}), 0)
    found = in_verl(batch, f"algorithm.adv_estimator={name}")
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)

"""What one process and several ranks both do. Under torchrun: rank_scenarios.py MODELS OUT."""

import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import agents
import repertoires
import tiny
import torch
from safetensors.torch import save_file

import outrider
from outrider import distributed
from outrider.algorithms.losses import Ppo
from outrider.config.training import TrainConfig
from outrider.training.learner import Learner
from outrider.types import Batch

SVS = {"prompt": "pose {solution}", "fenced": False, "screen": False, "least_successes": 1}
RUNS = {
    "grpo": {"eval_data": repertoires.PROBLEMS[20:], "keep_best": 1, "snapshot_every": 2},
    "dars": {"method": "dars+edas", "dars": {"cap": 12}, "minibatches": 2, "loss": {"kl": 0.1}},
    "svs": {"method": "svs", "svs": SVS, "max_new_tokens": 40},
    "psra": {"method": "psra", "psra": {"budget": 3}, "recompute": True},
    "lora": {"lora": {"rank": 2}, "loss": {"kl": 0.1}, "method": "psra", "precision": "fp32"},
    "idle": {"prompts_per_step": 1, "group_size": 2, "method": "reinforce", "offload": True},
    "recipe": {"method": "outrider", "minibatches": 2, "max_new_tokens": 30},
    "episodes": {
        "environment_factory": agents.Echo,
        "data": agents.ECHO_ROWS,
        "stop": ["a", "e", "i"],
    }
    | {"max_new_tokens": 40, "max_observation_tokens": 100},
    "plain": {"fast_path": False, "token_budget": 16},
}


def exact_norms():
    """transformers' norm rounds to fp32 inside, which would hide any smaller difference."""

    def forward(norm, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)

    return mock.patch("transformers.models.llama.modeling_llama.LlamaRMSNorm.forward", forward)


def ends_in_a_digit(completions):
    return [float(any(map(str.isdigit, text[-2:]))) for text in completions]


def train(models, out, name, **changes):
    settings = {"model": models / "llama", "data": repertoires.PROBLEMS[:7], "reward": tiny.digits}
    settings |= {"steps": 3, "prompts_per_step": 4, "group_size": 4, "max_new_tokens": 8}
    settings |= {"lr": 1e-3, "precision": "fp64", "device": "cpu", "eval_samples": 4}
    settings |= {"token_budget": 40, "quiet": True} | RUNS[name]
    if name == "svs":
        settings["reward"] = ends_in_a_digit
    if settings.get("method") == "psra":
        settings["psra.repertoire"] = models / "repertoire"
    return outrider.train(out=out, **settings | changes)


def gradients(models, out):
    """Of fixed rollouts: all of them, and so few that a rank has none."""
    groups = tiny.ragged_examples()
    for name, batch in {"all": Batch(groups, 9), "one": Batch([groups[0][:1]], 9)}.items():
        policy = tiny.load_policy(
            str(models / "llama"), "fp64", sharded=distributed.world_size() > 1
        )
        config = TrainConfig(model="-", data="-", out="-", token_budget=24, loss={"entropy": 0.1})
        learner, found = Learner(policy, config, Ppo()), {}

        def keep(_, policy=policy, found=found):
            for key, weight in policy.trainable().items():
                found[key] = weight.grad.full_tensor() if policy.root else weight.grad
            return 1.0

        learner.optimizer.step = keep
        learner.update(batch)
        distributed.once(save_file)(found, out / f"{name}.safetensors")


def alike(models, out):
    """Whatever the number of ranks, these give the same files."""
    out.mkdir(exist_ok=True)
    gradients(models, out)
    for name in RUNS:
        train(models, out / name, name)
    repertoires.discover(models / "llama", out / "strategies", precision="fp64")
    settings = {"data": repertoires.PROBLEMS[:5], "reward": tiny.digits, "max_new_tokens": 8}
    outrider.evaluate(model=models / "llama", out=out / "eval", precision="fp64", **settings)


def faults(models, out):
    calls = []

    def digits(completions):
        calls.append(1)
        if distributed.rank() == 1 and len(calls) > 1:
            raise KeyError("on one rank")
        return tiny.digits(completions)

    class Signal(outrider.Part):
        def finish_step(self, groups):
            if distributed.rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            return {}

    class Stray(outrider.Part):
        def explore(self, step):
            return step.rollouts.sample([outrider.Request(step.problems[distributed.rank()], 2)])

    def graded_on_one(completions, trainer_state):
        top = 0.5 if distributed.rank() == 1 and trainer_state.global_step else 1
        return [top * reward for reward in tiny.digits(completions)]

    outrider.rewards.function.RETRY_SECONDS = ()
    for name, changes in {
        "raises": {"reward": digits},
        "signal": {"method": [Signal]},
        "stray": {"method": [Stray]},
        "graded": {"reward": graded_on_one},
        "unjudged": {"reward": graded_on_one, "method": "dars"},
        "diverges": {"lr": 1e9},
    }.items():
        try:
            train(models, out / name, "plain", **changes)
        except BaseException as error:
            (out / f"{name}-{distributed.rank()}.txt").write_text(repr(error))
    for threshold in 1, 0:
        train(models, out / "regraded", "grpo", steps=1, resume=True, verdict_threshold=threshold)


def resumed(models, out):
    """Runs that another number of ranks began."""
    for name in "dars", "lora":
        begun = out / f"{name}-begun"
        distributed.once(shutil.copytree)(models / f"{name}-begun", begun)
        train(models, begun, name, resume=True)


if __name__ == "__main__":
    models, out = map(Path, sys.argv[1:])
    torch.set_num_threads(1)
    with distributed.joined("cpu", 120), exact_norms():
        alike(models, out)
        resumed(models, out)
        faults(models, out)

        train(models, out / "begun", "dars", steps=1)

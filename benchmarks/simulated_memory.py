"""The peak memory of training at real model sizes, on the tests' pretend GPU.

Outrider's own loading, sampler, learner and optimiser run eagerly, on tensors that have sizes but
no values. The peak counts tensors, and so leaves out the CUDA context and the allocator's waste.
"""

import copy
import gc
import math
import sys
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from outrider import distributed
from outrider.algorithms.losses import Ppo
from outrider.config.training import TrainConfig
from outrider.inference.base import Job, SamplerSettings
from outrider.inference.engine import Engine, FastSampler
from outrider.models import fast_path
from outrider.models.hardware import Hardware
from outrider.models.memory import Budgets, Machine, MemoryModel
from outrider.models.policy import Policy
from outrider.models.reference import ReferenceModel
from outrider.models.shape import ModelShape
from outrider.models.source import ModelSource
from outrider.training.learner import Learner
from outrider.types import Batch, TrainingSample

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny
from pretend_cuda import pretend_cuda


def _config(family: str, *sizes: int, tied: bool = True, **more: object) -> PreTrainedConfig:
    names = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
    names += "num_attention_heads", "num_key_value_heads", "head_dim"
    settings = dict(zip(names, sizes, strict=True)) | more
    return AutoConfig.for_model(family, **settings, tie_word_embeddings=tied, dtype="bfloat16")


SHAPES = {
    "Qwen3-0.6B": _config("qwen3", 151936, 1024, 3072, 28, 16, 8, 128),
    "Qwen2.5-1.5B": _config("qwen2", 151936, 1536, 8960, 28, 12, 2, 128),
    "Qwen3-4B": _config("qwen3", 151936, 2560, 9728, 36, 32, 8, 128),
    "Qwen2.5-7B": _config("qwen2", 152064, 3584, 18944, 28, 28, 4, 128, tied=False),
    "SmolLM2-1.7B": _config(
        "llama", 49152, 2048, 8192, 24, 32, 32, 64, max_position_embeddings=8192
    ),
    "Gemma-2-2B": _config("gemma2", 256000, 2304, 9216, 26, 8, 4, 256),
    "Gemma-3-1B": _config("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 256, sliding_window=512),
    "Qwen3.5-2B": _config(
        "qwen3_5_text", 248320, 2048, 6144, 24, 8, 2, 256, linear_num_value_heads=16
    ),
}


class Lengths(NamedTuple):
    """The tokens that all prompts share, those of a prompt's own, and those of a response."""

    shared: int
    own: int
    response: int


PROMPTS = {
    "short": Lengths(0, 100, 512),
    "long": Lengths(0, 2000, 2048),
    "shared": Lengths(2000, 100, 50),
}
MODES = {"full": {}, "LoRA": {"lora": {"rank": 32}}, "KL": {"loss": {"kl": 0.04}}}


def memory_model(name: str, gb: float, lengths: Lengths, settings: dict) -> MemoryModel:
    """Return what `--dry-run --plan.memory-gb` computes with."""
    required = {"model": "-", "data": "-", "out": "-", "max_new_tokens": lengths.response}
    with torch.device("meta"):
        shape = ModelShape.of(AutoModelForCausalLM.from_config(copy.deepcopy(SHAPES[name])))
    machine = Machine(1, gb * 1e9, True, 2, gb * 1e9, math.inf)
    prompt = lengths.shared + lengths.own
    return MemoryModel(shape, TrainConfig(**required | settings), machine, prompt, sum(lengths))


def whole_peak(name: str, config: TrainConfig, budgets: Budgets, lengths: Lengths) -> int:
    """Simulate every layer of the model."""
    return max(_peaks(SHAPES[name], config, budgets, lengths).values())


def extrapolated_peak(name: str, config: TrainConfig, budgets: Budgets, lengths: Lengths) -> int:
    """Simulate 2 and 3 of a model's equal layers. The peak at each operator is linear in them."""
    layers = SHAPES[name].num_hidden_layers
    two, three = (_peaks(_with_layers(SHAPES[name], n), config, budgets, lengths) for n in (2, 3))
    return max(two[key] + (layers - 2) * (three[key] - two[key]) for key in two.keys() & three)


def _with_layers(config: PreTrainedConfig, count: int) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    config.num_hidden_layers = count
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:count]
    return config


def _peaks(
    model: PreTrainedConfig, config: TrainConfig, budgets: Budgets, lengths: Lengths
) -> Counter:
    """Return the most bytes in use after each kind of operator, in each stage of a run."""
    source = ModelSource("-", model, tiny.make_tokenizer(), frozenset([0]))
    hardware = Hardware(torch.device("cuda"), torch.bfloat16, True, True, True)
    sized = {"token_budget": budgets.token_budget, "recompute": budgets.recompute}
    config, peaks, stage = config.model_copy(update=sized), Counter(), "loading"

    def watch(operator: object, shape: tuple, dtype: torch.dtype) -> None:
        key = stage, operator, shape, dtype
        peaks[key] = max(peaks[key], gpu.used)

    entering = _entering_like_narrow_twin(model)
    with (
        patch.object(AutoModelForCausalLM, "from_pretrained", _reader(model)),
        patch("outrider.models.policy.enter_fast_path", entering),
        patch("outrider.training.learner.check_weight_norm"),
        patch("outrider.training.learner.check_likelihood", _score_one),
        pretend_cuda(gb=1e6, hollow=True) as gpu,
        distributed.joined("cuda", config.rank_timeout, even_alone=budgets.offload),
    ):
        gpu.watcher = watch
        gc.disable()  # a run must not count on the collector
        try:
            placing = {"sharded": budgets.offload, "offload": budgets.offload}
            policy = Policy.load(source, hardware, True, train=True, lora=config.lora, **placing)
            reference = ReferenceModel(policy)
            if config.loss.kl:
                reference.load()
            learner = Learner(policy, config, Ppo(), reference)
            learner.update(_batch(Lengths(0, 2, 2), 1, 1))  # which makes AdamW's moments
            stage, sampler = "sampling", FastSampler(budgets.resident)
            _sample(sampler, policy, config, budgets, lengths)
            stage = "learning"
            learner.update(_batch(lengths, config.group_size, budgets.token_budget))
            if budgets.resident:
                stage = "reloading"
                sampler.update_weights(policy, _settings(config, budgets))
        finally:
            gc.enable()
    return peaks


def _score_one(samples: list[TrainingSample], _: object, score: Callable, __: object) -> None:
    """Run the pass of the check for divergence, whose verdict would need values."""
    score(samples[:1])


def _reader(config: PreTrainedConfig) -> classmethod:
    def from_pretrained(cls: type, *_: object, dtype: object, **__: object) -> tuple:
        dtype = config.dtype if dtype == "auto" else dtype
        with torch.device("meta"):
            model = cls.from_config(copy.deepcopy(config), dtype=dtype)
        model.to_empty(device="cpu").tie_weights()
        return model, {"missing_keys": []}

    return classmethod(from_pretrained)


def _entering_like_narrow_twin(config: PreTrainedConfig):
    """The check for the fast path needs values, so it runs on a narrow model of the same kind."""
    narrow = copy.deepcopy(config)
    narrow.update({"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16})
    narrow.pad_token_id = None
    twin = AutoModelForCausalLM.from_config(narrow, dtype=torch.float32).eval()
    found = fast_path.enter_fast_path(twin, tiny.make_tokenizer())

    def enter(model: PreTrainedModel, _: object) -> fast_path.FastPath:
        model.set_attn_implementation(twin.config._attn_implementation)
        for module, other in zip(model.modules(), twin.modules(), strict=True):
            vars(module).update({k: v for k, v in vars(other).items() if "outrider" in k})
        return found

    return enter


def _prompts(lengths: Lengths, count: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    shared = rng.integers(1, 40000, lengths.shared)
    return [np.append(shared, rng.integers(1, 40000, lengths.own)) for _ in range(count)]


def _settings(config: TrainConfig, budgets: Budgets) -> SamplerSettings:
    limits = budgets.cache_tokens, budgets.concurrent_rollouts
    return SamplerSettings(config.sampling, frozenset([0]), *limits)


def _sample(
    sampler: FastSampler, policy: Policy, config: TrainConfig, budgets: Budgets, lengths: Lengths
) -> None:
    """Decode one token of a full batch, and then of a smaller one beside the first one's graph."""
    settings = _settings(config, budgets)
    sampler.update_weights(policy, settings)
    prompts = _prompts(lengths, max(2, min(16, 20_000 // (lengths.own + 1))))
    for rollouts in budgets.concurrent_rollouts, max(1, budgets.concurrent_rollouts - 64):
        seeds = np.array_split(np.arange(rollouts), len(prompts))
        jobs = deque(Job(p, each) for p, each in zip(prompts, seeds, strict=True) if len(each))
        # Without values every token is 0, which ends its sequence.
        next(Engine(sampler.engine.runner, settings).generate(jobs))
    sampler.sleep()


def _batch(lengths: Lengths, group_size: int, budget: int) -> Batch:
    """Return groups that fill two micro-batches, so that the second runs beside the gradients.

    Responses are shortened until whole groups fill the budget, which is the worst case.
    """
    rng, room = np.random.default_rng(1), max(budget, sum(lengths)) - lengths.shared
    count = -(-room // (lengths.own + group_size * lengths.response))
    tokens = room // count - lengths.own
    if tokens < 1:  # the prompts alone would exceed it
        count, tokens = count - 1, group_size * lengths.response
    responses = -(-tokens // lengths.response)
    groups = [
        [
            TrainingSample(
                prompt, tiny.completion(rng.integers(1, 40000, tokens // responses)), 1.0
            )
            for _ in range(responses)
        ]
        for prompt in _prompts(lengths, 2 * count)
    ]
    return Batch(groups, 1.0)

import math
from dataclasses import replace

import pytest
import tiny
import torch
from simulated_memory import MODES, PROMPTS, memory_model
from transformers import AutoModelForCausalLM, LlamaConfig

from outrider.config.commands import EvalConfig
from outrider.models.budgets import choose_budgets, savings
from outrider.models.loading import weightless
from outrider.models.memory import Machine
from outrider.models.shape import ModelShape
from outrider.models.source import inspect_model


@pytest.mark.parametrize("family", tiny.FAST)
def test_sizes_read_without_weights_are_those_of_a_forward_pass(model_of, family):
    policy = tiny.load_policy(model_of(family))
    shape = ModelShape.of(weightless(policy.source))
    assert shape.cache_numbers == policy.fast_path.cache_numbers
    states = sum(layer.window_state + layer.recurrent_state for layer in shape.layers)
    assert states == policy.fast_path.state_numbers


@pytest.mark.parametrize("family", tiny.PLAIN)
def test_a_model_on_the_plain_path_has_a_cache_or_states(model_of, family):
    shape = ModelShape.of(weightless(inspect_model(model_of(family))))
    assert shape.cache_numbers or all(layer.recurrent_state for layer in shape.layers)


def test_recurrent_states_limit_the_concurrent_rollouts():
    memory = memory_model("Qwen3.5-2B", 16, PROMPTS["short"], MODES["LoRA"])
    budgets = choose_budgets(memory)
    per_slot = 18 * (4 * 16 * 128 * 128 + 2 * 4 * 6144)
    states = memory.sampling(budgets)["recurrent states"]
    assert states == (budgets.concurrent_rollouts + 1) * per_slot and states < 16e9
    assert f"--concurrent-rollouts {budgets.concurrent_rollouts}" in savings(memory, budgets)


def test_the_cache_makes_room_for_the_reference_model():
    full, kl = (memory_model("Qwen3-0.6B", 24, PROMPTS["long"], MODES[m]) for m in ("full", "KL"))
    lost = choose_budgets(full).cache_tokens - choose_budgets(kl).cache_tokens
    assert lost * 2 * 28 * 2 * 1024 == pytest.approx(2 * 0.596e9, rel=0.01)


def test_the_sampler_stays_only_where_the_learner_loses_nothing():
    small, large = (
        choose_budgets(memory_model("Qwen2.5-1.5B", gb, PROMPTS["short"], {})) for gb in (40, 80)
    )
    assert not small.resident
    assert large.resident and large.token_budget >= 8192 and not large.recompute


def test_four_bits_and_evaluation_keep_no_copy_for_the_sampler():
    memory = memory_model("Qwen2.5-7B", 24, PROMPTS["short"], MODES["LoRA"])
    evaluation = replace(memory, config=EvalConfig(model="-", data="-"))
    for each, weights in (replace(memory, four_bit=True), 5.85e9), (evaluation, 15.23e9):
        items = each.sampling(choose_budgets(each))
        assert items["frozen weights"] == pytest.approx(weights, rel=0.01)
        assert not items["sampler's weights"]


@pytest.mark.parametrize("width", [2, 4])
def test_a_cpu_keeps_its_micro_batches_and_is_not_refused_for_being_busy(width):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, tie_word_embeddings=True))
    memory = memory_model("Qwen3-0.6B", 16, PROMPTS["short"], {})
    machine = Machine(1, 16e9, False, width, 12e9, math.inf)
    memory = replace(memory, shape=ModelShape.of(model), machine=machine)
    assert 1800 <= choose_budgets(memory).token_budget <= 2300
    assert choose_budgets(replace(memory, machine=machine._replace(free=1e8))).token_budget == 512

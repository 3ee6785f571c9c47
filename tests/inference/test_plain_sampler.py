"""How the plain sampler batches. test_samplers.py compares its log-probs for every family."""

import numpy as np
import policies
import pytest
import tiny
import torch

from outrider.inference import padded_batch
from outrider.inference.generate import PlainSampler
from outrider.inference.padded_batch import Batching
from outrider.inference.stop_strings import StopStrings


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", [*tiny.PLAIN, "qwen3_5", "gemma2"])
def test_these_models_can_be_padded(model_of, family, precision):
    policy, sampler = tiny.load_policy(model_of(family), precision, fast=False), PlainSampler()
    samples = policies.sampled(policy, sampler)
    assert sampler.batching == Batching.PADDED
    assert sampler.model.get_output_embeddings().weight.dtype == policy.hardware.dtype
    if precision == "fp32":
        assert policies.largest_gap(policy.model, samples) < 1e-4


def test_each_prompt_is_run_once_and_no_row_after_it_has_ended(model_of):
    policy, sampler, shapes = tiny.load_policy(model_of("bloom")), PlainSampler(), []
    policy.skeleton.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: shapes.append(tuple(inputs[0].shape))
    )
    stops = StopStrings(list("0123456789"), policy.source.tokenizer)
    policies.sampled(policy, sampler)  # which checks the model first
    shapes.clear()
    lengths = np.array([c.length for _, c in policies.sampled(policy, sampler, stops=stops)])
    assert lengths.min() < lengths.max()
    assert shapes == [(3, 9), *((sum(lengths > step), 1) for step in range(1, lengths.max()))]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_whose_state_takes_in_padding_gets_prompts_of_equal_length(model_of, precision):
    policy, sampler = tiny.load_policy(model_of("qwen3_5_text"), precision, False), PlainSampler()
    policy.skeleton.model.layers[0].linear_attn.register_forward_pre_hook(
        lambda _, inputs, options: (inputs, options | {"attention_mask": None}), with_kwargs=True
    )
    samples = policies.sampled(policy, sampler)
    assert sampler.batching == Batching.EQUAL_LENGTHS
    if precision == "fp32":
        assert policies.largest_gap(policy.model, samples) < 1e-4


def test_a_model_with_an_unknown_cache_samples_the_same_by_generate(model_of, monkeypatch):
    policy, sampler = tiny.load_policy(model_of("bloom")), PlainSampler()
    expected = policies.sampled(policy)
    monkeypatch.setattr(padded_batch, "CACHE_NAMES", ())
    samples = policies.sampled(policy, sampler)
    assert sampler.batching == Batching.GENERATE
    torch.testing.assert_close(*([c.tokens for _, c in each] for each in (samples, expected)))

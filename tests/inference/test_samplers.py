from collections import deque
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

from outrider.config.sampling import SamplingParams
from outrider.config.training import LoraConfig
from outrider.inference.base import Job, SamplerSettings
from outrider.inference.engine import FastSampler
from outrider.inference.generate import PlainSampler


def make_sampler(policy, max_new_tokens=12, temperature=1.0, **changes):
    params = SamplingParams(max_new_tokens=max_new_tokens, temperature=temperature)
    settings = SamplerSettings(params, policy.source.end_tokens, 2000, 64)._replace(**changes)
    sampler = FastSampler() if policy.fast else PlainSampler()
    sampler.update_weights(policy, settings)
    return sampler


def make_jobs(sizes=(6, 1, 9)):
    rng = np.random.default_rng(0)
    prompts = [group[0].prompt for group in tiny.ragged_examples()]
    return [Job(p, rng.integers(0, 2**63, n)) for p, n in zip(prompts, sizes, strict=True)]


def sample(sampler, jobs):
    results = dict(sampler.generate(deque(jobs)))
    assert [len(results[job]) for job in jobs] == [len(job.seeds) for job in jobs]
    return [(job.prompt, completion) for job in jobs for completion in results[job]]


def tokens_of(samples):
    return [completion.tokens.tolist() for _, completion in samples]


def assert_match(model, samples, temperature=1.0, tolerance=1e-4):
    with torch.no_grad():
        prompts = [prompt for prompt, _ in samples]
        tables = tiny.plain_distributions(model, prompts, tokens_of(samples), temperature)
    for (_, completion), table in zip(samples, tables, strict=True):
        expected = tiny.chosen(table, completion.tokens)
        entropies = torch.distributions.Categorical(logits=table).entropy()
        np.testing.assert_allclose(completion.logprobs, expected, atol=tolerance)
        np.testing.assert_allclose(completion.entropies, entropies, atol=tolerance)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("temperature", [0.3, 1.0])
@pytest.mark.parametrize("family", [*tiny.FAST, *tiny.PLAIN])
def test_logprobs_equal_a_plain_forward_pass(model_of, family, temperature, device):
    sampler = make_sampler(
        tiny.load_policy(model_of(family), device=device), temperature=temperature
    )
    assert_match(tiny.plain_model(model_of(family)), sample(sampler, make_jobs()), temperature)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "bloom"])
def test_bf16_logprobs_are_near_the_exact_ones(model_of, family, device):
    sampler = make_sampler(tiny.load_policy(model_of(family), "bf16", device=device))
    assert_match(tiny.plain_model(model_of(family)), sample(sampler, make_jobs()), tolerance=0.1)


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_the_gpu_code_run_on_any_device_equals_a_plain_forward_pass(model_of, family, monkeypatch):
    """Fixed batch sizes and the Triton kernel, which on a CPU runs in Triton's interpreter."""
    kernels = pytest.importorskip("outrider.inference.triton_attention")
    monkeypatch.setattr(kernels, "BUSY_PROGRAMS", 1)
    policy = tiny.load_policy(model_of(family), device=tiny.DEVICES[-1])
    policy.hardware = replace(policy.hardware, triton=True, cuda_graphs=True)
    sampler = make_sampler(policy, max_new_tokens=4)
    assert_match(tiny.plain_model(model_of(family)), sample(sampler, make_jobs((3, 1, 7))))


@pytest.mark.parametrize("family", ["qwen2", "bloom"])
def test_samples_do_not_depend_on_the_batch(model_of, family):
    policy, jobs = tiny.load_policy(model_of(family)), make_jobs()
    together = sample(make_sampler(policy), jobs)
    alone = [each for job in jobs for each in sample(make_sampler(policy), [job])]
    queued = sample(make_sampler(policy, concurrent_rollouts=3), jobs)
    for other in alone, queued:
        assert tokens_of(other) == tokens_of(together)
        for (_, a), (_, b) in zip(other, together, strict=True):
            np.testing.assert_allclose(a.logprobs, b.logprobs, atol=1e-4)


def test_both_paths_draw_the_same_samples(llama):
    fast, plain = (make_sampler(tiny.load_policy(llama, fast=fast)) for fast in (True, False))
    assert tokens_of(sample(fast, make_jobs())) == tokens_of(sample(plain, make_jobs()))


@pytest.mark.parametrize("cache_tokens", [29, 30, 45, 80])
def test_a_full_cache_delays_rollouts_and_changes_none(llama, cache_tokens, monkeypatch):
    monkeypatch.setattr("outrider.inference.engine.HEADROOM", 1)
    policy, jobs = tiny.load_policy(llama), make_jobs()
    sampler = make_sampler(policy, cache_tokens=cache_tokens)
    samples = sample(sampler, jobs)
    assert tokens_of(samples) == tokens_of(sample(make_sampler(policy), jobs))
    assert_match(tiny.plain_model(llama), samples)
    assert sampler.engine._free_up(cache_tokens), "slots leaked"
    assert sampler.sleep()["sampler_preempted"] > 0


def test_no_token_is_run_twice(llama):
    """Not a common opening, not a group's prompt, not a common start of two responses."""
    sampler = make_sampler(tiny.load_policy(llama), temperature=0.3)
    samples = sample(sampler, make_jobs())
    sequences = [(*prompt, *completion.tokens[:-1]) for prompt, completion in samples]
    prefixes = {sequence[: i + 1] for sequence in sequences for i in range(len(sequence))}
    assert sampler.sleep()["sampler_forwarded_tokens"] == len(prefixes)


def test_a_second_round_finds_its_prompt_cached(llama):
    sampler = make_sampler(tiny.load_policy(llama), max_new_tokens=1)
    prompt = np.arange(3, 43)
    rounds = [sample(sampler, [Job(prompt, np.arange(4) + start)]) for start in (0, 4)]
    assert_match(tiny.plain_model(llama), rounds[1])
    assert sampler.sleep()["sampler_forwarded_tokens"] == 40 + 1


@pytest.mark.parametrize("fast", [True, False])
def test_generation_config_gives_end_tokens_and_nothing_else(llama, tmp_path, fast):
    folder = tiny.save_model(tmp_path)
    Path(folder, "generation_config.json").write_text(
        '{"do_sample": true, "top_k": 1, "repetition_penalty": 9.0, "min_new_tokens": 9,'
        f' "suppress_tokens": [5], "eos_token_id": [{tiny.TURN}, 20]}}'
    )
    samples = sample(make_sampler(tiny.load_policy(folder, fast=fast)), make_jobs((40, 40, 40)))
    assert_match(tiny.plain_model(llama), samples)
    ends = {tiny.EOS, tiny.TURN, 20}
    assert {c.tokens[-1] for _, c in samples if c.finished} == ends
    for _, completion in samples:
        assert not ends & set(completion.tokens[:-1])
        assert completion.finished == (completion.tokens[-1] in ends)
        assert completion.finished or len(completion.tokens) == 12


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_after_sleeping_it_samples_from_the_new_weights(model_of, family, lora):
    policy = tiny.load_policy(model_of(family), lora=LoraConfig(rank=lora))
    reference = tiny.load_policy(model_of(family), fast=False, lora=LoraConfig(rank=lora))
    sampler = make_sampler(policy)
    sample(sampler, make_jobs())
    settings = (sampler.engine if policy.fast else sampler).settings
    sampler.sleep()
    for parameter in policy.trainable().values():
        parameter.data += 0.03 * torch.randn_like(parameter)
    reference.model.load_state_dict(policy.model.state_dict())
    sampler.update_weights(policy, settings)
    assert_match(reference.model, sample(sampler, make_jobs()))
    torch.testing.assert_close(policy.model.state_dict(), reference.model.state_dict())


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_a_hybrids_sequences_come_and_go_without_touching_each_other(model_of, family, monkeypatch):
    """Batch slots are reused, also by a prompt of one token, and sequences are preempted."""
    monkeypatch.setattr("outrider.inference.engine.HEADROOM", 1)
    policy = tiny.load_policy(model_of(family))
    sampler = make_sampler(policy, concurrent_rollouts=4, cache_tokens=45)
    assert_match(tiny.plain_model(model_of(family)), sample(sampler, make_jobs()))
    assert sampler.sleep()["sampler_preempted"] > 0


def test_a_hybrid_prefills_a_groups_prompt_once(model_of):
    sampler = make_sampler(tiny.load_policy(model_of("qwen3_5_text")), max_new_tokens=1)
    samples = sample(sampler, [Job(np.arange(100) % 40 + 3, np.arange(8))])
    assert_match(tiny.plain_model(model_of("qwen3_5_text")), samples)
    assert sampler.sleep()["sampler_forwarded_tokens"] == 99 + 8

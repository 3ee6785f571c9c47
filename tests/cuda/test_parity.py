"""The sampler and the learner on a GPU, real or pretend, against a plain pass on the CPU."""

from collections import deque

import numpy as np
import pytest
import tiny
import torch
from pretend_cuda import kernels, pretend_cuda

from outrider.algorithms.losses import Ppo
from outrider.config.sampling import SamplingParams
from outrider.config.training import LoraConfig, TrainConfig
from outrider.inference import triton_attention
from outrider.inference.base import Job, SamplerSettings
from outrider.inference.engine import FastSampler
from outrider.training.learner import Learner
from outrider.training.loss import FixedLogprobs

FAMILIES = ["llama", "qwen2", "gemma2", "qwen3_moe", "qwen3_5_text"]
"""Dense, with a sliding window, with soft caps, with experts, and a hybrid."""
TOLERANCE = {"fp32": 1e-4, "bf16": 0.15}


def start(policy, sampler=None, **params):
    sampler = sampler or FastSampler()
    params = SamplingParams(**{"max_new_tokens": 6, "temperature": 1.0} | params)
    sampler.update_weights(policy, SamplerSettings(params, policy.source.end_tokens, 500, 16))
    return sampler


def sample(sampler, sizes=(3, 1, 6)):
    prompts = [group[0].prompt for group in tiny.ragged_examples()]
    jobs = [Job(p, np.arange(n) + len(p)) for p, n in zip(prompts, sizes, strict=True)]
    results = dict(sampler.generate(deque(jobs)))
    return [(job.prompt, completion) for job in jobs for completion in results[job]]


@torch.no_grad()
def errors(model, samples):
    prompts, responses = zip(*((p, c.tokens) for p, c in samples), strict=True)
    pairs = zip(samples, tiny.plain_distributions(model, prompts, responses), strict=True)
    return np.concatenate(
        [abs(tiny.chosen(t, c.tokens).numpy() - c.logprobs) for (_, c), t in pairs]
    )


def gradient_error(folder, policy):
    samples = [each for group in tiny.ragged_examples() for each in group]
    config = TrainConfig(model="-", data="-", out="-", token_budget=60)
    Learner(policy, config, Ppo()).accumulate(samples, 1, FixedLogprobs())
    model = tiny.plain_model(folder)
    responses = [each.completion.tokens for each in samples]
    tables = tiny.plain_distributions(model, [each.prompt for each in samples], responses)
    terms = zip(samples, tables, responses, strict=True)
    sum(-s.advantage * tiny.chosen(table, r).sum() for s, table, r in terms).backward()
    actual, expected = (
        torch.cat([p.grad.flatten().cpu() for p in each.parameters()])
        for each in (policy.model, model)
    )
    return float((actual - expected).norm() / expected.norm())


@pytest.fixture
def load(model_of):
    return lambda family, *more, **options: tiny.load_policy(
        model_of(family), *more, device="cuda", **options
    )


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_and_gradients_equal_a_plain_pass(model_of, load, family, precision, gpu):
    policy = load(family, precision)
    assert policy.hardware.flash_attention and policy.hardware.triton, policy.obstacle
    gpu.counts.clear()
    found = errors(tiny.plain_model(model_of(family)), sample(start(policy)))
    # In bf16 a token may go to another expert.
    assert np.quantile(found, 0.9 if precision == "bf16" else 1) < TOLERANCE[precision]
    assert gpu.counts["replay"] and policy.hardware.cuda_graphs
    gpu.counts.clear()
    assert gradient_error(model_of(family), policy) < TOLERANCE[precision]
    has_flash = precision == "bf16" and family != "gemma2"
    assert bool(gpu.counts["_varlen_attn"]) == has_flash


@pytest.mark.parametrize("params", [{}, {"top_p": 0.9, "top_k": 20}, {"temperature": 0}], ids=str)
def test_a_decoding_step_makes_one_transfer_each_way(load, pretend_gpu, params):
    sampler = start(load("qwen2", "bf16"), **params)
    runner, step, transfers = sampler.engine.runner, sampler.engine._step, []

    def counted_step():
        pretend_gpu.counts.clear()
        ended = step()
        if not ended:  # the end of a sequence also reads its cache slots
            transfers.append((pretend_gpu.counts["to device"], pretend_gpu.counts["to host"]))
        return ended

    sampler.engine._step = counted_step
    sample(sampler)
    assert runner.graphs and len(transfers) > 2 and set(transfers) == {(1, 1)}


@pytest.mark.parametrize(
    ("family", "rank"), [("llama", 0), ("llama", 2), ("qwen3_moe", 0), ("qwen3_5_text", 0)]
)
def test_a_resident_sampler_captures_once_and_follows_the_weights(
    model_of, load, gpu, family, rank
):
    policy, sampler = load(family, lora=LoraConfig(rank=rank)), FastSampler(resident=True)
    plain = tiny.load_policy(model_of(family), fast=False, lora=LoraConfig(rank=rank)).model
    captures = []
    for _ in range(3):
        gpu.counts.clear()
        samples = sample(start(policy, sampler, max_new_tokens=3), (3, 1, 4))
        sampler.sleep()
        captures.append(gpu.counts["capture"])
        assert errors(plain, samples).max() < 1e-4
        for weight in policy.trainable().values():
            weight.data += 0.03 * torch.randn_like(weight)
        plain.load_state_dict(policy.model.state_dict())
        assert errors(plain, samples).max() > 0.01
    assert captures == [1, 0, 0]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_a_model_that_cannot_be_captured_decodes_without_graphs(
    model_of, load, gpu, family, caplog
):
    policy = load(family)
    sampler = start(policy)
    # Between two of the joined projections, and after a hybrid has advanced its states.
    norm = sampler.engine.runner.weights.model.model.layers[1].self_attn.q_norm
    norm.register_forward_pre_hook(lambda _, inputs: float(inputs[0].sum()) and None)
    assert errors(tiny.plain_model(model_of(family)), sample(sampler)).max() < 1e-4
    assert "decodes without CUDA graphs:" in caplog.text
    assert not policy.hardware.cuda_graphs


def raising(*_, **__):
    raise RuntimeError("Failed to find C compiler.")


def break_flash(patch, wrong, name="_varlen_attn"):
    right = kernels.OPERATORS[name]
    doubled = lambda *x: tuple(2 * y if y.is_floating_point() else y for y in right(*x))  # noqa: E731
    patch.setitem(kernels.OPERATORS, name, doubled if wrong else raising)


def break_flash_backward(patch, wrong):
    break_flash(patch, wrong, "_varlen_attn_backward")


def break_triton(patch, wrong):
    unscaled = lambda *x, **constants: kernels.attend_part(*x[:-1], 1.0, **constants)  # noqa: E731
    patch.setattr(triton_attention.attend_part, "function", unscaled if wrong else raising)


def break_graphs(patch, wrong):
    patch.setattr("pretend_cuda.graphs.Graph.replay", (lambda _: None) if wrong else raising)


def break_capture(patch, wrong):
    patch.setattr("pretend_cuda.graphs.Graph.record", raising)


BREAKS = {
    break_flash: ("FlashAttention", (False, True, True)),
    break_flash_backward: ("FlashAttention", (False, True, True)),
    break_triton: ("Triton", (True, False, False)),
    break_graphs: ("graph capture", (True, True, False)),
    break_capture: ("graph capture", (True, True, False)),
}


@pytest.mark.parametrize(("damage", "wrong"), [(f, w) for f in BREAKS for w in (False, True)][:-1])
def test_a_piece_that_fails_its_check_gives_way_to_stock_pytorch(
    model_of, load, pretend_gpu, monkeypatch, caplog, damage, wrong
):
    damage(monkeypatch, wrong)
    policy, (name, expected) = load("qwen2", "bf16"), BREAKS[damage]
    hardware = policy.hardware
    assert (hardware.flash_attention, hardware.triton, hardware.cuda_graphs) == expected
    (message,) = (each.getMessage() for each in caplog.records if each.levelname == "WARNING")
    assert name in message and ("result is" if wrong else "C compiler") in message
    assert errors(tiny.plain_model(model_of("qwen2")), sample(start(policy))).max() < 0.15
    assert gradient_error(model_of("qwen2"), policy) < 0.05


def test_an_older_gpu_runs_in_fp32_without_flash_attention(llama):
    with pretend_cuda(capability=(7, 5)):
        policy = tiny.load_policy(llama, "auto", device="cuda")
        assert policy.hardware.precision == "fp32" and not policy.hardware.flash_attention
        assert errors(tiny.plain_model(llama), sample(start(policy))).max() < 1e-4

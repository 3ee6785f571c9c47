"""Compiled code gives eager code's results, and a run does not depend on when it was compiled."""

import shutil

import pytest
import tiny
import torch
from inference.test_samplers import assert_match, make_jobs, make_sampler, sample
from safetensors.torch import load_file
from torch.profiler import profile
from training.test_learner import assert_close, flat, gradient, make_learner, plain_loss

from outrider.inference import model_runner
from outrider.models.compiler import compiling_pays
from outrider.training.loss import FixedLogprobs

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


def compiled_calls(work):
    with profile() as events:
        work()
    return sum(event.count for event in events.key_averages() if "CompiledFxGraph" in event.key)


@needs_compiler
@pytest.mark.parametrize("budget", [4, 1000], ids=["checkpointed", "whole"])
def test_the_compiled_gradient_equals_a_padded_reference(llama, budget):
    examples, policy = flat(tiny.ragged_examples()), tiny.load_policy(llama)
    policy.compiler.enabled = True
    learner = make_learner(policy, token_budget=budget)
    learner.compile()
    assert compiled_calls(lambda: learner.accumulate(examples, 9, FixedLogprobs())) > 10
    reference = tiny.plain_model(llama)
    plain_loss(reference, examples, 9).backward()
    assert_close(gradient(policy.model), gradient(reference))


@needs_compiler
def test_compiled_logprobs_equal_a_plain_forward_pass(llama, monkeypatch):
    monkeypatch.setattr(model_runner, "LEAST_COMPILED_ROWS", 2)
    policy, samples = tiny.load_policy(llama), []
    policy.compiler.enabled = True
    sampler = make_sampler(policy)
    assert compiled_calls(lambda: samples.extend(sample(sampler, make_jobs()))) > 24
    assert_match(tiny.plain_model(llama), samples)


@needs_compiler
def test_a_compiled_run_resumes_bit_for_bit(train, monkeypatch):
    monkeypatch.setattr(model_runner, "LEAST_COMPILED_ROWS", 2)
    whole = train("whole", steps=3, compile=True)
    train("parts", steps=1, compile=True)
    torch.compiler.reset()  # as in a new process
    parts = train("parts", steps=3, resume=True)
    expected, actual = (load_file(run.model / "model.safetensors") for run in (whole, parts))
    assert all(expected[name].equal(actual[name]) for name in expected)
    assert "compile = true" in (parts.path / "config.toml").read_text()


def test_without_a_compiler_the_run_says_so_and_goes_on_eagerly(train, capsys, tmp_path):
    from torch._inductor import config

    model = tiny.save_model(tmp_path / "model", hidden_size=64)  # which no other test compiles
    with config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        failed = train("failed", model=model, compile=True)
    assert capsys.readouterr().err.count("Going on without torch.compile") == 1
    eager = train("eager", model=model, compile=False)
    expected, actual = (load_file(run.model / "model.safetensors") for run in (eager, failed))
    assert all(expected[name].equal(actual[name]) for name in expected)


def test_only_a_long_run_is_compiled(train):
    assert "compile = false" in (train().path / "config.toml").read_text()
    tokens = 500 * 512 * 200
    assert compiling_pays(6 * 1.5e9 * tokens, 500 * 200, gpu=True)

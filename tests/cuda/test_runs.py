"""Whole commands on a GPU, real or pretend."""

import gc
import tomllib

import pytest
import tiny
import torch
from pretend_cuda import pretend_cuda
from safetensors.torch import load_file

import outrider
from outrider import InputError
from outrider.inference import triton_attention
from outrider.inference.model_runner import ModelRunner
from outrider.models import budgets, memory
from outrider.training.logprobs import OutputLayer

CUDA = {"device": "cuda", "precision": "bf16"}


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def stored(tmp_path, out="run"):
    return tomllib.loads((tmp_path / out / "config.toml").read_text())


def out_of_memory_at(monkeypatch, owner, name, calls):
    """Make these calls of a method fail, after it has done its work."""
    original, count = getattr(owner, name), iter(range(1, 10_000))

    def failing(*arguments):
        result = original(*arguments)
        if next(count) in calls:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return result

    monkeypatch.setattr(owner, name, failing)


def assert_same_weights(*runs):
    first, second = (load_file(run.model / "model.safetensors") for run in runs)
    torch.testing.assert_close(first, second, atol=2e-5, rtol=0)


@pytest.mark.parametrize("settings", [{"loss": {"kl": 0.1}}, {"lora": {"rank": 2}}], ids=str)
def test_a_run_trains_with_few_captures_and_frees_its_memory(train, gpu, no_collector, settings):
    from outrider.models.rounding import _thresholds

    captures = []

    class Watch(outrider.Callback):
        def on_step(self, metrics, groups):
            captures.append(gpu.counts["capture"])

    held_out = {"eval_data": tiny.HELD_OUT[:2], "eval_samples": 2, "split_by": ""}
    run = train(**CUDA, **settings, **held_out, steps=3, prompts_per_step=2, callbacks=[Watch()])
    assert all(step["logprob_gap"] < 0.05 for step in run.metrics)
    assert any(step["grad_norm"] for step in run.metrics)
    assert captures[0] == captures[-1] and gpu.counts["_varlen_attn"]
    _thresholds.cache_clear()
    assert gpu.peak > 300_000 and gpu.used < 2_000


def test_a_run_equals_the_same_run_on_the_cpu_and_resumes(train, gpu):
    train(device="cuda", steps=1)
    assert_same_weights(train(device="cuda", resume=True), train("cpu"))


def test_an_evaluation_equals_the_cpus_and_frees_its_memory(evaluate, gpu, no_collector):
    (result,) = evaluate(device="cuda")
    assert gpu.counts["replay"] and gpu.used < 2_000
    assert result.pass_at == evaluate("cpu")[0].pass_at


def test_a_run_that_fails_frees_its_memory(train, gpu, no_collector):
    class Fail(outrider.Callback):
        def on_step(self, metrics, groups):
            raise KeyError

    with pytest.raises(KeyError) as held:
        train(**CUDA, callbacks=[Fail()])
    assert held.traceback and gpu.used < 2_000


def test_experts_are_not_copied_for_each_token_on_an_a100(evaluate, model_of, capsys):
    with pretend_cuda(capability=(8, 0)) as gpu:
        evaluate(**CUDA, model=model_of("qwen3_moe"), samples=1, max_new_tokens=2)
    assert gpu.counts["triton"] and not gpu.counts["capture"]
    assert "Experts decode without CUDA graphs" in capsys.readouterr().out


def test_check_passes(gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Triton on, CUDA graphs on" in outrider.check(max_new_tokens=3)["CUDA kernels"]


def test_check_says_which_piece_is_off_and_why(pretend_gpu, tmp_path, monkeypatch):
    def no_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(triton_attention.store_token, "function", no_compiler)
    text = outrider.check(max_new_tokens=3)["CUDA kernels"]
    assert "FlashAttention on, Triton off" in text and "C compiler" in text


def test_the_learner_tries_again_with_the_right_gradient(train, gpu, tmp_path, monkeypatch):
    settings = {"device": "cuda", "token_budget": 60, "epochs": 2, "loss": {"kl": 0.1}, "steps": 1}
    expected = train("whole", **settings)
    out_of_memory_at(monkeypatch, OutputLayer, "_inputs_grad", {2})  # halfway into a micro-batch
    run = train(**settings)
    assert_same_weights(run, expected)
    for name in "loss", "grad_norm", "kl":
        assert run.metrics[0][name] == pytest.approx(expected.metrics[0][name], abs=1e-5)
    assert (
        stored(tmp_path)["token_budget"] <= 30 and stored(tmp_path, "whole")["token_budget"] == 60
    )


def test_the_sampler_tries_again_with_the_same_tokens(train, gpu, tmp_path, monkeypatch):
    expected = train("whole", device="cuda", steps=1)
    out_of_memory_at(monkeypatch, ModelRunner, "step", {5})
    assert_same_weights(train(device="cuda", steps=1), expected)
    assert stored(tmp_path)["concurrent_rollouts"] == 256


def test_a_run_that_no_budget_saves_ends_with_a_message(train, gpu, monkeypatch):
    out_of_memory_at(monkeypatch, OutputLayer, "_raw", range(10_000))
    with pytest.raises(InputError, match="ran out of memory, and a smaller batch would not help"):
        train(device="cuda")


def test_one_of_several_ranks_stores_a_lower_budget_and_stops(train, tmp_path, monkeypatch):
    from outrider import distributed

    def failing(*_):
        monkeypatch.setattr(distributed, "world_size", lambda: 2)  # and no collective may follow
        raise torch.OutOfMemoryError

    monkeypatch.setattr(OutputLayer, "backward", failing)
    with pytest.raises(InputError, match=r"Rank 0 ran out of memory .* is now stored"):
        train(token_budget=40)
    assert stored(tmp_path)["token_budget"] <= 20


def test_stored_budgets_are_kept_on_the_same_card_and_lowered_on_a_smaller(
    train, pretend_gpu, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(memory.RUNTIME_BYTES, True, 0)
    monkeypatch.setitem(memory.PREFILL_TOKENS, True, 256)
    names = "token_budget", "cache_tokens", "recompute"
    sizes = []
    for steps, capacity in (1, 60e6), (2, 59.5e6), (3, 3e6):
        pretend_gpu.capacity = capacity
        train(device="cuda", steps=steps, resume=True)
        sizes.append([stored(tmp_path)[name] for name in names])
    assert sizes[0] == sizes[1] and sizes[2][0] < sizes[1][0] < budgets.MOST_TOKENS
    assert sizes[2][2] and not sizes[1][2]
    assert "To fit in memory, this run uses" in capsys.readouterr().out


def test_a_run_or_evaluation_that_cannot_fit_stops_before_loading(train, evaluate, pretend_gpu):
    pretend_gpu.capacity = 1e9
    for command in train, evaluate:
        with pytest.raises(InputError, match=r"will not fit.*16 GB free on a GPU"):
            command(device="cuda")
    assert not pretend_gpu.peak

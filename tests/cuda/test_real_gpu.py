"""What only a real GPU can show: its compiled kernels, their repeatability, and its allocator."""

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LONG = {"device": "cuda", "precision": "bf16", "max_new_tokens": 400, "group_size": 8}
KINDS = {"full": {}, "LoRA": {"lora": {"rank": 4}}, "offload": {"offload": True}}


def alternating(completions):
    return [place % 2 for place in range(len(completions))]


@pytest.fixture
def long_run(train, tmp_path, gpu):
    """Responses that span several of FlashAttention's blocks, since the end token is rare."""
    shape = {"hidden_size": 256, "vocab_size": 1024, "initializer_range": 0.05}
    model = tiny.save_model(tmp_path / "model", "qwen2", sliding_window=300, **shape)
    usual = LONG | {"model": model, "reward": alternating, "lr": 1e-4}
    return lambda out, **settings: train(out, **usual | settings)


@pytest.mark.parametrize("compile", [False, True])
def test_a_run_resumes_bit_for_bit(long_run, compile):
    whole = long_run("whole", steps=3, compile=compile)
    long_run("parts", steps=1, compile=compile)
    torch.compiler.reset()  # as in a new process
    parts = long_run("parts", steps=3, resume=True)
    expected, actual = (load_file(run.model / "model.safetensors") for run in (whole, parts))
    assert all(expected[name].equal(actual[name]) for name in expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_compiled_step_equals_an_eager_one(long_run, kind, capsys):
    settings = KINDS[kind] | {"steps": 2, "precision": "fp32", "max_new_tokens": 24}
    eager, compiled = (long_run(str(x), compile=x, **settings).metrics for x in (False, True))
    assert "without" not in capsys.readouterr().err
    assert compiled[0]["grad_norm"] == pytest.approx(eager[0]["grad_norm"], rel=1e-3)
    assert all(step["logprob_gap"] < 1e-4 for step in compiled)


def test_a_run_goes_on_when_the_allocator_really_runs_out(long_run, capsys):
    settings = {"prompts_per_step": 7, "group_size": 16, "steps": 1}
    (expected,) = long_run("roomy", **settings).metrics
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 450e6) / total)
    try:
        (step,) = long_run("tight", **settings).metrics
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "ran out of memory" in capsys.readouterr().err
    assert step["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.02)


def test_a_model_learns(train, gpu):
    run = train(device="cuda", precision="bf16", steps=25, group_size=16, lr=3e-3)
    accuracies = [step["accuracy"] for step in run.metrics]
    assert np.mean(accuracies[:2]) < 0.7 and np.mean(accuracies[-5:]) > 0.9

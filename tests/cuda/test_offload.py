"""PyTorch's FSDP2 with CPU offloading, in one process on a GPU, real or pretend."""

import pytest
import torch
from safetensors.torch import load_file

import outrider
from outrider.models import budgets
from outrider.models.rounding import _thresholds
from outrider.training.logprobs import OutputLayer

KINDS = {"full": {}, "LoRA": {"lora": {"rank": 2}}}
SMALL = {"device": "cuda", "prompts_per_step": 2, "max_new_tokens": 4, "token_budget": 24}
SMALL |= {"loss": {"kl": 0.1}}  # which runs the reference, and trains on every group


def weights(run):
    return load_file(run.model / "model.safetensors")


@pytest.mark.parametrize("kind", KINDS)
def test_an_offloaded_run_resumes_and_equals_one_without_offloading(train, gpu, kind):
    settings = SMALL | KINDS[kind] | {"optimizer": {"max_grad_norm": 0.01}, "steps": 3}
    train(**settings | {"steps": 1}, offload=True)
    run = train(**settings, offload=True, resume=True)
    assert gpu.used < 2_000
    expected = train("plain", **settings | {"device": "cpu"})
    torch.testing.assert_close(weights(run), weights(expected), atol=2e-5, rtol=0)
    for ours, theirs in zip(run.metrics, expected.metrics, strict=True):
        assert ours["micro_batches"] > 1 and ours["logprob_gap"] < 1e-4
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)
        assert ours["grad_norm"] > 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_in_bf16_it_survives_a_retry_and_leaves_nothing_on_the_device_between_steps(
    train, gpu, monkeypatch, capsys, kind
):
    held, calls, inputs_grad = [], iter(range(10_000)), OutputLayer._inputs_grad

    class Watch(outrider.Callback):
        def on_step(self, metrics, groups):
            _thresholds.cache_clear()
            held.append(gpu.used)

    def failing(*arguments):
        if next(calls) == 1:
            raise torch.OutOfMemoryError
        return inputs_grad(*arguments)

    settings = SMALL | KINDS[kind] | {"precision": "bf16", "steps": 1}
    expected = train("plain", **settings)
    monkeypatch.setattr(OutputLayer, "_inputs_grad", failing)
    # Without its CUDA graphs, the sampler holds nothing between steps.
    monkeypatch.setattr(budgets, "_may_stay", lambda _: False)
    (step,) = train(**settings, offload=True, callbacks=[Watch()]).metrics
    assert "ran out of memory" in "".join(capsys.readouterr())
    assert step["grad_norm"] == pytest.approx(expected.metrics[0]["grad_norm"], rel=0.02)
    assert step["logprob_gap"] < 0.05 and held[0] < 2_000

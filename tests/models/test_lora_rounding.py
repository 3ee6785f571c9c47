"""A LoRA update far below one step of bf16 still reaches the sampler and the saved model."""

import pytest
import tiny
import torch
from safetensors.torch import load_file

from outrider.config.training import LoraConfig
from outrider.models.hardware import choose_hardware
from outrider.models.policy import Policy
from outrider.models.source import inspect_adapter, inspect_model

WIDE = {"hidden_size": 256, "intermediate_size": 512}


@pytest.mark.parametrize("reloaded", [None, "adapter", "model"])
def test_the_sampler_keeps_a_small_update(tmp_path, reloaded):
    folder = tiny.save_model(tmp_path / "base", dtype=torch.bfloat16, **WIDE)
    policy = tiny.load_policy(folder, "bf16", fast=False, lora=LoraConfig(rank=4))
    for name, weight in policy.trainable().items():
        if "lora_B" in name:
            weight.data.normal_(std=3e-5)
    exact = dict(policy.weights(torch.float32))
    policy.save_trained(tmp_path / "adapter")
    policy.save_unsharded(tmp_path / "model")
    if reloaded:
        saved = tmp_path / reloaded
        source = inspect_model(str(saved)) if reloaded == "model" else inspect_adapter(saved, None)
        policy = Policy.load(source, choose_hardware("cpu", "bf16"), fast=False)
    sampled, base = policy.for_sampling().state_dict(), load_file(f"{folder}/model.safetensors")
    update, kept = (
        torch.cat([(each[name].float() - base[name].float()).flatten() for name in base])
        for each in (exact, sampled)
    )
    assert kept @ update / (update @ update) == pytest.approx(1, abs=0.03)
    assert not kept[update == 0].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_base_is_saved_with_all_its_digits(train, tmp_path, dtype):
    folder = tiny.save_model(tmp_path / "base", dtype=dtype)
    run = train(model=folder, lora={"rank": 2}, precision="bf16", lr=1e-9)
    saved, base = (
        load_file(run.model / "model.safetensors"),
        load_file(f"{folder}/model.safetensors"),
    )
    torch.testing.assert_close(saved, base, rtol=0, atol=1e-6, check_dtype=False)

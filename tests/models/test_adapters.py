"""Training a saved adapter further, and LoRA on experts and hybrids."""

import json
import shutil
from pathlib import Path

import peft
import policies
import pytest
import tiny
import torch
from policies import logits, save_adapter
from safetensors.torch import load_file

import outrider
from outrider import InputError
from outrider.config.training import LoraConfig
from outrider.models.hardware import choose_hardware
from outrider.models.policy import Policy
from outrider.models.reference import ReferenceModel
from outrider.models.source import inspect_model


def assert_same(a, b):
    torch.testing.assert_close(logits(a), logits(b), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3", "qwen3_next", "gpt2"])
def test_the_sampler_and_the_saved_adapter_agree_with_peft(model_of, tmp_path, family):
    policy = tiny.load_policy(model_of(family), lora=LoraConfig(rank=2, alpha=4))
    policies.randomise_adapters(policy.model)
    policy.save_trained(tmp_path)
    expected = peft.PeftModel.from_pretrained(tiny.plain_model(model_of(family)), tmp_path)
    samples = policies.sampled(policy)
    assert policies.largest_gap(expected, samples) < 1e-4
    assert policies.largest_gap(tiny.plain_model(model_of(family)), samples) > 0.01


def test_adapters_on_experts_train_and_resume(train, model_of):
    settings = {"model": model_of("qwen3_moe"), "lora": {"rank": 2}, "loss": {"kl": 0.1}}
    whole = train("whole", **settings)
    train(steps=1, **settings)
    run = train(resume=True, **settings)
    weights = load_file(run.path / "adapter/adapter_model.safetensors")
    assert any(w.any() for name, w in weights.items() if "experts" in name and "lora_B" in name)
    assert max(step["logprob_gap"] for step in run.metrics) < 1e-4
    assert_same(tiny.plain_model(run.model), tiny.plain_model(whole.model))


@pytest.mark.parametrize(
    "fields",
    [
        {"lora_dropout": 0.5, "use_rslora": True},
        {"target_modules": r".*\.1\.mlp\..*_proj", "rank_pattern": {"up_proj": 3}},
    ],
    ids=["rsLoRA with dropout", "a pattern and a rank for one layer"],
)
def test_a_run_starts_from_the_adapter(train, llama, tmp_path, fields):
    folder, expected = save_adapter(tmp_path / "adapter", llama, **fields)
    train(model=folder, dry_run=True)
    run = train(model=folder, lr=1e-9, steps=1)
    assert run.metrics[0]["logprob_gap"] < 1e-4
    assert_same(tiny.plain_model(run.model), expected)
    again = peft.PeftModel.from_pretrained(tiny.plain_model(llama), run.path / "adapter")
    assert_same(again, expected)


def test_the_reference_is_the_model_with_the_adapter_that_it_started_with(llama, tmp_path):
    folder, started = save_adapter(tmp_path / "adapter", llama)
    policy = tiny.load_policy(folder, fast=False, lora=LoraConfig(rank=2))
    for weight in policy.trainable().values():
        weight.data *= 2
    policy.save_trained(tmp_path / "checkpoint")
    trained = logits(policy.model)
    options = {"lora": LoraConfig(rank=2), "checkpoint": tmp_path / "checkpoint"}
    for each in policy, tiny.load_policy(folder, fast=False, **options):
        with ReferenceModel(each).active() as reference:
            assert_same(reference.model, started)
        torch.testing.assert_close(logits(each.model), trained)


def test_it_resumes_exports_and_is_evaluated_from_its_start(train, evaluate, llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    folder, _ = save_adapter(tmp_path / "adapter", str(base))
    settings = {"model": folder, "loss": {"kl": 0.1}, "steps": 3}
    whole = train("whole", **settings)
    assert whole.metrics[0]["kl"] == pytest.approx(0, abs=1e-7) and whole.metrics[2]["kl"] > 1e-6
    train(**settings | {"steps": 1})
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="--base-model"):
        train(resume=True, **settings)
    run = train(resume=True, base_model=moved, **settings)
    exported = outrider.export(run.path, out=tmp_path / "exported")
    for each in run.model, exported:
        assert_same(tiny.plain_model(each), tiny.plain_model(whole.model))
    first, *_, last = evaluate(model=run.path)
    assert first.pass_at == evaluate("start", model=folder, base_model=moved)[0].pass_at
    assert last.step == 3


def test_a_trained_peft_model_trains_as_its_folder_does(train, llama, tmp_path):
    folder, model = save_adapter(tmp_path / "adapter", llama, lora_dropout=0.1)
    train(model=model, steps=1)
    (tmp_path / "run").rename(tmp_path / "moved")
    run = outrider.train(out=tmp_path / "moved", resume=True, steps=2)
    assert_same(tiny.plain_model(run.model), tiny.plain_model(train("named", model=folder).model))


def test_settings_that_differ_from_the_adapters_are_refused(train, llama, tmp_path):
    folder, _ = save_adapter(tmp_path / "adapter", llama)
    for name, value in ("rank", 4), ("rank", 0), ("alpha", 32), ("targets", "all-linear"):
        with pytest.raises(InputError, match=f"--lora.{name} differs"):
            train(model=folder, lora={name: value})
    same = {"rank": 2, "alpha": 6, "targets": ["v_proj", "self_attn.q_proj"]}
    train(model=folder, lora=same, dry_run=True)


@pytest.mark.filterwarnings("ignore:Model has `tie_word")
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"modules_to_save": ["norm"]}, "modules_to_save="),
        ({"target_modules": ["q_proj", "lm_head"]}, "weights for lm_head"),
        ({"target_modules": ["embed_tokens"]}, "weights for model.embed_tokens"),
    ],
)
def test_other_adapters_are_evaluated_and_refused_by_name_for_training(
    train, llama, tmp_path, fields, named
):
    folder, expected = save_adapter(tmp_path / "adapter", llama, **fields)
    with pytest.raises(InputError, match=f"has {named}"):
        train(model=folder)
    policy = Policy.load(inspect_model(folder), choose_hardware("cpu", "fp32"), fast=True)
    assert policies.largest_gap(expected, policies.sampled(policy)) < 1e-4


def test_an_adapter_that_has_trained_a_tower_is_refused(train, model_of, tmp_path):
    folder, _ = save_adapter(tmp_path / "adapter", model_of("gemma3"), target_modules=["q_proj"])
    with pytest.raises(InputError, match=r"weights for model\.vision_tower"):
        train(model=folder)


def test_an_adapter_without_some_of_its_weights_is_refused(train, llama, tmp_path):
    folder, _ = save_adapter(tmp_path / "adapter", llama)
    file = Path(folder, "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"target_modules": ["k_proj"]}))
    with pytest.raises(InputError, match="missing adapter keys"):
        train(model=folder)

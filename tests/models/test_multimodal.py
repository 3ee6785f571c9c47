"""Multimodal checkpoints train their text side, and are saved whole."""

from pathlib import Path

import peft
import policies
import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import outrider

PROCESSOR = '{"image_processor_type": "Any"}'


def of_towers(folder):
    weights = load_file(Path(folder, "model.safetensors"))
    return {n: w for n, w in weights.items() if "language_model" not in n and "lm_head" not in n}


@pytest.mark.parametrize(
    ("family", "rank"), [("gemma3", 0), ("gemma4", 2), ("qwen3_5", 0), ("mistral3", 2)]
)
def test_every_saved_model_is_whole_and_only_its_text_side_has_changed(
    train, tmp_path, family, rank
):
    base = tiny.save_model(tmp_path / "base", family)
    Path(base, "preprocessor_config.json").write_text(PROCESSOR)
    settings = {"model": base, "lora": {"rank": rank}, "eval_data": tiny.HELD_OUT[:1]}
    settings |= {"eval_samples": 2, "keep_best": 1, "snapshot_every": 2}
    train(steps=1, **settings)
    run = train(resume=True, **settings)
    assert max(step["logprob_gap"] for step in run.metrics) < 1e-4
    exported = outrider.export(run.path, out=tmp_path / "exported")
    names = load_file(f"{base}/model.safetensors").keys()
    for folder in run.model, run.path / "best", *run.path.glob("snapshots/*"), exported:
        assert load_file(folder / "model.safetensors").keys() == names
        assert (folder / "preprocessor_config.json").read_text() == PROCESSOR
        assert of_towers(base)
        torch.testing.assert_close(of_towers(folder), of_towers(base), rtol=0, atol=0)
    trained = policies.logits(tiny.plain_model(run.model))
    assert not trained.allclose(policies.logits(tiny.plain_model(base)), atol=1e-3)
    torch.testing.assert_close(policies.logits(tiny.plain_model(exported)), trained)
    if rank:
        adapted = peft.PeftModel.from_pretrained(tiny.plain_model(base), run.path / "adapter")
        assert all("language_model" in n for n, _ in adapted.named_parameters() if "lora_" in n)
        torch.testing.assert_close(policies.logits(adapted), trained, atol=1e-4, rtol=0)


def test_the_towers_are_not_part_of_what_goes_to_the_device(model_of):
    policy = tiny.load_policy(model_of("gemma3"))
    assert all("language_model" in name for name in policy.parameters)


@pytest.mark.parametrize("whole", [True, False])
def test_an_adapter_fits_whether_it_was_made_for_the_whole_model_or_its_text_side(
    train, model_of, tmp_path, whole
):
    base = model_of("qwen3_5")
    model = tiny.plain_model(base) if whole else AutoModelForCausalLM.from_pretrained(base)
    folder, expected = policies.save_adapter(tmp_path / "a", base, model, target_modules=["q_proj"])
    run = train(model=folder, lr=1e-9, steps=1)
    found = policies.logits(tiny.plain_model(run.model))
    torch.testing.assert_close(found, policies.logits(expected), atol=1e-4, rtol=0)


def test_a_loaded_multimodal_model_keeps_its_towers(train, model_of):
    run = train(model=tiny.plain_model(model_of("mistral3")), steps=1)
    torch.testing.assert_close(of_towers(run.model), of_towers(model_of("mistral3")))

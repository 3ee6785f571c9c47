"""Loaded models, tokenizers, peft's configs and reward models as settings."""

import copy
import json
import shutil

import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import outrider
from outrider import InputError
from outrider.config.grading import GradingConfig
from outrider.config.training import LoraConfig
from outrider.models.adapters import add_adapters
from outrider.models.lora_checks import check_lora
from outrider.models.peft_settings import lora_settings
from outrider.models.source import inspect_model
from outrider.rewards import reward_model
from outrider.rewards.reward_model import ModelScorer

load = AutoModelForCausalLM.from_pretrained


def same_weights(a, b):
    a, b = (load_file(run.model / "model.safetensors") for run in (a, b))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def edited(llama):
    model = load(llama)
    model.model.norm.weight.data *= 1.5
    return model


def with_trained_adapter(llama):
    torch.manual_seed(3)
    model = peft.get_peft_model(edited(llama), peft.LoraConfig(r=2, lora_alpha=6))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.3)
    return model


def test_a_loaded_model_trains_as_its_folder_does_and_stays_unchanged(train, llama, tmp_path):
    model, tokenizer = edited(llama).train(), tiny.make_tokenizer()
    before = copy.deepcopy((model.state_dict(), model.config.to_dict()))
    run = train(model=model, tokenizer=tokenizer)
    assert all(torch.equal(before[0][name], w) for name, w in model.state_dict().items())
    assert model.config.to_dict() == before[1] and model.training
    for each in model, tokenizer:
        each.save_pretrained(tmp_path / "saved")
    assert same_weights(run, train("by-name", model=tmp_path / "saved"))
    assert not same_weights(run, train("unedited"))


def test_a_resume_needs_the_same_model_or_none(train, llama, tmp_path):
    whole = train("whole", model=edited(llama), steps=3, lora={"rank": 2})
    train(model=edited(llama), steps=1, lora={"rank": 2})
    with pytest.raises(InputError, match="not the one that it began with"):
        train(model=load(llama), resume=True)
    with pytest.raises(InputError, match="not the one that it began with"):
        train(model=edited(llama), tokenizer=tiny.make_tokenizer(chat=False), resume=True)
    train(model=edited(llama), resume=True)
    shutil.move(tmp_path / "run", tmp_path / "moved")
    assert same_weights(whole, outrider.train(out=tmp_path / "moved", resume=True, steps=3))
    assert outrider.export(tmp_path / "moved", out=tmp_path / "exported").is_dir()


def test_a_failed_or_dry_run_leaves_no_copy(train, llama, tmp_path):
    train(model=load(llama), dry_run=True)
    with pytest.raises(InputError, match="is not a file or folder"):
        train(model=load(llama), data="./nothing.jsonl")
    assert not list(tmp_path.iterdir())


def test_a_tokenizer_applies_to_a_model_that_is_given_by_name(train):
    tokenizer, seen = tiny.make_tokenizer(), []

    class Keep(outrider.Callback):
        def on_step(self, metrics, groups):
            seen.append(tokenizer.decode(groups[0].problem.tokens))

    assert not (train("same", tokenizer=tokenizer, steps=1).path / "loaded-models").exists()
    tokenizer.chat_template = "zz{{ messages[0].content }}"
    train(tokenizer=tokenizer, callbacks=[Keep()], steps=1)
    assert seen[0].startswith("zz")


def test_models_that_their_files_would_not_describe_are_refused(train, llama):
    frozen, swapped, merged = load(llama), load(llama), with_trained_adapter(llama)
    frozen.model.norm.requires_grad_(False)
    swapped.model.norm = torch.nn.LayerNorm(32)
    merged.merge_adapter()
    cases = {
        "requires_grad, as for model.norm": frozen,
        "config describes, as for model.norm.bias": swapped,
        "merged or disabled": merged,
        "LlamaModel is not one of": load(llama).model,
        "not loaded by name": AutoModelForCausalLM.from_config(type(frozen.config)(**tiny.SHAPE)),
    }
    for message, model in cases.items():
        with pytest.raises(InputError, match=message):
            train(model=model)
    with pytest.raises(InputError, match="leave out `lora`"):
        train(model=with_trained_adapter(llama), lora={"rank": 2})


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 3},
        {"target_modules": "all-linear", "exclude_modules": ["down_proj"]},
        {"target_modules": r".*\.1\.mlp\..*_proj", "task_type": "CAUSAL_LM"},
        {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [0]},
    ],
)
def test_a_peft_config_gives_the_adapters_that_peft_would(llama, fields):
    def adapters(model):
        layers = ((n, m) for n, m in model.named_modules() if hasattr(m, "lora_A"))
        return {name: (m.r["default"], round(m.scaling["default"], 9)) for name, m in layers}

    config, source = peft.LoraConfig(r=4, **fields), inspect_model(llama)
    ours = LoraConfig(**lora_settings(config, source.config))
    assert config == peft.LoraConfig(r=4, **fields)
    check_lora(source, ours)
    expected = adapters(peft.get_peft_model(load(llama), config))
    assert expected and adapters(add_adapters(load(llama), ours, None)) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"lora_dropout": 0.05},
        {"use_dora": True},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": False},
        {"rank_pattern": {"q_proj": 2}},
        {"task_type": "SEQ_CLS"},
    ],
)
def test_a_field_of_a_peft_config_that_has_no_setting_is_refused_by_name(train, fields):
    with pytest.raises(InputError, match=f"has {next(iter(fields))}="):
        train(lora=peft.LoraConfig(**fields))


def test_a_new_peft_model_trains_as_its_settings_do(train, llama):
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")
    run = train(model=peft.get_peft_model(load(llama), config))
    assert same_weights(run, train("plain", lora={"rank": 2, "alpha": 4, "targets": "all-linear"}))


def test_a_trained_peft_model_is_evaluated_with_its_adapter(evaluate, llama, tmp_path):
    def samples(result):
        rows = (result.folder / result.samples_file).read_text().splitlines()
        return [[each["text"] for each in json.loads(row)["rollouts"]] for row in rows]

    (result,) = evaluate(model=with_trained_adapter(llama))
    assert not (result.folder / "loaded-models").exists()
    (merged,) = evaluate("merged", model=with_trained_adapter(llama).merge_and_unload())
    (base,) = evaluate("base", model=edited(llama))
    assert samples(result) == samples(merged) != samples(base)


def test_an_evaluation_never_reuses_the_samples_of_another_loaded_model(evaluate, llama):
    first, second = evaluate("series", model=[load(llama), edited(llama)])
    assert evaluate(model=load(llama))[0].pass_at == first.pass_at != second.pass_at
    with pytest.raises(InputError, match="the model has changed"):
        evaluate(model=edited(llama))


@pytest.fixture
def judge(tmp_path):
    return tiny.save_reward_model(tmp_path / "judge-0.5B")


def test_a_reward_model_scores_each_text_as_it_would_alone(judge, monkeypatch):
    monkeypatch.setattr(reward_model, "BATCH_TOKENS", 14)
    model = AutoModelForSequenceClassification.from_pretrained(judge).train()
    texts = ["a", "b c d e f g h i j", "77", "1 + 2", ""]
    scores = ModelScorer(outrider.RewardModel(model), GradingConfig())(["q="] * 5, texts)
    assert model.training and model.config.pad_token_id is None
    for text, score in zip(texts, scores, strict=True):
        inputs = tiny.make_tokenizer()("q=" + text, add_special_tokens=False, return_tensors="pt")
        assert score == pytest.approx(model.eval()(**inputs).logits.item(), abs=1e-5)


def test_a_reward_model_resumes_by_name_or_as_the_same_object(train, judge, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(judge)
    named, given = train("named", reward=judge, steps=1), train(reward=model, steps=1)
    assert named.metrics[0]["rewards/judge-0.5B"] == given.metrics[0]["rewards/judge-0.5B"]
    with pytest.raises(InputError, match="passed in from Python"):
        outrider.train(out=given.path, resume=True, steps=2)
    resumed = outrider.train(out=named.path, resume=True, steps=2)
    assert same_weights(resumed, train(reward=model, resume=True))
    model.score.weight.data *= 2
    with pytest.raises(InputError, match="--accept-changes"):
        train(reward=model, resume=True, steps=3)


def test_a_model_without_one_trained_score_is_no_reward(train, llama, tmp_path):
    cases = {
        "no weights for score.weight": llama,
        "is a language model": load(llama),
        "has 3 outputs": tiny.save_reward_model(tmp_path / "three", labels=3),
    }
    for message, reward in cases.items():
        with pytest.raises(InputError, match=message):
            train(reward=reward)

import re

import pytest
import tiny
from simulated_memory import SHAPES
from transformers import Qwen2Config

import outrider
from outrider import InputError
from outrider.inference.engine import FastSampler

SEVEN_BILLION = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
SEVEN_BILLION |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}


@pytest.fixture
def plan(train, tmp_path, capsys):
    """For a model that has no weights at all."""
    Qwen2Config(**SEVEN_BILLION).save_pretrained(tmp_path / "7b")
    tiny.make_tokenizer().save_pretrained(tmp_path / "7b")

    def table(ranks, gb=80, **settings):
        usual = {"model": tmp_path / "7b", "dry_run": True, "device": "auto", "precision": "auto"}
        train(**usual, plan={"ranks": ranks, "memory_gb": gb}, **settings)
        text = capsys.readouterr().out
        rows = re.findall(r"^  ([a-zA-Z' ]+?) {2,}([\d.]+)", text, re.M)
        return {name: float(value) for name, value in rows} | {"text": text}

    return table


def test_a_dry_run_counts_bytes_and_tokens_and_writes_nothing(plan, tmp_path):
    table = plan(8, method="dars")
    assert table["trained weights and moments"] == pytest.approx(7.616 * 12 / 8, abs=0.06)
    assert "up to 192 rollouts, and so at most 1,536 generated tokens" in table["text"]
    assert not (tmp_path / "run").exists()


def test_a_frozen_base_and_a_reference_are_counted(plan, tmp_path):
    one_copy = pytest.approx(7.616 * 2 / 8, abs=0.06)
    assert "frozen weights" not in plan(8)
    assert plan(8, loss={"kl": 0.1})["frozen weights"] == one_copy
    assert plan(8, method="psra", reference=tmp_path / "7b")["frozen weights"] / 2 == one_copy


def test_a_run_that_is_too_large_gets_what_changes_no_result(plan):
    text = plan(1)["text"]
    assert re.search("It fits with .*--offload", text) and "offloads 177 GB" in text
    assert "--offload" not in plan(1, lora={"rank": 16})["text"]
    assert "--token-budget" in plan(8, token_budget=10**6)["text"]


def test_a_run_that_will_not_fit_is_told_what_would(plan):
    with pytest.raises(InputError, match=r"--lora\.rank 16 --load-in-4bit; or .*24 GB free"):
        plan(1, 16)


def test_the_first_command_of_the_readme_fits_24_gb(train, tmp_path, capsys):
    SHAPES["SmolLM2-1.7B"].save_pretrained(tmp_path / "model")
    tiny.make_tokenizer().save_pretrained(tmp_path / "model")
    usual = {"device": "auto", "precision": "auto", "max_new_tokens": 2048, "lora": {"rank": 32}}
    train(model=tmp_path / "model", dry_run=True, plan={"memory_gb": 24}, **usual)
    assert "It fits. " in capsys.readouterr().out


def test_check_passes_here_and_notices_stale_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert outrider.check(device="cpu").keys() >= {"weight sync", "peak memory", "code isolation"}
    assert not list(tmp_path.iterdir())
    # A sampler that keeps its first bf16 copy of the weights.
    update = FastSampler.update_weights
    monkeypatch.setattr(FastSampler, "sleep", lambda sampler: {})
    monkeypatch.setattr(FastSampler, "update_weights", lambda s, *a: s.engine or update(s, *a))
    with pytest.raises(InputError, match="Failed: weight sync"):
        outrider.check(device="cpu", precision="bf16")

"""Input past a limit, or damaged, gets a message that names the cause."""

import gzip
import os
import resource
import subprocess
import sys
import time

import pytest
import tiny
from folders import write_rows

import outrider
from outrider import InputError
from outrider.algorithms.registry import PARTS, table_name
from outrider.algorithms.settings import train_config
from outrider.config.commands import EvalConfig
from outrider.config.training import TrainConfig
from outrider.config.values import setting_paths
from outrider.rewards import function
from outrider.runs.settings import command_config

UNLIMITED = {
    *("seed", "steps", "total_tokens", "token_budget", "max_prompt_tokens", "log_groups"),
    *("eval_every", "eval_every_tokens", "checkpoint_every", "snapshot_every", "keep_checkpoints"),
    *("eval_limit", "eval_top_k", "limit", "top_k", "patience", "optimizer.warmup_steps"),
    *("rehearsal.kept", "psra.strategies", "psra.discovery.problems"),
    "psra.discovery.trial_problems",
}
"""No memory or time is taken in proportion to these."""
SETTINGS = [
    (method, path)
    for method, paths in [
        ("grpo", setting_paths(TrainConfig)),
        (None, setting_paths(EvalConfig)),
        *((name, setting_paths(part, f"{table_name(name)}.")) for name, part in PARTS.items()),
    ]
    for path, field in paths.items()
    if field.annotation is int or "Annotated[int" in str(field.annotation)
]


@pytest.mark.parametrize(("method", "path"), SETTINGS)
def test_every_size_has_a_limit(method, path):
    def read(value):
        given = {"model": "-", "data": "-", "out": "-", "eval_data": "-", path: value}
        if method:
            return train_config(None, given | {"method": method})
        return command_config(EvalConfig, None, {"model": "-", "data": "-", path: value})

    for value in [10**23] if path in UNLIMITED or path == "keep_best" else [10**9, 10**23]:
        with pytest.raises(InputError, match=path.replace("_", "-")):
            read(value)


@pytest.mark.parametrize(
    "text",
    [
        "a = " + "[" * 5000 + "]" * 5000,
        "a." * 100_000 + "a = 1",
        "a=" + "{a=" * 99 + "1" + "}" * 99,
    ],
    ids=["lists", "keys", "tables"],
)
def test_settings_nested_too_deeply(tmp_path, text):
    (tmp_path / "deep.toml").write_text(text)
    with pytest.raises(InputError, match="nested past the limit"):
        outrider.train(tmp_path / "deep.toml")


@pytest.mark.parametrize("junk", ["oops", "[1]", "{}"])
@pytest.mark.parametrize("log", ["metrics.jsonl", "evals.jsonl", "rollouts.jsonl"])
def test_a_junk_line_in_a_log(train, log, junk):
    run = train()
    (run.path / log).write_text(f"{junk}\n{(run.path / log).read_text()}")
    for attempt in lambda: train(resume=True, steps=3), lambda: outrider.write_report(run.path):
        with pytest.raises(InputError, match=f"{log}, line 1 is not a row"):
            attempt()


def test_a_huge_prompt_is_not_tokenised(train):
    with pytest.raises(InputError, match="past the limit of 2,000,000 characters"):
        train(data=[{"question": "a " * 11_000_000}])


def test_a_gzip_that_unpacks_without_end(tmp_path):
    (tmp_path / "bomb.jsonl.gz").write_bytes(gzip.compress(b" " * (1 << 24)) * 200)
    with pytest.raises(InputError, match="unpacks to over 256 MB"):
        outrider.inspect_data(tmp_path / "bomb.jsonl.gz")


def test_a_read_only_run_folder(train, monkeypatch):
    run = train()
    run.path.chmod(0o555)
    if os.geteuid() == 0:  # who may write anywhere
        monkeypatch.setattr(os, "access", lambda path, _: path.stat().st_mode & 0o200)
    with pytest.raises(InputError, match="it is read-only"):
        train(resume=True, steps=3)
    run.path.chmod(0o755)


@pytest.mark.parametrize("result", ["1", ["1"], ["good"], [{"score": "1"}], [[1]]], ids=str)
def test_a_reward_that_returns_text(result):
    with pytest.raises(InputError, match="The reward <lambda>"):
        outrider.grade([{"question": "q", "response": "a"}], reward=lambda completions: result)


def test_a_reward_that_hangs_is_named(monkeypatch, capsys):
    monkeypatch.setattr(function, "PATIENCE_SECONDS", 0.01)
    said = []

    def stuck(completions):
        deadline = time.monotonic() + 60
        while not any(said) and time.monotonic() < deadline:
            said.append(capsys.readouterr().err)
            time.sleep(0.05)
        return [0]

    outrider.grade([{"question": "q", "response": "a"}], reward=stuck)
    assert "The reward stuck has not returned after" in "".join(said)


@pytest.mark.parametrize("with_tokenizer", [True, False])
def test_an_adapter_with_added_tokens(llama, evaluate, tmp_path, with_tokenizer):
    import peft

    model, tokenizer = tiny.plain_model(llama), tiny.make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    if with_tokenizer:
        tokenizer.save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match="merge_and_unload"):
        evaluate(model=tmp_path / "adapter")


@pytest.mark.parametrize(("megabytes", "printed"), [(1900, "correct 2"), (1000, "`ulimit -d`")])
def test_grading_under_a_limit_on_memory(tmp_path, megabytes, printed):
    code = {"prompt": "write f(x)", "test_list": ["assert f(1)"], "response": "def f(x): return 1"}
    math = {"question": "q", "answer": "\\sqrt{8}", "response": "\\boxed{2\\sqrt{2}}"}
    files = [write_rows(tmp_path / f"{n}.jsonl", [row]) for n, row in enumerate([code, math])]
    result = subprocess.run(
        [sys.executable, "-m", "outrider", "grade", *files],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (megabytes << 20,) * 2),
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert printed in result.stdout + result.stderr

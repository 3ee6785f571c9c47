import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from outrider.algorithms.settings import train_config
from outrider.cli import main

ROOT = Path(__file__).parents[1]


@pytest.fixture
def flags(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("[red]data.jsonl").write_text('{"question": "1+1", "answer": 2}\n')
    Path("reward.py").write_text("odd = lambda completions: [len(c) % 2 for c in completions]")
    Path("broken.py").write_text("import no_such_module")
    Path("typo.toml").write_text("[lora]\nrnak = 4")
    return ["--model", llama, "--data", "[red]data.jsonl", "--max-new-tokens", "6", "--out", "out"]


def test_flags_override_a_file_which_overrides_the_methods_defaults(flags, capsys):
    Path("c.toml").write_text('method = "dars"\nsteps = 9\nprompts-per-step = 2\n[dars]\ncap = 9')
    more = [
        "--steps",
        "2",
        "--dars.schedule",
        "et",
        "--reward",
        "reward.py:odd",
        "--optimizer.betas",
        "0.8",
        "0.9",
    ]
    assert main(["train", "c.toml", *flags, *more, "--eval-data", "[red]data.jsonl"]) == 0
    stored = tomllib.loads(Path("out/config.toml").read_text())
    assert stored["dars"].items() >= {"schedule": "et", "cap": 9}.items()
    assert (stored["steps"], stored["prompts_per_step"], stored["lr"]) == (2, 2, 1e-6)
    assert (stored["loss"]["average"], stored["optimizer"]["betas"]) == ("max-length", [0.8, 0.9])
    output = capsys.readouterr().out
    for expected in "step 1/2", "ETA", "[red]data: 1 problems", "before", "pass@32", "no answer":
        assert expected in output


def test_eval_stores_its_samples_and_their_pass_at_k(flags):
    assert main(["eval", *flags, "--samples", "20", "--reward", "reward.py:odd"]) == 0
    result = json.loads(Path("out/evals.jsonl").read_text())
    rollouts = json.loads(Path("out", result["samples_file"]).read_text())["rollouts"]
    odd = sum(len(rollout["text"]) % 2 for rollout in rollouts)
    assert 0 < odd < len(rollouts) == 20
    assert (result["pass_at"]["1"], result["pass_at"]["20"]) == (pytest.approx(odd / 20), 1)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ("--model ./nowhere", "./nowhere is not a model folder"),
        ("--model not/a/name", "Cannot open the model not/a/name"),
        ("--eval-data missing.jsonl", "missing.jsonl is not a file"),
        ("--eval-data task:word-problem", "Did you mean word-problems?"),
        ("--answer-column anwser", "Did you mean answer?"),
        ("--step 3", "Did you mean --steps?"),
        ("--steps many", "--steps 'many': Input should be a valid integer"),
        ("--temperature 0", "--temperature '0': Input should be greater than 0"),
        ("--lr nan", "--lr 'nan'"),
        ("--steps", "expected one argument"),
        ("--method dards", "Did you mean dars?"),
        ("--method grpo+dr-grpo", "do not combine"),
        ("--dars.cap 32", "settings for dars, but --method is graded-maxrl"),
        ("--method dars --dars.cap 4", "--dars.cap 4 is below --group-size 8"),
        ("--max-new-tokens 512", "leaves no room for a prompt"),
        ("--cache-tokens 9", "cannot hold one rollout"),
        ("--lora.rank 2 --lora.targets qproj", "qproj leaves nothing to train"),
        ("--few-shot question", "each question needs a reply"),
        ("--reward reward.py:od", "Did you mean odd?"),
        ("--reward reward", "FILE.py:NAME"),
        ("--reward broken.py:f", "No module named 'no_such_module'"),
        ("--out reward.py", "Cannot write to reward.py"),
    ],
)
def test_a_mistake_gets_one_line_before_weights_load(flags, capsys, monkeypatch, wrong, message):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail())
    assert main(["train", *flags, *wrong.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["typo.toml"], "Unknown setting lora.rnak. Did you mean lora.rank?"),
        (["reward.py"], "Cannot read the settings in reward.py"),
        (["--data", "d", "--out", "o"], "--model is required"),
    ],
)
def test_mistakes_in_settings(flags, capsys, arguments, message):
    assert main(["train", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("file", sorted(ROOT.glob("[er]*/*.toml")), ids=lambda file: file.name)
def test_shipped_settings_are_valid(file):
    assert train_config(file, {"model": "-", "data": "-", "out": "-"}).steps > 0


def test_help_does_not_import_torch():
    script = (
        "import sys, contextlib, outrider.cli\n"
        "with contextlib.suppress(SystemExit): outrider.cli.main(['train', '--help'])\n"
        "assert 'torch' not in sys.modules"
    )
    assert "--dars.cap" in subprocess.check_output([sys.executable, "-c", script], text=True)

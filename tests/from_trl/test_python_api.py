"""The Python API as a TRL user meets it: names, signatures, results, metrics and W&B."""

import dataclasses
import gc
import inspect
import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import peft
import pytest
import tiny
import trl
import write_signatures

import outrider
from outrider import InputError
from outrider.algorithms.edas import Edas
from outrider.algorithms.settings import train_config
from outrider.cli import main
from outrider.config import foreign_names
from outrider.config.training import TrainConfig
from outrider.config.values import setting_paths

REQUIRED = {"model": "-", "data": "-", "out": "-"}


class Keep(outrider.Callback):
    def __init__(self):
        self.steps = []

    def on_step(self, metrics, groups):
        self.steps.append(groups)


@pytest.mark.parametrize("name", write_signatures.COMMANDS)
def test_the_signature_lists_every_setting(name):
    function, advice = getattr(outrider, name), "Run python tests/write_signatures.py"
    parameters = inspect.signature(function).parameters.values()
    listed = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
    expected = write_signatures.parameters(write_signatures.COMMANDS[name][0])
    assert listed == {key: default for key, (_, default) in expected.items()}, advice
    assert getattr(write_signatures.signatures, name).__doc__ == function.__doc__, advice
    assert name in dir(outrider)


def test_every_name_in_the_table_exists_and_leads_to_its_own_row():
    configs = trl.GRPOConfig, trl.ModelConfig, trl.ScriptArguments, peft.LoraConfig
    theirs = {field.name for config in configs for field in dataclasses.fields(config)}
    theirs |= {*inspect.signature(trl.GRPOTrainer.__init__).parameters}
    theirs.add("reward_model_name_or_path")  # of trl/scripts/grpo.py
    ours = setting_paths(TrainConfig)
    for row in foreign_names.ROWS:
        assert {*row.trl.split()} <= theirs
        assert row.setting in ours or (row.note and not row.setting)
        for name in f"{row.trl} {row.verl}".split():
            with pytest.raises(InputError, match=f"'s {name} ") as error:
                train_config(None, REQUIRED | {name: 1})
            assert row.setting.replace("_", "-") in str(error.value) and row.note in str(
                error.value
            )


def test_the_docs_show_the_table():
    page = Path(__file__).parents[2] / "docs" / "from-trl.md"
    assert foreign_names.markdown_table() + "\n\n" in page.read_text()


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("train --beta 0.1", "TRL's beta is --loss.kl here"),
        ("train --num-generations 4", "--group-size here"),
        ("train --max_completion_length=4", "--max-new-tokens here"),
        ("train --lora.r 4", "--lora.rank here"),
        ("train --ppo-epochs 4", "--epochs here"),
        ("train actor_rollout_ref.rollout.n=4", "--group-size here"),
        ("train --data.train-files x", "verl's data.train_files is --data here"),
        ("train trl.toml", "--lr here"),
        ("eval --num-generations 4", "--samples here"),
        ("eval --eval-dataset x", "--data here"),
    ],
)
def test_flags_and_files_get_the_exact_setting(arguments, advice, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("trl.toml").write_text("learning_rate = 1e-6")
    assert main(arguments.split()) == 2
    assert advice in capsys.readouterr().err


class Scaled(outrider.Part):
    factor: float = 1.0
    _seen: list[int] = []

    def shape(self, group, advantages):
        return self.factor * advantages


def test_an_instance_of_a_part_stands_for_its_settings(train):
    config = train_config(None, REQUIRED | {"method": ["grpo", Edas(beta=0.3), Scaled(factor=2)]})
    assert config.uses("edas") and (config.edas.beta, config.scaled.factor) == (0.3, 2)
    with pytest.raises(InputError, match="two places"):
        train(method=Scaled(factor=2), scaled={"factor": 3})
    (used := Scaled())._seen.append(1)
    with pytest.raises(InputError, match="state that its settings do not give"):
        train(method=used)
    train(method=Scaled(factor=2), steps=1)
    with pytest.raises(InputError, match=r"--scaled\.factor 3"):
        train(method=Scaled(factor=3), resume=True)


def test_results_go_into_compare_and_write_report(train, evaluate, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train(eval_data=tiny.HELD_OUT, eval_samples=4, split_by="", lr=0.01)
    series = evaluate(model=[llama, run.model])
    (by_path,) = outrider.compare(tmp_path / "eval").values()
    assert by_path.before == series[0].pass_at != series[1].pass_at == by_path.after
    assert [*outrider.compare(series).values()] == [by_path]
    (backwards,) = outrider.compare(series[1], series[0]).values()
    assert backwards.before == by_path.after and backwards.after == by_path.before
    (of_run,) = outrider.compare(run).values()
    assert of_run.after == run.evaluations[-1].pass_at
    assert outrider.write_report(run) == run.path / "report.html"
    assert f"<td>2</td><td>{round(run.metrics[-1]['reward'], 4):g}</td>" in run._repr_html_()
    assert "Finding: " in run._repr_html_()


def scored(scores):
    rows = [{"question": f"q{i}", "response": "r", "ok": ok} for i, ok in enumerate(scores)]
    Path("<script>.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return outrider.evaluate(responses="<script>.jsonl", score_column="ok")


def test_results_without_a_folder_last_as_long_as_they_are_held(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, (b,) = scored([0, 0, 1, 0]), scored([1, 0, 1, 1])
    gc.collect()
    comparisons = outrider.compare(a, b)
    assert [c.change(1) for c in comparisons.values()] == [0.5]
    assert outrider.write_report(a, b).resolve() == tmp_path / "report.html"
    for result, figure in (a, "25.0%"), (b, "75.0%"), (comparisons, "+50.0"):
        html = result._repr_html_()
        assert figure in html and "&lt;script&gt;" in html and "<script" not in html
    with pytest.raises(InputError, match="one call"):
        outrider.compare([a[0], b])
    folder = Path(b.folder)
    del b
    result = None
    gc.collect()
    assert not folder.exists() and Path(a[0].folder).exists()


def test_a_result_that_its_folder_no_longer_holds_is_refused(evaluate):
    first = evaluate()
    second = evaluate(reward=lambda completions: [float(len(c) % 2) for c in completions])
    with pytest.raises(InputError, match="a later one has replaced it"):
        outrider.compare(first, second)


def length(completions):
    return [len(text) for text in completions]


@pytest.mark.parametrize("rewards", [{tiny.digits: 1}, {length: 2}, {tiny.digits: 1, length: 0.5}])
def test_a_step_logs_the_spread_of_rewards_and_each_mean(train, rewards):
    keep = Keep()
    run = train(reward=[*rewards], reward_weights=[*rewards.values()], callbacks=[keep], steps=1)
    (step,), (groups,) = run.metrics, keep.steps
    texts = [rollout.text for group in groups for rollout in group.rollouts]
    totals = sum(weight * np.array(reward(texts)) for reward, weight in rewards.items())
    assert step["reward_std"] == pytest.approx(totals.std(ddof=1))
    assert step["frac_reward_zero_std"] == np.mean(totals.reshape(3, 4).std(1) == 0)
    for reward in rewards:
        assert step[f"rewards/{reward.__name__}"] == pytest.approx(np.mean(reward(texts)))


def test_a_reward_of_an_installed_module_is_named_and_resumes(train):
    chats = [{"prompt": [{"role": "user", "content": f"{i} + 1"}]} for i in range(4)]
    run = train(data=chats, reward="trl.rewards:think_format_reward", steps=1)
    resumed = outrider.train(out=run.path, resume=True, steps=2)
    assert [step["rewards/think_format_reward"] for step in resumed.metrics] == [0, 0]


def test_wandb_gets_its_name_from_the_environment_and_completions(train, monkeypatch):
    wandb, keep = MagicMock(__spec__=ModuleSpec("wandb", None), Table=dict), Keep()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setenv("WANDB_NAME", "mine")
    train(trackers="wandb", log_groups=2, callbacks=[keep])
    assert wandb.init.call_args.kwargs["name"] == "mine"
    logged = [call.args[0] for call in wandb.init.return_value.log.call_args_list]
    (table,) = [each["completions"] for each in logged if "completions" in each]
    assert [row[1:4] for row in table["data"]] == [
        [g.problem.prompt, r.text, r.reward] for g in keep.steps[0][:2] for r in g.rollouts
    ]
    assert "train/reward_std" in logged[0]

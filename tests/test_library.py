"""Outrider as a guest in someone else's program."""

import csv
import logging
import random
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pydantic
import pytest
import tiny
import torch
import transformers
from folders import snapshot

import outrider
from outrider import Callback, InputError, Part
from outrider.algorithms.registry import PARTS
from outrider.cli import main

DOCS = Path(__file__).parents[1] / "docs"


def state_of_the_process():
    logger = logging.getLogger("outrider")
    return {
        "torch": torch.get_rng_state().tolist(),
        "numpy": np.random.get_state()[1].tolist(),
        "random": random.getstate(),
        "path": list(sys.path),
        "filters": list(warnings.filters),
        "csv": csv.field_size_limit(),
        "bars": transformers.logging.is_progress_bar_enabled(),
        "logger": (logger.level, logger.propagate, list(logger.handlers)),
    }


def test_training_leaves_the_process_as_it_was(train, tmp_path):
    (tmp_path / "own_reward.py").write_text(
        "def size(completions):\n    return [len(c) % 2 for c in completions]"
    )
    (tmp_path / "problems.csv").write_text("question,answer\n1 + 1 =,2\n2 + 2 =,4\n3 + 3 =,6\n")
    train("first", lora={"rank": 2})  # libraries add warning filters when they are first imported
    torch.manual_seed(5)
    before = state_of_the_process()
    train(
        data=tmp_path / "problems.csv",
        reward=f"{tmp_path}/own_reward.py:size",
        eval_data=tiny.HELD_OUT,
        eval_samples=2,
        lora={"rank": 2},
    )
    assert state_of_the_process() == before


def test_a_programs_own_handler_gets_the_messages(train, capsys, monkeypatch):
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("outrider"), "handlers", [handler])
    capsys.readouterr()
    train()
    assert any("fast path" in message for message in messages)
    assert not capsys.readouterr().out


def test_a_part_cannot_change_the_settings(train):
    class Meddler(Part):
        def prepare(self, config):
            config.loss.kl = 1.0

    with pytest.raises(pydantic.ValidationError, match="frozen"):
        train(method=[Meddler])


@pytest.mark.parametrize(
    ("base", "name", "meant"),
    [
        (Part, "advantage", "advantages"),
        (Part, "weight", "weigh"),
        (Part, "finish_steps", "finish_step"),
        (Callback, "on_evaluate", "on_evaluation"),
        (Callback, "on_step_end", "on_step"),
    ],
)
def test_a_misspelt_hook_is_an_error(base, name, meant):
    with pytest.raises(InputError, match=f"Mine.{name} is not a hook.*Did you mean {meant}\\?"):
        type("Mine", (base,), {name: lambda self, group: None, "__module__": __name__})


def test_a_helper_or_a_setting_may_be_named_like_a_hook():
    class Mine(Part):
        weight: float = 2.0

        def advantage(self, reward):
            return reward * self.weight

        def advantages(self, group):
            return [self.advantage(reward) for reward in group.rewards]

    assert Mine().advantages(tiny.group_of([0, 1])) == [0, 2]


@pytest.mark.parametrize("name", outrider.__all__)
def test_each_exported_name_loads_and_is_documented(name):
    assert getattr(outrider, name).__name__ == name
    assert getattr(outrider, name).__doc__


def test_the_documented_part_and_loss_log_their_metrics(train, tmp_path):
    part, loss = re.findall(r"```python\n(.*?)```", (DOCS / "extending.md").read_text(), re.S)[:2]
    (file := tmp_path / "sharpen.py").write_text(f"{part}\n\n{loss}")
    run = train(method=f"{file}:RareWins+{file}:Plain", rare_wins={"power": 0.5})
    for step in run.metrics:
        assert 0 <= step["rare_wins/rare"] <= 3
        assert step["loss/logprob"] < 0


def test_help_starts_with_the_main_settings_and_lists_the_methods(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    text = capsys.readouterr().out
    flags = re.findall(r"^  (--[\w.-]+)", text, re.M)
    assert flags[:5] == ["--model", "--data", "--eval-data", "--method", "--out"]
    for name in PARTS:
        assert re.search(rf"^  {name} +\S", text, re.M)


class Counting(Part):
    _seen: int = 0
    _first_step: list[int] = []
    _sizes: set[int] = set()

    def start(self, context):
        self._context, self._note = context, "set again at each start"

    def finish_step(self, groups):
        self._seen += np.int64(len(groups))
        self._first_step = self._first_step or [self._context.step]
        return {"seen": self._seen, "first": self._first_step[0]}


def test_a_resume_keeps_the_fields_of_a_part_without_a_state_dict(train, capsys):
    for steps in 1, 2, 3:
        run = train(method=[Counting], steps=steps, resume=True)
    assert [step["counting/seen"] for step in run.metrics] == [3, 6, 9]
    assert [step["counting/first"] for step in run.metrics] == [1, 1, 1]
    assert "Counting._sizes cannot be saved" in capsys.readouterr().err
    assert not any(b"set again" in data for data, _ in snapshot(run.path).values())


def test_a_newcomers_mistakes_are_named(train, tmp_path, capsys):
    with pytest.raises(InputError, match="typo holds nothing to resume"):
        outrider.train(out=tmp_path / "typo", resume=True)
    (file := tmp_path / "bare.py").write_text("import outrider\nclass A(outrider.Part): bonus = 1")
    with pytest.raises(InputError, match=r"`bonus = 1`\. Give each setting a type"):
        train(method=f"{file}:A")
    train(reward=lambda completions: [0] * len(completions))
    assert "No step had a rollout to train on" in capsys.readouterr().err

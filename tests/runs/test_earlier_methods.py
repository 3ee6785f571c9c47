"""Runs that were stored before their method's defaults changed go on as they began."""

import json
import re
import shutil

import pytest
import tiny
from same_run import assert_same_run

import outrider
from outrider.algorithms.rehearsal import Rehearsal
from outrider.cli.commands import COMMANDS
from outrider.storage import read_toml
from outrider.study.runner import JobRunner

EARLIER = {
    "svs": {"more_updates": False, "wording": "invent"},
    "psra": {"transfer_failures": True},
    "rehearsal": {"favour_hard": False, "luck_guard": False},
}
EARLIER_RECIPE = {"minibatches": 4, "rehearsal": {"count": 2} | EARLIER["rehearsal"]}
FOR_A_RANDOM_MODEL = {
    "rehearsal": {"count": 1},
    "psra": {"instructions": ["a"], "probes": 8, "budget": 0},
    "svs": {"prompt": "{solution}", "fenced": False, "screen": False, "source_band": [0.1, 0.9]},
}


def forget(folder, names):
    file = folder / "config.toml"
    file.write_text(re.sub(rf"(?m)^({'|'.join(names)}) = .*\n", "", file.read_text()))


@pytest.mark.parametrize("part", EARLIER)
def test_a_run_resumes_with_its_earlier_behaviour(train, part):
    usual = {"method": part, "group_size": 8, part: FOR_A_RANDOM_MODEL[part]}
    earlier = usual | {part: usual[part] | EARLIER[part]}
    whole, parts = train("whole", **earlier), train("parts", steps=1, **earlier)
    forget(parts.path, EARLIER[part])
    assert_same_run(whole.path, train("parts", resume=True, **usual).path)
    assert EARLIER[part].items() <= read_toml(parts.path / "config.toml")[part].items()


def test_a_run_of_the_earlier_recipe_resumes_under_the_recipes_name(train, monkeypatch):
    usual = {"method": "outrider", "prompts_per_step": 4, "max_new_tokens": 30}
    whole = train("whole", steps=3, **usual, **EARLIER_RECIPE)
    with monkeypatch.context() as earlier:
        earlier.setattr(Rehearsal, "state_dict", lambda part: {"solutions": part._stored})
        parts = train("parts", steps=2, **usual, **EARLIER_RECIPE)
    forget(parts.path, EARLIER["rehearsal"])
    assert whole.metrics[-1]["rehearsal/rehearsed"]
    assert_same_run(whole.path, train("parts", steps=3, resume=True, **usual).path)


@pytest.fixture
def study(llama, tmp_path, monkeypatch):
    """Runs a study of one method with two seeds, and returns the folder of its runs."""

    def succeeds(worker, command, log):
        COMMANDS[command.name].run(command.file, **command.settings)
        return True

    def run(method, **settings):
        values = {"model": llama, "reward": f"{tiny.__file__}:digits", "methods": [method]}
        values |= {"seeds": 2, "steps": 1, "max_new_tokens": 4, "eval_samples": 1} | settings
        for key, question in ("data", "1"), ("eval_data", "2"):
            (tmp_path / f"{key}.jsonl").write_text(json.dumps({"question": question}))
            values[key] = f"{tmp_path}/{key}.jsonl"
        file = tmp_path / "study.toml"
        file.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items()))
        outrider.run_study(file, out=tmp_path / "out", workers=1)
        return tmp_path / "out/runs" / method

    monkeypatch.setattr(JobRunner, "succeeds", succeeds)
    return run


def test_a_study_runs_a_missing_seed_like_the_stored_ones(study):
    settings = {"prompts_per_step": 1, "psra.instructions": ["a"]}
    runs = study("psra", **settings)
    assert not read_toml(runs / "seed-1/config.toml")["psra"]["transfer_failures"]
    forget(runs / "seed-0", EARLIER["psra"])
    shutil.rmtree(runs / "seed-1")
    study("psra", **settings)
    assert read_toml(runs / "seed-1/config.toml")["psra"]["transfer_failures"]


def test_a_study_does_not_mix_two_recipes(study):
    runs = study("outrider", prompts_per_step=4)
    forget(runs / "seed-0", EARLIER["rehearsal"])
    file = runs / "seed-0/config.toml"
    text = file.read_text().replace("\nminibatches = 2", "\nminibatches = 4")
    file.write_text(text.replace("\ncount = 1", "\ncount = 2"))
    shutil.rmtree(runs / "seed-1")
    study("outrider", prompts_per_step=4)
    added = read_toml(runs / "seed-1/config.toml")
    assert added["minibatches"] == 4
    assert EARLIER_RECIPE["rehearsal"].items() <= added["rehearsal"].items()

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
    "rehearsal": {"luck_guard": False},
}
FOR_A_RANDOM_MODEL = {
    "rehearsal": {},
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


def test_a_checkpoint_that_holds_only_the_count_of_solutions_resumes(train, monkeypatch):
    usual = {"method": "outrider", "max_new_tokens": 30}
    whole = train("whole", steps=3, **usual, rehearsal=EARLIER["rehearsal"])
    with monkeypatch.context() as earlier:
        earlier.setattr(Rehearsal, "state_dict", lambda part: {"solutions": part._stored})
        parts = train("parts", steps=2, **usual)
    forget(parts.path, ["luck_guard", "favour_hard"])
    assert whole.metrics[-1]["rehearsal/rehearsed"]
    assert_same_run(whole.path, train("parts", steps=3, resume=True, **usual).path)


def test_a_study_runs_a_missing_seed_like_the_stored_ones(llama, tmp_path, monkeypatch):
    def succeeds(worker, command, log):
        COMMANDS[command.name].run(command.file, **command.settings)
        return True

    monkeypatch.setattr(JobRunner, "succeeds", succeeds)
    values = {"model": llama, "reward": f"{tiny.__file__}:digits", "methods": ["psra"], "seeds": 2}
    values |= {"steps": 1, "prompts_per_step": 1, "max_new_tokens": 4, "eval_samples": 1}
    values |= {"psra.instructions": ["a"]}
    for key, question in ("data", "1"), ("eval_data", "2"):
        (tmp_path / f"{key}.jsonl").write_text(json.dumps({"question": question}))
        values[key] = f"{tmp_path}/{key}.jsonl"
    study, runs = tmp_path / "study.toml", tmp_path / "out/runs/psra"
    study.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items()))
    outrider.run_study(study, out=tmp_path / "out", workers=1)
    assert not read_toml(runs / "seed-1/config.toml")["psra"]["transfer_failures"]
    forget(runs / "seed-0", EARLIER["psra"])
    shutil.rmtree(runs / "seed-1")
    outrider.run_study(study, out=tmp_path / "out", workers=1)
    assert read_toml(runs / "seed-1/config.toml")["psra"]["transfer_failures"]

"""What format version 1 stored still opens and resumes. tests/stored/ says how it was made."""

import json
import re
import shutil
import tarfile
import tomllib
from pathlib import Path

import pytest
import tiny
from folders import rows_of, snapshot

import outrider
from outrider.cli.commands import COMMANDS
from outrider.rewards.combined import REVISION
from outrider.study.runner import JobRunner

ARCHIVE = Path(__file__).parents[1] / "stored" / "format-1.tar.gz"


@pytest.fixture
def runs(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "runs"


@pytest.mark.parametrize("name", ["default", "guessed"])
def test_a_run_goes_on_as_that_release_would_have(runs, monkeypatch, name):
    expected = json.loads(Path("continued.json").read_text())[name]
    monkeypatch.chdir(runs)  # its relative paths are not from here
    outrider.train(out=name, resume=True, steps=3, eval_every=2)
    run = outrider.train(out=name, resume=True, steps=4)
    for key in "accuracy", "grad_norm":
        assert [step[key] for step in run.metrics] == pytest.approx(expected[key], rel=1e-3)
    assert [each.pass_at[1] for each in run.evaluations if each.step != 3] == expected["pass@1"]
    assert "also trained on" in run.evaluations[-1].caveats[0]


@pytest.mark.parametrize("name", ["default", "guessed"])
def test_a_finished_run_opens_unchanged(runs, tmp_path, name):
    outrider.write_report(runs / name)
    before = snapshot(runs)
    run = outrider.train(out=runs / name, resume=True)
    (comparison,) = outrider.compare(runs / name).values()
    assert comparison.after == pytest.approx(run.evaluations[-1].pass_at)
    assert "1 or more from the first reward" in comparison.caveats[0]
    exported = outrider.export(runs / name, out=tmp_path / "exported")
    assert snapshot(runs) == before
    weights = (tiny.plain_model(each).lm_head.weight for each in (exported, run.model))
    assert next(weights).allclose(next(weights))


def test_an_evaluation_takes_more_samples_under_its_old_rule(runs):
    (old,) = rows_of(runs / "eval/evals.jsonl")
    assert outrider.evaluate(out=runs / "eval", resume=True)[0].avg == old["avg"]
    assert outrider.evaluate(out=runs / "eval", resume=True, samples=6)[0].samples == 6
    assert outrider.compare(runs / "responses", runs / "responses")["data"].before[1] == 0.5
    assert outrider.write_report(runs / "eval", runs / "responses", runs / "default").exists()


def test_the_settings_of_evaluated_responses_run_again(runs):
    (again,) = outrider.evaluate(runs / "responses/config.toml", out=runs / "again")
    assert again.avg == 0.5
    assert outrider.compare(runs / "responses", runs / "again")["data"].change(1) == 0


def test_a_study_runs_a_missing_seed_by_the_rules_of_the_others(runs, monkeypatch):
    def succeeds(worker, command, log):
        COMMANDS[command.name].run(command.file, **command.settings)
        return True

    monkeypatch.setattr(JobRunner, "succeeds", succeeds)
    seed, old = (
        runs / "study/runs/maxrl/seed-1",
        json.loads((runs / "study/summary.json").read_text()),
    )
    norms = [step["grad_norm"] for step in rows_of(seed / "metrics.jsonl")]
    shutil.rmtree(seed)
    _, row = outrider.run_study("study.toml", out="runs/study")
    assert tomllib.loads((seed / "config.toml").read_text())["loss"]["average"] == "sequence"
    assert [step["grad_norm"] for step in rows_of(seed / "metrics.jsonl")] == pytest.approx(
        norms, rel=1e-3
    )
    assert row["pass_at"][1] == old[1]["pass_at"]["1"]


def test_a_repertoire_trains_and_is_certified_again(runs, train):
    run = train(model="model", method="psra", psra={"repertoire": runs / "repertoire"})
    assert list(run.metrics[0]["psra/arms"].values()) == ["", "use a", "use b"]
    assert len(outrider.find_strategies(out=runs / "repertoire", resume=True).candidates) == 2


def test_verdicts_of_an_older_verifier_are_not_mixed_with_new_ones(runs):
    # The run now looks as if the math verifier had given its stored verdicts.
    for file in runs / "default/config.toml", runs / "default/evals.jsonl":
        file.write_text(re.sub(r'"(rewards.py:)?digits"', '"math"', file.read_text()))
    config = runs / "default/config.toml"
    config.write_text(f'instruction = ""\n{config.read_text()}')  # the prompts stay as they were
    assert rows_of(runs / "default/evals.jsonl")[0]["avg"] > 0.3
    run = outrider.train(out=runs / "default", resume=True, steps=3)
    assert {each.protocol["verifier_revision"] for each in run.evaluations} == {REVISION}
    assert run.evaluations[0].avg < 0.1

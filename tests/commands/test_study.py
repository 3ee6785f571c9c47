import json
import shutil
from collections import UserList
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from safetensors.torch import load_file, save_file

import outrider
from outrider import InputError
from outrider.cli.commands import COMMANDS
from outrider.evaluation.counts import ProblemCounts
from outrider.evaluation.evaluation import Evaluation
from outrider.storage import read_rows, read_toml
from outrider.study.inputs import StudyInputs
from outrider.study.plan import read_plan
from outrider.study.results import (
    Outcome,
    Point,
    at_level,
    change_in_reach,
    search_score,
    standing,
    target_pass_at_1,
)
from outrider.study.runner import JobRunner

METHODS = """
[search]
lr = [1e-9, 1e-2]
[methods.grpo]
[methods.idle]
method = "grpo"
search.lr = [1e-9]
seeds = 1
"""


@pytest.fixture
def study(llama, tmp_path):
    for name, numbers in {
        "train": range(8),
        "validation": range(8, 12),
        "test": range(12, 16),
    }.items():
        (tmp_path / f"{name}.jsonl").write_text(
            "".join(f'{{"question": "{n}"}}\n' for n in numbers)
        )

    def write(text=METHODS, **changes):
        values = {"model": llama, "reward": f"{tiny.__file__}:digits", "seeds": 2, "evaluations": 2}
        values |= {"data": f"{tmp_path}/train.jsonl", "eval_data": f"{tmp_path}/test.jsonl"}
        values |= {"validation": f"{tmp_path}/validation.jsonl", "total_tokens": 3000, "level": 0.5}
        values |= {"max_new_tokens": 8, "prompts_per_step": 8, "eval_samples": 16} | changes
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in values.items() if value)
        (tmp_path / "study.toml").write_text("".join(lines) + text)
        return tmp_path / "study.toml"

    return write


@pytest.fixture
def commands(monkeypatch):
    """Runs them in this process, and lists them. Each of `commands.faults` fails once."""

    def succeeds(worker, command, log):
        ran.append(f"{command.name} {command.settings['out']}")
        log.write_text("once")
        if fault := next((fault for fault in ran.faults if fault in ran[-1]), None):
            ran.faults.remove(fault)
            return False
        COMMANDS[command.name].run(command.file, **command.settings | {"quiet": True})
        return True

    ran = UserList()
    ran.faults = []
    monkeypatch.setattr(JobRunner, "succeeds", succeeds)
    return ran


def test_a_study_searches_on_validation_judges_on_test_and_resumes(study, tmp_path, commands):
    out, commands.faults = tmp_path / "out", ["idle"]
    with pytest.raises(InputError, match="idle failed: once"):
        outrider.run_study(study(), out=out, workers=1)
    base, grpo, idle = outrider.run_study(study(), out=out, workers=1)
    assert len(commands) == 2 + 2 + 1 + 1
    assert [
        (row["method"], row["seeds"]) for row in json.loads((out / "summary.json").read_text())
    ] == [
        ("base", 2),
        ("grpo", 2),
        ("idle", 1),
    ]
    assert (grpo["chosen"], grpo["reached"], idle["at_level"]) == ({"lr": 1e-2}, 2, None)
    assert base["pass_at"][1] < grpo["level"] <= grpo["at_level"]["pass_at"][1]
    assert all(3000 <= row["tokens"] < 3000 + 8 * 8 * 8 for row in (grpo, idle))
    finals = [
        json.loads(f.read_text().splitlines()[-1]) for f in out.glob("*/grpo/seed*/evals.jsonl")
    ]
    assert grpo["pass_at"][1] == pytest.approx(sum(row["avg"] for row in finals) / 2)
    assert not any("test.jsonl" in file.read_text() for file in out.glob("*/*/search/*.toml"))
    assert ">0/1<" in (out / "report.html").read_text()
    with pytest.raises(InputError, match="was run with other settings"):
        outrider.run_study(study(group_size=4), out=out)


def test_with_probes_the_test_problems_judge_the_start_the_level_and_the_end(
    study, tmp_path, commands
):
    out, commands.faults = tmp_path / "out", ["grpo/seed-0/judged/level", "grpo/seed-1/judged/end"]
    file = study(probe_samples=4, evaluations=6, eval_temperature=0.9)
    with pytest.raises(InputError, match="baseline grpo failed: once"):
        outrider.run_study(file, out=out, workers=1)
    base, grpo, idle = outrider.run_study(file, out=out, workers=1)
    count = len(commands)
    assert outrider.run_study(file, out=out, workers=1) == [base, grpo, idle]
    assert len(commands) == count
    assert (grpo["chosen"], grpo["reached"], idle["at_level"]) == ({"lr": 1e-2}, 2, None)
    assert [max(each["pass_at"]) for each in (base, grpo, grpo["along"][1])] == [16, 16, 4]

    # The reference: plain runs, with no stop and no resume, that sample the test problems alike.
    first_tries, tokens = {"start": [], "level": [], "end": []}, []
    for seed in range(2):
        folder = out / f"runs/grpo/seed-{seed}"
        probes = read_rows(folder / "evals.jsonl")
        assert {row["dataset"] for row in probes} == {"validation"}
        step = next(row["step"] for row in probes[1:] if row["avg"] >= grpo["level"])
        assert step < probes[-1]["step"]
        plain = outrider.train(f"{folder}.toml", out=tmp_path / f"{seed}", snapshot_every=step)
        tokens.append(plain.metrics[step - 1]["total_tokens"])
        ours, theirs = (load_file(m / "model.safetensors") for m in (folder / "model", plain.model))
        assert all(ours[name].equal(theirs[name]) for name in theirs)
        settings = read_toml(plain.path / "config.toml")
        models = settings["model"], plain.path / f"snapshots/step-{step:06d}", plain.model
        for found, model in zip(first_tries.values(), models, strict=True):
            (evaluation,) = outrider.evaluate(
                model=shutil.copytree(model, tmp_path / "copy", dirs_exist_ok=True),
                data=tmp_path / "test.jsonl",
                **{key: settings[key] for key in ("reward", "max_new_tokens", "seed")},
                samples=16,
                temperature=0.9,
            )
            found.append(evaluation.avg)
    for row, found in zip((base, grpo["at_level"], grpo), first_tries.values(), strict=True):
        assert row["pass_at"][1] == pytest.approx(sum(found) / 2)
    assert grpo["at_level"]["tokens"] == round(sum(tokens) / 2)
    with pytest.raises(InputError, match="was run with other settings"):
        outrider.run_study(study(probe_samples=4, evaluations=6, eval_samples=8), out=out)


def test_a_budget_of_steps_gives_equal_steps_and_reports_what_each_method_sampled(
    study, tmp_path, commands
):
    methods = (
        '[methods]\ngrpo.search.lr = [1e-9, 1e-2]\nwide = { method = "grpo", group_size = 16 }'
    )
    file = study(methods, total_tokens=None, steps=4, lr=1e-9, seeds=1)
    _, grpo, wide = outrider.run_study(file, out=tmp_path / "out", workers=1)
    assert [each["rollouts"] for each in grpo["along"]] == [0, 2 * 8 * 8, 4 * 8 * 8]
    assert (wide["rollouts"], wide["tokens_beforehand"]) == (4 * 8 * 16, 0)
    lead = grpo["pass_at"][1] - wide["pass_at"][1]
    assert grpo["against"]["wide"]["pass_at_1"]["change"] == pytest.approx(lead) and lead > 0
    assert (grpo["at_edge"], wide["at_edge"]) == (["lr"], [])
    page = (tmp_path / "out/report.html").read_text()
    assert "at the edge of what it tried" in page and f">{-100 * lead:+.1f} (one seed)<" in page


def test_with_a_level_of_0_the_search_keeps_the_best_pass_at_k_even_if_pass_at_1_falls():
    def point(first_try, reach):
        evaluation = SimpleNamespace(pass_at={1: first_try, 8: reach}, samples=8)
        return Point(SimpleNamespace(evaluation=evaluation), 10, 1.0)

    def chosen(level):
        target = target_pass_at_1(list(curves.values()), level)
        outcomes = {n: Outcome(c, c[0], at_level(c, target), c[1]) for n, c in curves.items()}
        return max(outcomes, key=lambda name: search_score(outcomes[name]))

    start = point(0.4, 0.6)
    curves = {"sharp": [start, point(0.5, 0.55)], "broad": [start, point(0.3, 0.8)]}
    assert (chosen(0), chosen(0.01)) == ("broad", "sharp")


def test_only_the_lowest_and_highest_number_of_a_search_are_at_its_edge(study):
    text = 'methods = ["grpo"]\n[search]\nlr = [2, 1, 3]\nloss.average = ["token", "sequence"]'
    _, (entry,) = read_plan(study(text))
    assert {choice["lr"] for choice in entry.choices if entry.edges(choice)} == {1, 3}


def test_its_runs_are_processes_and_one_that_fails_says_why(study, tmp_path):
    methods = (
        '[methods]\ndars = {}\nlost = { method = "grpo", model = "/no/such/folder" }\nrloo = {}'
    )
    file = study(methods, validation=None, seeds=1, total_tokens=500)
    with pytest.raises(InputError, match=r"lost failed: error: .*/no/such/folder"):
        outrider.run_study(file, out=tmp_path / "out", workers=1)
    rows = json.loads((tmp_path / "out/summary.json").read_text())
    assert [row["method"] for row in rows if row.get("tokens", 0) >= 500] == ["dars", "rloo"]


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        (METHODS, {"total_tokens": None}, "needs total_tokens"),
        (METHODS, {"validation": None}, "needs `validation`"),
        ('methods = ["grpo"]', {"validation": None, "probe_samples": 4}, "needs `validation`"),
        (
            '[methods]\ngrpo = {}\nrloo = { validation = "v.jsonl", search.lr = [1, 2] }',
            {"validation": None},
            "the baseline needs `validation`",
        ),
        (METHODS + "total_tokens = 9", {}, "the same total_tokens"),
        (METHODS + "steps = 9", {"total_tokens": None, "steps": 3}, "the same steps"),
        (METHODS + "total_tokens = 3", {"total_tokens": None, "steps": 3}, "the same steps"),
        (METHODS + "search.total_tokens = [5, 6]", {}, "the budget cannot be searched"),
        (METHODS + "grop_size = 4", {}, "idle on runs: Unknown setting grop_size"),
        ('methods = ["../up"]', {}, "cannot name"),
    ],
)
def test_a_faulty_study_is_refused_before_any_run(study, text, changes, message):
    with pytest.raises(InputError, match=message):
        read_plan(study(text, **changes))


def test_the_shipped_studies_are_valid():
    studies = Path(__file__).parents[2] / "studies"
    assert {"grpo", "outrider"} <= {entry.method for entry in read_plan(studies / "quick.toml")[1]}
    _, entries = read_plan(studies / "collapse.toml")
    assert sum(len(entry.choices) + entry.seeds for entry in entries) == 239
    assert {entry.task for entry in entries if entry.method == "outrider"} == {"sums", "countdown"}
    assert {entry.seeds for entry in entries} == {3, 5}


def test_methods_are_paired_by_problem_over_the_seeds_that_reach_the_level():
    def point(*correct):
        counts = ProblemCounts(
            keys=list("abcd"), samples=[2] * 4, correct=list(correct), majority=[0] * 4
        )
        labels = {"step": 1, "dataset": "", "protocol": {}, "samples_file": ""}
        evaluation = Evaluation.of(counts, votes=False, **labels)
        return Point(SimpleNamespace(evaluation=evaluation, counts=lambda: counts), 10, 1.0)

    def outcome(at_level):
        return Outcome([base], base, at_level, at_level or base)

    base = point(1, 1, 1, 0)
    ours = [outcome(point(2, 2, 1, 1)), outcome(point(2, 2, 2, 0)), outcome(None)]
    rivals = {"narrow": [outcome(point(2, 2, 0, 0))], "slow": [outcome(None)]}
    row = standing(ours, [base], rivals, [0])
    assert (row["seeds"], row["reached"], row["at_level"]["seeds"]) == (3, 2, 2)
    assert row["at_level"]["change"] == pytest.approx(0.5 / 4)
    assert {name: each["change"] for name, each in row["at_level"]["against"].items()} == {
        "narrow": pytest.approx(1.5 / 4)
    }


def seed_point(correct, tokens=10):
    count = len(correct)
    counts = ProblemCounts(
        list(map(str, range(count))), [1] * count, list(map(int, correct)), [0] * count
    )
    evaluation = SimpleNamespace(samples=1)
    return Point(SimpleNamespace(evaluation=evaluation, counts=lambda: counts), tokens, 1.0)


@pytest.mark.parametrize("seed_spread", [0, 0.08])
def test_a_paired_interval_covers_what_varies_between_seeds(seed_spread):
    rng, covered, trials = np.random.default_rng(0), 0, 400
    for _ in range(trials):
        chances = rng.uniform(0.3, 0.6, 200)
        first, second = (
            [
                seed_point(rng.random(200) < chances + rng.normal(gain, seed_spread))
                for _ in range(3)
            ]
            for gain in (0, 0.1)
        )
        found = change_in_reach(first, second)
        covered += abs(found["change"] - 0.1) <= found["change_margin"]
    assert covered / trials > 0.917  # three standard errors below 95%
    assert change_in_reach(first[:1], second)["change_margin"] is None
    assert change_in_reach([seed_point([0] * 200, tokens=0)], second)["change_margin"] < 0.5


def test_a_study_keeps_test_problems_and_secrets_out_and_notices_new_data(
    study, tmp_path, commands
):
    with (tmp_path / "train.jsonl").open("a") as file:
        file.write('{"question": "13"}\n')
    text = 'methods = ["grpo"]\nvllm.options.hf_token = "hunter2"'
    file, out = (
        study(text, seeds=1, probe_samples=2, total_tokens=900, log_groups=8),
        tmp_path / "out",
    )
    outrider.run_study(file, out=out)
    logs = list(out.rglob("rollouts.jsonl"))
    assert logs and not any(row["prompt"] == "13" for log in logs for row in read_rows(log))
    assert not any(b"hunter2" in path.read_bytes() for path in out.rglob("*.*") if path.is_file())
    (tmp_path / "test.jsonl").write_text('{"question": "77"}')
    with pytest.raises(InputError, match=r"test.jsonl \(test\) has changed"):
        outrider.run_study(file, out=out)


def test_a_study_notices_that_a_reward_model_has_changed(llama, tmp_path):
    reward = tiny.save_reward_model(tmp_path / "reward")
    (data := tmp_path / "data.jsonl").write_text('{"question": "1 + 1"}\n')
    settings = {"model": llama, "data": str(data), "reward": reward}
    before = StudyInputs().of(settings, [])
    assert StudyInputs().of(settings, []) == before
    weights = load_file(path := f"{reward}/model.safetensors")
    save_file({name: 2 * weight for name, weight in weights.items()}, path, {"format": "pt"})
    assert StudyInputs().of(settings, [])[reward] != before[reward]


def test_a_study_notices_that_an_environment_has_changed(llama, tmp_path):
    def inputs(name, reply):
        file = tmp_path / f"{name}.py"
        file.write_text(f"class Game:\n    def reset(self):\n        return {reply!r}\n")
        settings = {"model": llama, "environment_factory": f"{file}:Game"}
        return StudyInputs().of(settings, [])[f"{file}:Game"]

    assert inputs("first", "a") != inputs("second", "b")

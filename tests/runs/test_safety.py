"""No accident costs a run its work, and no secret is stored."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import tiny
import torch
from folders import rows_of, snapshot, write_rows
from same_run import assert_same_run

import outrider
from outrider import InputError
from outrider.cli import main
from outrider.training.optimizer import Optimizer

HELD_OUT = {"eval_data": [{"question": "9"}], "eval_samples": 4, "eval_every": 1}
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}


def saved(folder):
    return {
        key: value
        for name in ("model", "checkpoints")
        for key, value in snapshot(folder / name).items()
    }


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize(("steps", "lr"), [(30, 1e9), (3, 1e9), (30, 10), (3, 1e30)])
def test_a_diverging_run_stops_and_keeps_what_was_good(train, capsys, steps, lr, lora):
    settings = {"lora": {"rank": lora}, "checkpoint_every": 1, "keep_checkpoints": 1}
    run = train(**settings)
    before = saved(run.path)
    assert main(f"train --out {run.path} --resume --steps {steps} --lr {lr}".split()) == 2
    assert saved(run.path) == before
    message = capsys.readouterr().err.splitlines()[-1]
    assert "diverged in step 3" in message
    assert main(message.partition(": outrider ")[2].split()) == 0
    assert_same_run(run.path, train("whole", steps=steps, **settings).path)


def test_so_does_one_whose_weights_stay_of_their_size(train, tmp_path):
    with pytest.raises(InputError, match=r"diverged in step 1. The log-probability .* fell by"):
        train(
            model=tiny.save_model(tmp_path / "model", initializer_range=1.0),
            lr=1,
            max_new_tokens=20,
        )
    assert not (tmp_path / "run/checkpoints").exists()


@pytest.mark.parametrize("steps", [3, 30])
def test_so_does_one_whose_gradients_are_never_finite(train, monkeypatch, steps):
    run = train(checkpoint_every=1, keep_checkpoints=1)
    before = saved(run.path)
    step = Optimizer.step

    def poisoned(optimizer, lr):
        next(iter(optimizer.weights.values())).grad.fill_(torch.nan)
        return step(optimizer, lr)

    monkeypatch.setattr(Optimizer, "step", poisoned)
    with pytest.raises(InputError, match=r"No gradient .* was finite"):
        train(resume=True, steps=steps)
    assert saved(run.path) == before


@pytest.mark.parametrize(
    "settings", [{}, {"lora": {"rank": 2}}, {"steps": 9, "stop_at": 0}], ids=str
)
def test_a_resume_with_nothing_to_do_writes_nothing(train, settings):
    run = train(**HELD_OUT, **settings)
    before = snapshot(run.path)
    assert train(resume=True, **HELD_OUT, **settings) == run
    assert snapshot(run.path) == before


def test_a_users_files_in_the_model_outlast_further_training(train):
    run = train(lora={"rank": 2})
    mine = [run.model / "README.md", run.model / "notes/a.txt", run.path / "adapter/README.md"]
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    train(lora={"rank": 2}, resume=True, steps=3)
    assert [file.read_text() for file in mine] == ["mine"] * 3


def test_a_model_that_is_older_than_the_last_checkpoint_is_written_anew(train, tmp_path):
    old = shutil.copytree(train().model, tmp_path / "old")
    run = train(resume=True, steps=3)
    weights = (run.model / "model.safetensors").read_bytes()
    shutil.copytree(old, run.model, dirs_exist_ok=True)
    assert (train(resume=True, steps=3).model / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize(
    ("ends", "status"), [("hang up", 129), ("close", 141), ("interrupt and close", 130)]
)
def test_a_lost_terminal_or_pipe_saves_the_last_step(train, tmp_path, ends, status):
    config, out = train("first").path / "config.toml", tmp_path / "run"
    command = [sys.executable, "-m", "outrider", "train", config, "--out", out, "--steps", "9999"]
    process = subprocess.Popen(
        [*command, "--checkpoint-every", "9999"],
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert any(line.startswith(b"step 2/") for line in process.stdout)
    if ends != "close":
        process.send_signal(signal.SIGHUP if ends == "hang up" else signal.SIGINT)
    process.stdout.close()
    assert process.wait(120) == status
    steps = len(rows_of(out / "metrics.jsonl"))
    assert [path.name for path in (out / "checkpoints").iterdir()] == [f"step-{steps:06d}"]


def test_under_nohup_a_hang_up_is_ignored(train):
    class HangUp(outrider.Callback):
        def on_step(self, metrics, groups):
            os.kill(os.getpid(), signal.SIGHUP)

    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert len(train(callbacks=[HangUp()]).metrics) == 2
    finally:
        signal.signal(signal.SIGHUP, handler)


SCRIPT = """
import pathlib, outrider
def reward(completions):
    return [len(text) % 2 for text in completions]
def main():
    with pathlib.Path({marks!r}).open("a") as marks:
        marks.write("x")
    {call}(model={model!r}, data=[{{"question": "a"}}], reward=reward, out={out!r}, steps=1,
           prompts_per_step=1, max_new_tokens=4, resume=True)
{start}
"""


@pytest.mark.parametrize(
    ("call", "start", "resumes"),
    [
        ("outrider.train", "main()", False),
        ("getattr(outrider, 'train')", "main()", False),
        ("outrider.train", "if __name__ == '__main__':\n    main()", True),
    ],
    ids=["unguarded", "by way of other code", "guarded"],
)
def test_a_resume_never_runs_the_training_script(llama, tmp_path, capsys, call, start, resumes):
    marks, out, script = tmp_path / "marks", tmp_path / "run", tmp_path / "script.py"
    script.write_text(
        SCRIPT.format(marks=str(marks), call=call, model=llama, out=str(out), start=start)
    )
    subprocess.run([sys.executable, script], check=True, env=ENVIRONMENT)
    assert main(f"train --out {out} --resume --steps 2".split()) == (0 if resumes else 2)
    assert resumes or "again with resume=True" in capsys.readouterr().err
    assert marks.read_text() == "x"


def test_nor_is_such_a_script_run_for_a_reward_that_it_holds(train, tmp_path):
    script = tmp_path / "script.py"
    values = {"marks": str(tmp_path / "marks"), "model": "-", "out": "-"}
    script.write_text(SCRIPT.format(call="outrider.train", start="main()", **values))
    with pytest.raises(InputError, match="would run it"):
        train(reward=f"{script}:reward")
    assert not (tmp_path / "marks").exists()


def test_a_reward_from_a_package_resumes(train, tmp_path, monkeypatch):
    (package := tmp_path / "graders").mkdir()
    (package / "__init__.py").touch()
    (package / "parity.py").write_text("def odd(text):\n    return len(text) % 2")
    source = (
        "from .parity import odd\ndef reward(completions):\n    return list(map(odd, completions))"
    )
    (package / "rewards.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    from graders.rewards import reward

    run = train(reward=reward)
    assert len(outrider.train(out=run.path, resume=True, steps=3).metrics) == 3
    assert len(train(reward="graders.rewards:reward", resume=True, steps=4).metrics) == 4


@pytest.mark.parametrize("moved", [False, True])
def test_relative_paths_resume_from_anywhere(train, llama, tmp_path, monkeypatch, moved):
    project = tmp_path / "project"
    shutil.copytree(llama, project / "model")
    shutil.copy(tiny.__file__, project / "mine.py")
    write_rows(project / "data.jsonl", tiny.HELD_OUT)
    monkeypatch.chdir(project)
    settings = {"model": "model", "data": "data.jsonl", "reward": "mine.py:digits", **HELD_OUT}
    whole = train("whole", steps=3, lora={"rank": 2}, **settings)
    train("project/run", lora={"rank": 2}, **settings)
    monkeypatch.chdir(tmp_path)
    project = project.rename(tmp_path / "moved") if moved else project
    assert_same_run(whole.path, outrider.train(out=project / "run", resume=True, steps=3).path)
    assert outrider.export(project / "run", out="exported").is_dir()


@pytest.mark.parametrize("deleted", [["samples"], ["samples", "counts"]])
def test_a_run_resumes_without_its_samples(train, deleted):
    run = train(**HELD_OUT)
    for name in deleted:
        shutil.rmtree(run.path / name, ignore_errors=True)
    assert [each.step for each in train(resume=True, steps=3, **HELD_OUT).evaluations] == [
        0,
        1,
        2,
        3,
    ]
    assert outrider.write_report(run.path).exists()
    if deleted == ["samples"]:
        assert outrider.compare(run.path)["data"].problems == 1


def test_a_folder_that_is_renamed_keeps_its_run(train, tmp_path):
    class Rename(outrider.Callback):
        def on_step(self, metrics, groups):
            if metrics["step"] == 1:
                (tmp_path / "run").rename(tmp_path / "renamed")

    run = train(callbacks=[Rename()], **HELD_OUT)
    assert run.path == tmp_path / "renamed" and not (tmp_path / "run").exists()
    resumed = outrider.train(out=run.path, resume=True, steps=3)
    assert_same_run(train("whole", steps=3, **HELD_OUT).path, resumed.path)


@pytest.mark.parametrize(
    "broken",
    [
        "outrider.report.page.write_page",
        "outrider.training.trackers.TensorBoard.__init__",
        "outrider.training.trackers.TensorBoard.log",
        "outrider.training.trackers.TensorBoard.close",
    ],
)
def test_a_fault_in_the_report_or_a_tracker_does_not_end_training(
    train, monkeypatch, capsys, broken
):
    monkeypatch.setattr(broken, lambda *_, **__: 1 / 0)
    run = train(trackers="tensorboard", **HELD_OUT)
    assert len(run.metrics) == 2 and run.model.is_dir()
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_run_that_fails_before_its_first_step_can_be_tried_again(train):
    with pytest.raises(InputError, match="must return a list"):
        train(reward=lambda completions: 1, **HELD_OUT)
    assert_same_run(
        train(group_size=2, **HELD_OUT).path, train("fresh", group_size=2, **HELD_OUT).path
    )


SECRET = "hunter2hunter2"


def assert_stored_nowhere(folder, capsys):
    assert not any(SECRET.encode() in data for data, _ in snapshot(folder).values())
    assert SECRET not in "".join(capsys.readouterr())


class Judged(outrider.Part):
    api_key: str = ""
    url: str = ""

    def rewards(self, group):
        return group.rewards


def test_secrets_in_settings_are_not_stored(train, tmp_path, capsys):
    settings = {"vllm": {"options": {"hf_token": SECRET, "tokenizer_mode": "auto"}}}
    settings |= {
        "method": [Judged],
        "judged": {"api_key": SECRET, "url": f"https://a:{SECRET}@b.c"},
    }
    train(**settings)
    with pytest.raises(InputError, match="api-key is a secret, and was not stored"):
        train(resume=True, steps=3, method=[Judged])
    run = train(resume=True, steps=3, **settings | {"vllm": {}})
    assert "tokenizer_mode" in (run.path / "config.toml").read_text()
    assert_stored_nowhere(tmp_path, capsys)


@pytest.mark.parametrize(
    "arguments",
    [
        f"train --method psra --psra.discovery.writer-endpoint http://a:{SECRET}@127.0.0.1:9",
        f"eval --api-key-env {SECRET}",
        f"eval --api-key-env sk-{SECRET}",
    ],
)
def test_a_secret_where_none_belongs_is_refused_and_not_echoed(llama, tmp_path, capsys, arguments):
    data = write_rows(
        tmp_path / "data.jsonl", [{"question": f"{i}", "answer": 1} for i in range(20)]
    )
    rest = f"--model {llama} --data {data} --max-new-tokens 4 --out {tmp_path / 'run'}"
    assert main(f"{arguments} {rest}".split()) == 2
    assert not (tmp_path / "run").exists()
    assert_stored_nowhere(tmp_path, capsys)

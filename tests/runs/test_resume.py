import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import tiny
from filelock import FileLock
from same_run import assert_same_run

import outrider
from outrider import InputError
from outrider.training.interrupts import Interrupted
from outrider.training.learner import Learner
from outrider.training.optimizer import Optimizer

SETTINGS = {"steps": 4, "eval_data": [{"question": "9"}], "eval_samples": 4, "eval_every": 2}


def on_call(monkeypatch, owner, name, number, action):
    """Do `action` just after the function's `number`th call."""
    original, calls = getattr(owner, name), []

    def wrapper(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.append(1)
        if len(calls) == number:
            action()
        return result

    monkeypatch.setattr(owner, name, wrapper)


def crash():
    raise OSError("No space left on device")


def checkpoints(path):
    return sorted(folder.name for folder in (path / "checkpoints").iterdir())


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"method": "dars+reinforce", "loss": {"kl": 0.1}},
        {"lora": {"rank": 2}, "loss": {"kl": 0.1}},
        {"precision": "bf16", "lr": 1e-6},
        {"fast_path": False, "epochs": 2, "minibatches": 2},
    ],
    ids=str,
)
def test_a_finished_run_extends_exactly(train, extra):
    whole = train("whole", **SETTINGS | extra)
    train("parts", **SETTINGS | extra | {"steps": 2})
    assert_same_run(whole.path, train("parts", resume=True, **SETTINGS | extra).path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("place", "call", "saved_step"), [("accumulate", 5, 2), ("step", 5, 3)], ids=["before", "amid"]
)
def test_a_signal_saves_the_last_whole_step(
    train, tmp_path, monkeypatch, number, place, call, saved_step
):
    """It comes in step 3: before the first of that step's two updates, or between them."""
    whole = train("whole", epochs=2, **SETTINGS)
    handler = signal.getsignal(number)
    owner = Learner if place == "accumulate" else Optimizer
    on_call(monkeypatch, owner, place, call, lambda: os.kill(os.getpid(), number))
    with pytest.raises(Interrupted):
        train(epochs=2, **SETTINGS)
    assert signal.getsignal(number) == handler
    assert checkpoints(tmp_path / "run") == [f"step-00000{saved_step}"]
    assert_same_run(whole.path, outrider.train(out=tmp_path / "run", resume=True).path)


def test_a_failed_save_leaves_the_older_checkpoint_and_no_stray_rows(train, tmp_path, monkeypatch):
    settings = SETTINGS | {"checkpoint_every": 1, "keep_checkpoints": 1}
    whole = train("whole", **settings)
    on_call(monkeypatch, Optimizer, "save", 3, crash)
    with pytest.raises(InputError, match=r"No space.*--resume"):
        train(**settings)
    assert checkpoints(tmp_path / "run") == ["step-000002"]
    with (tmp_path / "run" / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "torn')
    assert_same_run(whole.path, train(resume=True, **settings).path)
    assert checkpoints(tmp_path / "run") == ["step-000004"]


def test_a_killed_process_resumes_exactly(train, tmp_path):
    whole = train("whole", **SETTINGS | {"steps": 30, "checkpoint_every": 3})
    out = tmp_path / "killed"
    command = [sys.executable, "-m", "outrider", "train", whole.path / "config.toml", "--out", out]
    process = subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
    while not list(out.glob("samples/step-000004*")):
        assert process.poll() is None
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert_same_run(whole.path, outrider.train(out=out, resume=True).path)


def test_resuming_unpickles_nothing(train, monkeypatch):
    run = train()
    files = {path.suffix for path in (run.path / "checkpoints").rglob("*.*")}
    assert files <= {".json", ".safetensors", ".jinja"}
    for name in "torch.load", "pickle.load", "pickle.loads":
        monkeypatch.setattr(name, lambda *_, **__: pytest.fail("unpickled"))
    assert len(train(resume=True, steps=3).metrics) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "holds a run. Add --resume"),
        ({"resume": True, "seed": 1}, "--seed 1: it was started with 0"),
        ({"resume": True, "method": "dr-grpo"}, "--method 'dr-grpo'"),
        ({"resume": True, "data": [{"question": "new"}]}, "problems have changed"),
        ({"resume": True, "eval_data": [{"question": "new"}]}, "problems have changed"),
        ({"resume": True, "reward": "math"}, "Cannot resume .* with --reward"),
        ({"resume": True, "steps": 1}, "the run is at step 2"),
    ],
)
def test_a_run_is_never_overwritten(train, settings, message):
    def contents():
        files = (path for path in run.path.rglob("[!.]*") if path.is_file())
        return {path: path.read_bytes() for path in files}

    run = train()
    before = contents()
    with pytest.raises(InputError, match=message):
        train(**settings)
    assert contents() == before


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_of_other_things_is_left_alone(train, llama, tmp_path, resume):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.toml").write_text("seed = 3")
    with pytest.raises(InputError, match="is not empty"):
        train(resume=resume)
    with pytest.raises(InputError, match="is not empty"):
        outrider.evaluate(model=llama, data="-", reward=tiny.digits, out=tmp_path / "run")


def test_a_finished_run_without_checkpoints_is_not_started_over(train):
    shutil.rmtree(train().path / "checkpoints")
    with pytest.raises(InputError, match="no checkpoint to resume from"):
        train(resume=True)


def test_two_runs_cannot_share_a_folder(train, tmp_path):
    with FileLock(tmp_path / "run" / ".lock"), pytest.raises(InputError, match="Another run"):
        train()


def test_a_newer_format_is_refused(train):
    config = train().path / "config.toml"
    config.write_text(config.read_text().replace("format_version = 2", "format_version = 99"))
    with pytest.raises(InputError, match="format version 99"):
        train(resume=True)

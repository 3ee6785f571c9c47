import json
import os
import resource
import signal

import psutil
import pytest
import tiny
import torch
from safetensors.torch import load_file
from same_run import assert_same_run

import outrider
from outrider import InputError
from outrider.storage import read_rows

SETTINGS = {"steps": 4, "checkpoint_every": 1, "eval_data": [{"question": "9"}], "eval_samples": 4}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "harm"),
    [
        ("model.safetensors", flip_a_bit),
        ("optimizer.safetensors", os.remove),
        ("progress.json", flip_a_bit),
        ("checksums.json", lambda path: os.truncate(path, 10)),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(train, file, harm):
    whole, run = train("whole", **SETTINGS), train(**SETTINGS)
    harm(run.path / "checkpoints" / "step-000004" / file)
    assert_same_run(whole.path, train(resume=True, **SETTINGS).path)
    assert (run.path / "checkpoints" / "damaged-1-step-000004").is_dir()


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_over(train):
    run = train()
    flip_a_bit(run.path / "checkpoints" / "step-000002" / "model.safetensors")
    with pytest.raises(InputError, match="no earlier checkpoint is whole"):
        train(resume=True)
    assert len(read_rows(run.path / "metrics.jsonl")) == 2


@pytest.mark.parametrize("room", [3000, 50_000], ids=["in a log", "in a checkpoint"])
def test_a_full_disk_loses_nothing(train, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Fill(outrider.Callback):
        def on_checkpoint(self, folder):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))

    whole = train("whole", **SETTINGS, quiet=True)
    try:
        with pytest.raises(InputError, match=r"Cannot write to .*--resume"):
            train(callbacks=[Fill()], **SETTINGS, quiet=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_run(whole.path, train(resume=True, **SETTINGS).path)


def test_a_dead_verifier_worker_changes_no_verdict(train):
    killed, earlier = [], psutil.Process().children()

    class Kill(outrider.Callback):
        def on_step(self, metrics, groups):
            for worker in set(psutil.Process().children()) - set(earlier):
                killed.append(worker.send_signal(signal.SIGKILL))

    settings = {"data": [{"question": "1", "answer": "\\sqrt{4}"}], "reward": "math", "steps": 3}
    settings |= {"group_size": 64, "max_new_tokens": 3, "grading_workers": 1}
    run = train(callbacks=[Kill()], **settings)
    assert killed
    assert_same_run(train("whole", **settings).path, run.path)


def test_what_a_resume_changes_is_recorded(train):
    train()
    changes = read_rows(train(resume=True, steps=3, lr=5e-4).path / "changes.jsonl")
    assert changes == [
        {"step": 2, "setting": "lr", "from": 1e-3, "to": 5e-4},
        {"step": 2, "setting": "steps", "from": 2, "to": 3},
    ]


@pytest.mark.parametrize("lora", [0, 2])
def test_snapshots_are_kept_and_equal_exports(train, tmp_path, lora):
    run = train(steps=5, snapshot_every=2, checkpoint_every=4, lora={"rank": lora})
    kept = sorted((run.path / "snapshots").iterdir())
    assert [path.name[-1] for path in kept] == ["2", "4", "5"]
    model = outrider.export(run.path / "checkpoints" / "step-000004", out=tmp_path / "model")
    torch.testing.assert_close(*(load_file(p / "model.safetensors") for p in (model, kept[1])))
    with pytest.raises(InputError, match="exists already"):
        outrider.export(run.path, out=model)


@pytest.mark.parametrize("lora", [0, 2])
def test_an_export_can_keep_a_share_of_the_change(train, tmp_path, lora):
    model = tiny.save_model(tmp_path / "base")
    run = train(model=model, lora={"rank": lora}, lr=1e-2)
    mixed = outrider.export(run.path, out=tmp_path / "mixed", interpolate=0.7)
    base, trained, actual = (load_file(f"{p}/model.safetensors") for p in (model, run.model, mixed))
    assert max((trained[name] - base[name]).abs().max() for name in base) > 1e-3
    torch.testing.assert_close(actual, {k: 0.3 * base[k] + 0.7 * trained[k] for k in base})

    tiny.save_model(model, initializer_range=0.1)
    with pytest.raises(InputError, match="does not have the weights"):
        outrider.export(run.path, out=tmp_path / "other", interpolate=0.7)


def test_a_reference_anchors_kl_and_the_boundary(train, llama, model_of):
    drifted = train("drifted", steps=6, lr=1e-2, loss={"average": "sequence"}).model
    settings = SETTINGS | {"model": drifted, "eval_samples": 64, "loss": {"kl": 1}, "steps": 1}
    settings["reward"] = lambda completions: [float(c.isdigit()) for c in completions]
    own, rescued = train("own", **settings), train(reference=llama, **settings)
    assert rescued.metrics[0]["loss"] > 0.05 > abs(own.metrics[0]["loss"])
    reference, start, _ = rescued.evaluations
    assert (reference.when, start) == ("reference", own.evaluations[0])
    rollouts = json.loads((rescued.path / reference.samples_file).read_text())["rollouts"]
    assert sum(tiny.digits([r["text"] for r in rollouts])) < 55 and reference.avg < start.avg
    with pytest.raises(InputError, match="must have the architecture"):
        train("other", reference=model_of("qwen3"))


def test_a_run_ends_when_its_tokens_are_spent(train):
    settings = {"total_tokens": 400, "eval_every_tokens": 200, "steps": 99, "eval_every": 0}
    run = train(**SETTINGS | settings)
    totals = [step["total_tokens"] for step in run.metrics]
    assert totals[-2] < 400 <= totals[-1] == sum(m["generated_tokens"] for m in run.metrics)
    halfway = 1 + sum(total < 200 for total in totals)
    assert [each.step for each in run.evaluations] == [0, halfway, len(totals)]

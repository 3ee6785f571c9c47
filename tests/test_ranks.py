"""Real ranks on loopback, with gloo."""

import json
import os
import socket
import subprocess
import sys

import pytest
import rank_scenarios
import repertoires
import tiny
import torch
from folders import rows_of
from safetensors.torch import load_file

import outrider
from outrider import InputError

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
BY_RANK = ("seconds", "sampler_", "micro_batches")


def torchrun(nodes, *command):
    """`nodes` holds the number of ranks on each."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"--master-addr 127.0.0.1 --master-port {probe.getsockname()[1]}"
    options = (
        f"{address} --nnodes {len(nodes)} --node-rank {node} --nproc-per-node {count}".split()
        for node, count in enumerate(nodes)
    )
    agents = [subprocess.Popen([*TORCHRUN, *each, *command], env=ENVIRONMENT) for each in options]
    assert [agent.wait(600) for agent in agents] == [0] * len(nodes)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    repertoires.forged(tiny.save_model(folder / "llama"), folder / "repertoire")
    with rank_scenarios.exact_norms():
        rank_scenarios.alike(folder, folder / "alone")
        for name in "dars", "lora":
            rank_scenarios.train(folder, folder / f"{name}-begun", name, steps=1)
        yield folder


@pytest.fixture(scope="module", params=[[2], [2, 1]], ids=["2 ranks", "3 ranks on 2 nodes"])
def spread(request, models):
    out = models / f"ranks-{sum(request.param)}"
    torchrun(request.param, rank_scenarios.__file__, models, out)
    if request.param == [2]:  # so that three ranks go on with what two began
        (models / "dars-begun").rename(models / "replaced")
        subprocess.run(["cp", "-r", out / "begun", models / "dars-begun"], check=True)
    return out


def assert_close(a, b, tolerance):
    torch.testing.assert_close(load_file(a), load_file(b), rtol=0, atol=tolerance)


def assert_alike(a, b):
    def rows(run):
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        return [{k: v for k, v in r.items() if not any(w in k for w in BY_RANK)} for r in lines]

    for ours, theirs in zip(rows(a), rows(b), strict=True):
        assert ours.keys() == theirs.keys()
        assert all(ours[key] == pytest.approx(theirs[key], abs=1e-5) for key in ours)
    tolerance = 1e-5 if "lora" in a.name else 1e-9  # adapters are fp32
    assert_close(a / "model/model.safetensors", b / "model/model.safetensors", tolerance)


@pytest.mark.parametrize("batch", ["all", "one"])
def test_gradients_equal_those_of_one_process(models, spread, batch):
    file = f"{batch}.safetensors"
    assert all(gradient.abs().max() > 1e-6 for gradient in load_file(spread / file).values())
    assert_close(models / "alone" / file, spread / file, 1e-12)


@pytest.mark.parametrize("name", rank_scenarios.RUNS)
def test_a_run_equals_that_of_one_process(models, spread, name):
    assert_alike(models / "alone" / name, spread / name)
    metrics = [json.loads(line) for line in (spread / name / "metrics.jsonl").open()]
    assert all(step["grad_norm"] for step in metrics)
    assert name != "svs" or any(step["svs/in_band"] for step in metrics)


def test_evaluation_and_discovery_equal_those_of_one_process(models, spread):
    for file in "eval/samples/step-000000-set-1.jsonl", "grpo/evals.jsonl", "grpo/best/best.json":
        assert (spread / file).read_text() == (models / "alone" / file).read_text()
    file = "strategies/space.safetensors"
    assert_close(models / "alone" / file, spread / file, 1e-3)


def test_a_run_resumes_on_another_number_of_ranks(models, spread):
    for name in "dars", "lora":
        assert_alike(spread / f"{name}-begun", models / "alone" / name)
    with pytest.raises(InputError, match="outrider export"):
        outrider.evaluate(model=spread / "begun", data="-")
    rank_scenarios.train(models, spread / "begun", "dars", resume=True)
    assert_alike(spread / "begun", models / "alone" / "dars")


@pytest.mark.parametrize("name", ["grpo", "lora"])
def test_a_sharded_checkpoint_holds_no_pickle_and_exports(spread, tmp_path, name):
    files = (spread / name / "checkpoints").rglob("*")
    assert {path.suffix for path in files if path.is_file()} == {".json", ".safetensors"}
    exported = outrider.export(spread / name, out=tmp_path / "model") / "model.safetensors"
    expected = {k: v.float() for k, v in load_file(spread / name / "model" / exported.name).items()}
    torch.testing.assert_close(load_file(exported), expected)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [("raises", "Rank 1 failed: KeyError", "KeyError"), ("signal", "Interrupted", "Interrupted")],
)
def test_a_fault_on_one_rank_stops_and_saves_all(spread, name, first, second):
    assert first in (spread / f"{name}-0.txt").read_text()
    assert (spread / f"{name}-1.txt").read_text().startswith(second)
    assert [path.name for path in (spread / name / "checkpoints").iterdir()] == ["step-000001"]


def test_ranks_that_ask_for_different_rollouts_are_stopped(spread):
    assert "ask for different rollouts" in (spread / "stray-0.txt").read_text()


LEAVING = """
import atexit, pathlib, sys, time
def gloo_threads():
    names = (path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm"))
    return sum("pt_gloo" in name for name in names)
atexit.register(lambda: pathlib.Path(sys.argv[1], "left").write_text(str(gloo_threads())))
import torch.distributed as dist
from outrider import distributed
with distributed.joined("cpu", 600):
    assert distributed.gather(1) == [1, 1] and gloo_threads()
    if sys.argv[2] == "fails":
        dist.destroy_process_group = lambda *_: time.sleep(600)  # as NCCL's may
        if distributed.rank():
            raise KeyError("on one rank")
        distributed.gather(None)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("outcome", ["succeeds", "fails"])
def test_ranks_leave_no_thread_behind_and_do_not_wait_after_a_failure(tmp_path, outcome):
    """A thread of gloo that outlives Python's shutdown may abort the process."""
    (tmp_path / "leaving.py").write_text(LEAVING)
    command = [*TORCHRUN, "--standalone", "--nproc-per-node", "2", tmp_path / "leaving.py"]
    with subprocess.Popen([*command, tmp_path, outcome], env=ENVIRONMENT) as agent:
        try:
            assert agent.wait(90) == (outcome == "fails")
        finally:
            agent.terminate()
    assert outcome == "fails" or (tmp_path / "left").read_text() == "0"


def test_ranks_agree_that_one_has_seen_a_graded_reward(spread):
    steps = [json.loads(line) for line in (spread / "graded" / "metrics.jsonl").open()]
    assert [(step["accuracy"], step["grad_norm"] > 0) for step in steps] == [(None, True)] * 3
    assert all("dars needs" in (spread / f"unjudged-{rank}.txt").read_text() for rank in (0, 1))
    assert all("diverged" in (spread / f"diverges-{rank}.txt").read_text() for rank in (0, 1))
    assert (spread / "unjudged/checkpoints/step-000001").is_dir()
    assert rows_of(spread / "regraded/evals.jsonl")[0]["avg"] == 1

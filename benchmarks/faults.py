"""Faults that take minutes to stage: kills, a dead rank, a hung rank, exits, and a long run."""

import argparse
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import outrider
from outrider.lab.pretrain import untrained
from outrider.storage import read_rows

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from same_run import assert_same_run

KILLS, EXITS = 20, 50
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
TORCHRUN = "-m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node 2"


def even(completions):
    return [len(text) % 2 for text in completions]


def command(folder: Path, name: str, steps: int, launcher: str = "") -> list[str]:
    return [
        sys.executable,
        *f"{launcher} -m outrider train --model {folder}/model --out {folder}/{name} --resume "
        f"--data task:countdown:validation --eval-data task:countdown --eval-limit 4 "
        f"--reward {__file__}:even --method dars+reinforce --steps {steps} --prompts-per-step 4 "
        f"--checkpoint-every 2 --eval-every 10 --lr 1e-4 --token-budget 2000".split(),
    ]


def wait_for(condition, process: subprocess.Popen) -> None:
    while not condition():
        assert process.poll() is None, "the run ended before the fault"
        time.sleep(0.001)


def steps_of(run: Path) -> int:
    return len(read_rows(run / "metrics.jsonl"))


def kills(folder: Path) -> str:
    subprocess.run(command(folder, "whole", 200), check=True, **QUIET)
    rng, run, in_a_save = random.Random(0), folder / "killed", 0
    for number in range(KILLS):
        done, process = steps_of(run), subprocess.Popen(command(folder, "killed", 200), **QUIET)
        wait_for(lambda done=done: steps_of(run) > done + 1, process)
        time.sleep(rng.uniform(0, 0.2))
        if number % 2:
            wait_for(lambda: any(run.glob("checkpoints/.step-*/*.safetensors")), process)
        process.kill()
        process.wait()
        in_a_save += any(run.glob("checkpoints/.step-*"))
    subprocess.run(command(folder, "killed", 200), check=True, **QUIET)
    assert_same_run(folder / "whole", run)
    return f"{KILLS} kills, {in_a_save} of them in a save: same weights, moments and logs"


def second_rank(agent: subprocess.Popen, run: Path) -> psutil.Process:
    wait_for(lambda: steps_of(run) >= 5, agent)
    return next(p for p in psutil.Process(agent.pid).children() if p.environ().get("RANK") == "1")


def dead_rank(folder: Path) -> str:
    subprocess.run(command(folder, "two", 16, TORCHRUN), check=True, **QUIET)
    restarting = command(folder, "restarted", 16, f"{TORCHRUN} --max-restarts 1")
    with subprocess.Popen(restarting, **QUIET) as agent:
        second_rank(agent, folder / "restarted").kill()
    assert agent.returncode == 0
    assert_same_run(folder / "two", folder / "restarted")
    return "one of two ranks killed, and restarted by torchrun: same weights, moments and logs"


def hung_rank(folder: Path) -> str:
    launch = command(folder, "hung", 99, f"{TORCHRUN} --shutdown-timeout 1")
    with subprocess.Popen(
        [*launch, "--rank-timeout=15"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as agent:
        second_rank(agent, folder / "hung").send_signal(signal.SIGSTOP)
        return next(line for line in agent.stderr.readlines() if line.startswith("error: "))


def never(completions):
    return [0] * len(completions)


def exits(folder: Path) -> str:
    """Runs with nothing to train end soonest after their last collective, and so are the test."""
    idle = f"--reward {__file__}:never --method dars --dars.cap 8 --prompts-per-step 2 --steps 2"
    idle += f" --model {folder}/model --data task:countdown:validation"
    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        launch = [sys.executable, *f"{TORCHRUN} -m outrider train {idle}".split()]
        runs = (subprocess.run([*launch, f"--out={folder}/{n}"], **QUIET) for n in range(EXITS))
        clean = sum(run.returncode == 0 for run in runs)
    finally:
        busy.kill()
    return f"{clean} of {EXITS} two-rank runs ended with status 0, beside a busy process"


def long_run(folder: Path) -> str:
    memory = []

    class Memory(outrider.Callback):
        def on_step(self, metrics, groups):
            memory.append(psutil.Process().memory_info().rss / 1e6)

    settings = {"data": "task:countdown", "prompts_per_step": 2, "steps": 2000, "quiet": True}
    run = outrider.train(
        model=folder / "model", reward=even, out=folder / "long", callbacks=[Memory()], **settings
    )
    return "\n".join(
        f"steps {start + 1} to {start + 200}: {statistics.median(memory[start:][:200]):.0f} MB, "
        f"{1000 * statistics.median(m['seconds'] for m in run.metrics[start:][:200]):.0f} ms"
        for start in (200, 1000, 1800)
    )


if __name__ == "__main__":
    trials = {trial.__name__: trial for trial in (kills, dead_rank, hung_rank, exits, long_run)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", default=trials, help=", ".join(trials))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with TemporaryDirectory() as scratch:
        untrained(Path(scratch, "model"))
        for name in parser.parse_args().trials:
            print(trials[name](Path(scratch)), flush=True)

"""Time and memory of the overlap check and `eval --responses`, at 1 and 10 times a usual size."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from large_inputs import write_lines

TEMPLATE = (
    "Use each of the numbers {} once, with the four operations of arithmetic and any brackets "
    "that you need, to write an expression. Think first, and then give it between answer tags. "
    "It must equal {}."
)


def measured(label: str, command: str) -> None:
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "outrider", *command.split(), "--quiet"])
    _, status, usage = os.wait4(process.pid, 0)
    assert not status
    print(
        f"| {label} | {time.perf_counter() - began:.1f} | {usage.ru_maxrss / 1e6:.2f} |", flush=True
    )


def overlap(folder: Path, scale: int, rng: random.Random) -> None:
    for name, count in ("train", 7500), ("test", 500):
        texts = (
            TEMPLATE.format(rng.sample(range(99), 4), rng.randrange(999))
            for _ in range(count * scale)
        )
        write_lines(folder / f"{name}.jsonl", ({"question": text, "answer": 1} for text in texts))
    label = f"data, {7500 * scale:,} templated prompts against {500 * scale:,}"
    measured(label, f"data {folder}/train.jsonl --eval-data {folder}/test.jsonl")


def responses(folder: Path, scale: int, rng: random.Random) -> None:
    reasoning = "First we add the two numbers, and then we check the result once more. " * 20
    rows = (
        {
            "question": f"Problem {n}",
            "answer": 0,
            "response": f"{reasoning}\\boxed{{{rng.randrange(4)}}}",
        }
        for n in range(2000 * scale)
        for _ in range(64)
    )
    file = write_lines(folder / "responses.jsonl", rows)
    label = f"eval --responses, {file.stat().st_size / 1e6:,.0f} MB"
    measured(label, f"eval --responses {file} --out {folder}/eval-{scale}")


if __name__ == "__main__":
    print("| Command | Seconds | Peak GB |")
    with TemporaryDirectory() as scratch:
        for work in overlap, responses:
            for scale in 1, 10:
                work(Path(scratch), scale, random.Random(0))

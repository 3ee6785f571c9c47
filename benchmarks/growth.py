"""How a step's time and memory grow with its size, on a small model with random weights."""

import argparse
import sys
import tempfile
from dataclasses import replace

from measure import measure
from random_model import random_rows, save_random_model
from workloads import Workload

BASE = Workload(prompts=8, group_size=8, new_tokens=64, prompt_tokens=32)
SIZES = [
    BASE,
    replace(BASE, group_size=64),
    replace(BASE, prompts=2, new_tokens=2000),
    replace(BASE, prompts=80),
    replace(BASE, prompts=3072, new_tokens=8),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the interpreter to time")
    parser.add_argument("--rows", type=int, default=len(SIZES), help="time only the first sizes")
    arguments = parser.parse_args()
    print("| Prompts × rollouts × new tokens | Tokens | Seconds | µs per token | Peak GB |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as model:
        save_random_model(model, "small", mean_length=2048)
        for size in SIZES[: arguments.rows]:
            rows = random_rows(size, steps=2)
            result = measure("outrider", model, size, rows, {}, arguments.python)
            (step,) = result.steps
            print(
                f"| {size.prompts} × {size.group_size} × {size.new_tokens} "
                f"| {step['generated_tokens']} | {step['seconds']:.1f} "
                f"| {1000 * result.ms_per_token():.0f} | {result.peak_gb:.2f} |",
                flush=True,
            )

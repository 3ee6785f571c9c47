"""Outrider's GRPO with its defaults, through its public interface."""

import tempfile
import time
from pathlib import Path

from workloads import Workload, coin_flip

import outrider


def measure(model: str, workload: Workload, rows: list[dict], **settings) -> list[dict]:
    graded_at = []

    def reward(completions, mixed):
        graded_at.append(time.time())
        return coin_flip(completions, mixed)

    with tempfile.TemporaryDirectory() as out:
        run = outrider.train(
            model=model,
            data=rows[: workload.prompts],
            reward=reward,
            method="grpo",
            out=Path(out, "run"),
            steps=len(rows) // workload.prompts,
            prompts_per_step=workload.prompts,
            group_size=workload.group_size,
            max_new_tokens=workload.new_tokens,
            **settings,
        )
    pairs = zip(run.metrics, graded_at, strict=True)
    return [step | {"began": graded - step["sample_seconds"]} for step, graded in pairs]

"""Outrider's GRPO with its defaults, through its public interface."""

import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from workloads import Workload, coin_flip

import outrider


def measure(model: str, workload: Workload, rows: list[dict], **settings) -> list[dict]:
    graded_at, saves = [], settings.pop("saves", True)

    def reward(completions, mixed):
        graded_at.append(time.time())
        return coin_flip(completions, mixed)

    # Saving a large model takes longer than the steps, and is not timed.
    nothing = {name: lambda _: None for name in ("_checkpoint", "_export")}
    unsaved = patch.multiple("outrider.training.run.TrainingRun", **nothing)
    with tempfile.TemporaryDirectory() as out, nullcontext() if saves else unsaved:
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

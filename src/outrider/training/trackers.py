"""TensorBoard and Weights & Biases."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from outrider import console, distributed
from outrider.config.training import TrainConfig
from outrider.errors import InputError
from outrider.evaluation.counts import FAILURES
from outrider.evaluation.evaluation import Evaluation
from outrider.evaluation.pass_at_k import doublings
from outrider.evaluation.samples import transcript
from outrider.rollouts.metrics import every_rollout
from outrider.runs.settings import plain_values
from outrider.storage import write_atomically
from outrider.training.callbacks import Callback
from outrider.types import Group, Metrics, Rollout

COMPLETIONS_EVERY = 10
"""The number of steps between W&B's tables of completions, each of which it stores as a file."""


class Tracker(Callback):
    """A callback that sends metrics to an experiment tracker. Its errors become warnings."""

    def log(self, step: int, values: dict[str, float]) -> None:
        """Record the values of one step."""
        raise NotImplementedError

    def _send(self, step: int, values: Metrics) -> None:
        with console.tolerating(type(self).__name__):
            self.log(step, {k: v for k, v in values.items() if isinstance(v, int | float)})

    def close(self) -> None:
        """Flush and close the tracker."""
        raise NotImplementedError

    def on_step(self, metrics: Metrics, groups: list[Group]) -> None:
        values: Metrics = {}
        for key, value in metrics.items():
            if isinstance(value, list):
                values |= {f"{key}/{index}": each for index, each in enumerate(value)}
            elif key != "step":
                values[key if "/" in key else f"train/{key}"] = value
        self._send(metrics["step"], values)

    def on_evaluation(self, evaluation: Evaluation) -> None:
        values = {f"pass@{k}": evaluation.pass_at.get(k) for k in doublings(evaluation.samples)}
        values |= {name: getattr(evaluation, name) for name in ("majority", "reward", *FAILURES)}
        prefix = f"eval/{evaluation.dataset}"
        self._send(evaluation.step, {f"{prefix}/{k}": v for k, v in values.items()})


class TensorBoard(Tracker):
    """Writes TensorBoard event files into the run folder."""

    def __init__(self, config: TrainConfig, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(config.out / "tensorboard"), purge_step=step + 1)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def close(self) -> None:
        self.writer.close()


class WandB(Tracker):
    """Logs to Weights & Biases, whose environment variables set the project, name and mode."""

    def __init__(self, config: TrainConfig, step: int) -> None:
        import wandb

        if not (identity := config.out / "wandb-id.txt").exists():  # a resume reuses the id
            write_atomically(identity, secrets.token_hex(8))
        self.run: Any = wandb.init(
            id=identity.read_text(),
            name=os.environ.get("WANDB_NAME") or config.out.name,
            dir=config.out,
            config=plain_values(config),
            resume="allow",
            # Its metadata has the command line, and so any secret that was given as a flag.
            settings=wandb.Settings(x_disable_meta=True),
        )
        # W&B's own step counter cannot go back, which a resume from a checkpoint may need.
        self.run.define_metric("*", step_metric="step")
        self.table, self.log_groups = wandb.Table, config.log_groups

    def on_step(self, metrics: Metrics, groups: list[Group]) -> None:
        super().on_step(metrics, groups)
        step = metrics["step"]
        if self.log_groups and (step == 1 or step % COMPLETIONS_EVERY == 0):
            with console.tolerating(type(self).__name__):
                table = self._completions(step, groups[: self.log_groups])
                self.run.log({"step": step, "completions": table})

    def _completions(self, step: int, groups: list[Group]) -> Any:
        rows = []
        for group in groups:
            prompt = group.problem.prompt
            text = prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)
            rows += [
                [step, text, _shown(rollout), rollout.reward, rollout.verdict.outcome]
                for rollout in every_rollout([group])
            ]
        return self.table(columns=["step", "prompt", "completion", "reward", "verdict"], data=rows)

    def log(self, step: int, values: dict[str, float]) -> None:
        self.run.log({"step": step, **values})

    def close(self) -> None:
        self.run.finish()


def _shown(rollout: Rollout) -> str:
    return transcript(vars(rollout.episode)) if rollout.episode else rollout.text


TRACKERS = {"tensorboard": TensorBoard, "wandb": WandB}


def check_trackers(config: TrainConfig) -> None:
    """Raise InputError if the package of a requested tracker is not installed."""
    for name in config.trackers:
        if not find_spec(name):
            raise InputError(f"--trackers {name} needs its package: pip install {name}")


@contextmanager
def tracking(config: TrainConfig, step: int) -> Iterator[list[Tracker]]:
    """Open the run's trackers on the first rank, and close them on exit."""
    trackers: list[Tracker] = []
    for name in config.trackers if distributed.is_first() else ():
        with console.tolerating(name):
            trackers.append(TRACKERS[name](config, step))
    try:
        yield trackers
    finally:
        for tracker in trackers:
            with console.tolerating(type(tracker).__name__):
                tracker.close()

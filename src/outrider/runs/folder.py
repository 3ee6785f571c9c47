"""The run folder. docs/runs.md describes its files."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from outrider.config import SamplingConfig, TrainConfig
from outrider.errors import InputError
from outrider.measure.evaluation import Evaluation
from outrider.runs import storage
from outrider.settings import flag, flatten, plain_values, read_toml
from outrider.types import Group, Metrics

LOCK_FILE = ".lock"
METRICS, EVALS, ROLLOUTS = "metrics.jsonl", "evals.jsonl", "rollouts.jsonl"

ALWAYS_STORED = {"reward", "method", "token_budget", "cache_tokens", "log_groups"}
MAY_CHANGE_ON_RESUME = {
    *("out", "steps", "lr", "quiet", "log_groups", "eval_every"),
    *("checkpoint_every", "keep_checkpoints", "patience", "least_gain"),
    *("device", "precision", "fast_path", "token_budget", "cache_tokens", "concurrent_rollouts"),
}


@dataclass(frozen=True)
class Run:
    path: Path
    model: Path
    """Loads with `from_pretrained`."""
    metrics: list[Metrics]
    evaluations: list[Evaluation]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.model, self.adapter = path, path / "model", path / "adapter"
        self.config_file = path / storage.CONFIG_FILE

    @contextmanager
    def claimed(self, config: SamplingConfig) -> Iterator[None]:
        """Hold the folder for this process alone, if `config` has a right to it."""
        self._check(config)
        existed = self.path.exists()
        lock = FileLock(self.path / LOCK_FILE, timeout=0)
        try:
            lock.acquire()
        except Timeout as error:
            raise InputError(f"Another run is writing to {self.path}.") from error
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()
            if not existed and not self._contents():  # the run never began
                storage.remove_folder(self.path)

    def write_config(self, config: SamplingConfig) -> None:
        values = {"format_version": storage.FORMAT_VERSION, **plain_values(config)}
        in_memory = {}
        for key in ("data", "eval_data"):
            for number, source in enumerate(getattr(config, key, []), 1):
                if not isinstance(source, str):
                    file = self.path / "problems" / f"{key}-{number}" / "data.jsonl"
                    in_memory[file], source = source, str(file)
                values.setdefault(key, []).append(source)
        storage.write_whole(self.config_file, tomli_w.dumps(values))
        for file, rows in in_memory.items():
            storage.write_whole(file, storage.as_lines(rows))

    def rewind(self, step: int) -> None:
        """Forget what was logged after `step`; it is about to be done again."""
        for log in (self.path / name for name in (METRICS, EVALS, ROLLOUTS)):
            kept = (row for row in storage.read_rows(log) if row["step"] <= step)
            storage.write_whole(log, storage.as_lines(kept))

    def record_step(self, metrics: Metrics, groups: Sequence[Group]) -> None:
        rows = ({"step": metrics["step"], **_group_row(group)} for group in groups)
        storage.append_rows(self.path / ROLLOUTS, rows)
        storage.append_rows(self.path / METRICS, [metrics])

    def record_evaluation(
        self, evaluation: Evaluation, number: int, groups: Sequence[Group]
    ) -> None:
        name = f"samples/step-{evaluation.step:06d}-set-{number + 1}.jsonl"
        storage.write_whole(self.path / name, storage.as_lines(map(_group_row, groups)))
        storage.append_rows(self.path / EVALS, [{**asdict(evaluation), "samples_file": name}])

    def evaluations(self) -> list[Evaluation]:
        rows = storage.read_rows(self.path / EVALS)
        for row in rows:
            del row["samples_file"]
            row["pass_at"] = {int(k): value for k, value in row["pass_at"].items()}
        return [Evaluation(**row) for row in rows]

    def read(self) -> Run:
        metrics = storage.read_rows(self.path / METRICS)
        return Run(self.path, self.model, metrics, self.evaluations())

    def _contents(self) -> list[Path]:
        return [path for path in self.path.glob("*") if not path.name.startswith(".")]

    def _check(self, config: SamplingConfig) -> None:
        if not self._contents():
            return
        stored = flatten(read_toml(self.config_file)) if self.config_file.is_file() else {}
        # Neither a user's own config.toml nor an evaluation's lists every setting of a run.
        if not (isinstance(config, TrainConfig) and stored.keys() >= ALWAYS_STORED):
            raise InputError(f"{self.path} is not empty. Choose another --out.")
        if not config.resume:
            raise InputError(f"{self.path} holds a run. Add --resume, or choose another --out.")
        if self.model.exists() and not any(self.path.glob("checkpoints/step-*")):
            raise InputError(f"{self.path} holds a finished run, but no checkpoint to resume from.")
        given = flatten(plain_values(config))
        for values in stored, given:  # a reward's file may have moved
            values["reward"] = [reference.rpartition(":")[2] for reference in values["reward"]]
        compared = (stored.keys() | given.keys()) - {"data", "eval_data"}  # compared by content
        for key in sorted(compared - MAY_CHANGE_ON_RESUME):
            if stored.get(key) != given.get(key):
                raise InputError(
                    f"Cannot resume {self.path} with {flag(key)} {given.get(key)!r}: "
                    f"it was started with {stored.get(key)!r}."
                )


def _group_row(group: Group) -> dict[str, Any]:
    rollouts = [
        {
            "text": rollout.text,
            "tokens": len(rollout.tokens),
            "finished": rollout.finished,
            "reward": rollout.reward if math.isfinite(rollout.reward) else None,
            "verdict": rollout.verdict.outcome if math.isfinite(rollout.reward) else "unscored",
            "error_class": rollout.verdict.error_class,
        }
        for rollout in group.rollouts + group.unscored
    ]
    return {"prompt": group.problem.prompt, "answer": group.problem.answer, "rollouts": rollouts}

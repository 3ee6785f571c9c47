"""The run folder. docs/runs.md describes its files."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import Any

import tomli_w
from filelock import BaseFileLock, FileLock, Timeout
from safetensors import SafetensorError

from outrider import ranks
from outrider.config import EvalConfig, SamplingConfig, StrategiesConfig, TrainConfig
from outrider.errors import InputError
from outrider.measure.evaluation import Evaluation
from outrider.measure.history import History
from outrider.measure.verdict import Finding
from outrider.problems.sources import rows_in_memory
from outrider.runs import storage
from outrider.runs.samples import SampleFile, group_row
from outrider.settings import SOURCES, flag, flatten, plain_values
from outrider.types import Group, Metrics

LOCK_FILE, METHOD_LOGS = ".lock", "method"
METRICS, EVALS, ROLLOUTS = "metrics.jsonl", "evals.jsonl", "rollouts.jsonl"
CHANGES = "changes.jsonl"
REFERENCE_STEP = -1
"""The step under which a --reference is evaluated."""

MARKS = {
    TrainConfig: {"reward", "method", "token_budget", "cache_tokens", "log_groups"},
    EvalConfig: {"reward", "samples", "concurrent_requests", "split_by"},
    StrategiesConfig: {"reward", "discovery.trials", "split_by"},
}
MAY_CHANGE_ON_RESUME = {
    *("out", "steps", "lr", "quiet", "log_groups", "eval_every"),
    *("checkpoint_every", "keep_checkpoints", "patience", "least_gain", "stop_at"),
    *("device", "precision", "fast_path", "token_budget", "cache_tokens", "concurrent_rollouts"),
    *("trackers", "grading_workers", "code.python", "code.unsafe_no_isolation"),
    *("endpoint", "api_key_env", "concurrent_requests", "retries"),
    *(
        "total_tokens",
        "eval_every_tokens",
        "snapshot_every",
        "offload",
        "recompute",
        "rank_timeout",
    ),
    *("sampler", "vllm", "loss.sampler_cap"),
}


def _may_change(key: str) -> bool:
    return bool({key, key.partition(".")[0]} & MAY_CHANGE_ON_RESUME)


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
        self.best = path / "best"
        self.config_file = path / storage.CONFIG_FILE

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        if not (folder := cls(path)).config_file.is_file():
            advice = (
                f" Evaluate it first: outrider eval --responses {path} --out DIR" * path.is_file()
            )
            raise InputError(f"{path} is not the folder of a run or an evaluation.{advice}")
        folder.settings()  # which checks the format
        return folder

    def settings(self) -> dict[str, Any]:
        return storage.read_toml(self.config_file)

    @contextmanager
    def claimed(self, config: SamplingConfig) -> Iterator[None]:
        """Hold the folder for this process alone, if `config` has a right to it."""
        lock = FileLock(self.path / LOCK_FILE, timeout=0)
        existed = self._claim(config, lock)
        try:
            yield
        except (OSError, SafetensorError) as error:
            if not (cause := storage.lack_of_space(error)):
                raise
            raise InputError(
                f"Cannot write to {self.path}: {cause}. What was whole before is kept: make room, "
                f"and add --resume."
            ) from error
        finally:
            lock.release()
            never_began = not existed and self._contents() in ([], [self.config_file])
            if never_began and ranks.is_first():
                storage.remove_folder(self.path)

    @ranks.once
    def _claim(self, config: SamplingConfig, lock: BaseFileLock) -> bool:
        self.check(config)
        existed = self.path.exists()
        try:
            lock.acquire()
        except Timeout as error:
            raise InputError(f"Another run is writing to {self.path}.") from error
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
        return existed

    @ranks.once
    def record_changes(self, config: TrainConfig, step: int) -> list[str]:
        """What a resume changes, before the stored settings are replaced."""
        stored = flatten(self.settings()) if self.config_file.is_file() else {}
        given = flatten(plain_values(config))
        changed: list[dict[str, Any]] = [
            {"setting": key, "from": stored.get(key), "to": given.get(key)}
            for key in sorted(set(filter(_may_change, stored | given)) - {"out", "quiet"})
            if stored and stored.get(key) != given.get(key)
        ]
        if changed:
            rows = [{"step": step, **row} for row in changed]
            storage.write_rows(self.path / CHANGES, storage.read_rows(self.path / CHANGES) + rows)
        return [f"{flag(row['setting'])} {row['from']} → {row['to']}" for row in changed]

    @ranks.once
    def write_config(self, config: SamplingConfig) -> None:
        values = {"format_version": storage.FORMAT_VERSION, **plain_values(config)}
        in_memory = {}
        for key in SOURCES:
            for number, source in enumerate(getattr(config, key, []), 1):
                if not isinstance(source, str):
                    file = self.path / "problems" / f"{key}-{number}" / "data.jsonl"
                    trained = key == "data" and isinstance(config, TrainConfig)
                    in_memory[file] = rows_in_memory(source, "train" if trained else "test")
                    source = str(file)
                values.setdefault(key, []).append(source)
        storage.write_whole(self.config_file, tomli_w.dumps(values))
        for file, rows in in_memory.items():
            storage.write_rows(file, rows)

    @ranks.once
    def rewind(self, step: int) -> None:
        """Forget what was logged after `step`; it is about to be done again."""
        logs = (self.path / name for name in (METRICS, EVALS, ROLLOUTS))
        for log in (*logs, *self.path.glob(f"{METHOD_LOGS}/*.jsonl")):
            storage.write_rows(log, [row for row in storage.read_rows(log) if row["step"] <= step])
        kept = {evaluation.samples_file for evaluation in self.evaluations()}
        for path in self.path.glob("samples/step-*.jsonl"):
            if (name := f"samples/{path.name}") not in kept:
                SampleFile(self.path, name).discard()

    @ranks.once
    def record_step(self, metrics: Metrics, groups: Sequence[Group]) -> None:
        self.log(ROLLOUTS, metrics["step"], map(group_row, groups))
        storage.append_rows(self.path / METRICS, [metrics])

    @ranks.once
    def log(self, name: str, step: int, rows: Iterable[dict[str, Any]]) -> None:
        (self.path / name).parent.mkdir(exist_ok=True)
        storage.append_rows(self.path / name, ({"step": step, **row} for row in rows))

    def snapshot(self, step: int) -> Path:
        return self.path / "snapshots" / f"step-{step:06d}"

    def sample_file(self, step: int, number: int) -> SampleFile:
        name = "reference" if step == REFERENCE_STEP else f"step-{step:06d}"
        return SampleFile(self.path, f"samples/{name}-set-{number + 1}.jsonl")

    @ranks.once
    def record_evaluation(self, evaluation: Evaluation) -> None:
        """In place of any earlier one that had fewer samples."""
        rows = {row["samples_file"]: row for row in storage.read_rows(self.path / EVALS)}
        storage.write_rows(
            self.path / EVALS, (rows | {evaluation.samples_file: vars(evaluation)}).values()
        )

    @ranks.once
    def evaluations(self) -> list[Evaluation]:
        return list(map(Evaluation.from_row, storage.read_rows(self.path / EVALS)))

    def history(self) -> History:
        return History(self.evaluations(), self.path)

    @ranks.once
    def findings(self) -> dict[str, Finding]:
        return self.history().findings()

    @ranks.once
    def read(self) -> Run:
        metrics = storage.read_rows(self.path / METRICS)
        return Run(self.path, self.model, metrics, self.evaluations())

    def _contents(self) -> list[Path]:
        return [path for path in self.path.glob("*") if not path.name.startswith(".")]

    def check(self, config: SamplingConfig) -> None:
        if not self._contents():
            return
        stored = flatten(self.settings()) if self.config_file.is_file() else {}
        training = isinstance(config, TrainConfig)
        marks = next(keys for kind, keys in MARKS.items() if isinstance(config, kind))
        # Neither a user's own config.toml nor another command's lists all of these.
        if not stored.keys() >= marks or "responses" in stored:
            raise InputError(f"{self.path} is not empty. Choose another --out.")
        if training and not getattr(config, "resume", False):
            raise InputError(f"{self.path} holds a run. Add --resume, or choose another --out.")
        if self.model.exists() and not any(self.path.glob("checkpoints/step-*")):
            raise InputError(f"{self.path} holds a finished run, but no checkpoint to resume from.")
        given = flatten(plain_values(config))
        for values in stored, given:  # a reward's file may have moved
            values["reward"] = [reference.rpartition(":")[2] for reference in values["reward"]]
        compared = (stored.keys() | given.keys()) - {*SOURCES}  # they are compared by content
        for key in sorted(filterfalse(_may_change, compared)):
            adds_samples = isinstance(config, EvalConfig) and key.rpartition(".")[2] == "samples"
            if stored.get(key) != given.get(key) and not adds_samples:
                raise InputError(
                    f"Cannot resume {self.path} with {flag(key)} {given.get(key)!r}: "
                    f"it was started with {stored.get(key)!r}."
                )

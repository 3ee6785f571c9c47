"""The run folder. docs/runs.md describes its files."""

import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import tomli_w
from filelock import BaseFileLock, FileLock, Timeout
from safetensors import SafetensorError

from outrider import distributed, storage
from outrider.config.engine import RunConfig
from outrider.config.training import TrainConfig
from outrider.config.values import SOURCES, flatten
from outrider.data.sources import rows_in_memory
from outrider.errors import InputError
from outrider.evaluation.evaluation import Evaluation
from outrider.evaluation.history import History
from outrider.evaluation.samples import SampleFile, rollouts_row, without_verdicts
from outrider.rewards.verdicts import VerdictRule
from outrider.rollouts.metrics import BY_VERDICT
from outrider.runs.migrations import read_settings, upgraded_evaluation
from outrider.runs.paths import anchored
from outrider.runs.resuming import changed_settings, check_settings
from outrider.runs.run import Run
from outrider.runs.settings import plain_values
from outrider.types import Group, Metrics

LOCK_FILE, METHOD_LOGS = ".lock", "method"
METRICS, EVALS, ROLLOUTS = "metrics.jsonl", "evals.jsonl", "rollouts.jsonl"
CHANGES, VERDICTS = "changes.jsonl", "verdicts.json"
LOADED_MODELS = "loaded-models"
"""The folder for copies of the models that were passed in from Python."""
STEP_FILE = ".trained-steps"
"""The file in model/ that holds the step at which the model was saved."""
REFERENCE_STEP = -1
"""The step under which a --reference is evaluated."""


class RunFolder:
    """The output folder of a run, an evaluation or a repertoire.

    Methods marked `distributed.once` run on the first rank, and every rank must call them.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock_fd: int | None = None
        """A file descriptor of the lock file, while this process has claimed the folder."""

    @property
    def path(self) -> Path:
        """The folder's current path. A claimed folder is followed if it is renamed."""
        if self._lock_fd is not None and not _is_open_as(self._path / LOCK_FILE, self._lock_fd):
            for file in psutil.Process().open_files():
                if file.fd == self._lock_fd and _is_open_as(Path(file.path), self._lock_fd):
                    self._path = Path(file.path).parent
        return self._path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def model(self) -> Path:
        """The folder of the final model."""
        return self.path / "model"

    @property
    def adapter(self) -> Path:
        """The folder of the LoRA adapter."""
        return self.path / "adapter"

    @property
    def best(self) -> Path:
        """The folder where --keep-best saves the model with the highest pass@k."""
        return self.path / "best"

    @property
    def config_file(self) -> Path:
        """The path of the stored settings."""
        return self.path / storage.CONFIG_FILE

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        """Open the folder of an earlier run or evaluation, or raise InputError if it is neither."""
        if not (folder := cls(path)).config_file.is_file():
            advice = ""
            if path.is_file():
                advice = f" Evaluate it first: outrider eval --responses {path} --out DIR"
            raise InputError(f"{path} is not the folder of a run or an evaluation.{advice}")
        folder.settings()  # reading the settings checks the format version
        return folder

    def settings(self) -> dict[str, Any]:
        """Return the stored settings, migrated to the current format."""
        return read_settings(self.config_file)

    @contextmanager
    def claimed(self, config: RunConfig) -> Iterator[None]:
        """Lock the folder for this process, after checking that `config` may write to it.

        A full disk or a refused write becomes an InputError. A new folder is removed again if it
        gets nothing but the config.
        """
        lock = FileLock(self.path / LOCK_FILE, timeout=0)
        existed = self._claim(config, lock)
        try:
            yield
        except (OSError, SafetensorError) as error:
            if _is_refused_write(error, self.path):
                raise InputError(f"Cannot write to {self.path}: {error}.") from error
            if not (cause := storage.lack_of_space(error)):
                raise
            raise InputError(
                f"Cannot write to {self.path}: {cause}. What was whole before is kept: make room, "
                f"and add --resume."
            ) from error
        finally:
            never_began = not existed and self._contents() in ([], [self.config_file])
            if self._lock_fd is not None:
                os.close(self._lock_fd)
                self._lock_fd = None
            lock.release()
            if never_began and distributed.is_first():
                storage.remove_folder(self.path)

    @distributed.once
    def _claim(self, config: RunConfig, lock: BaseFileLock) -> bool:
        self.check(config)
        existed = self.path.exists()
        if existed and not os.access(self.path, os.W_OK):
            raise InputError(f"Cannot write to {self.path}: it is read-only.")
        try:
            lock.acquire()
            self._lock_fd = os.open(self.path / LOCK_FILE, os.O_RDONLY)
        except Timeout as error:
            raise InputError(f"Another run is writing to {self.path}.") from error
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
        return existed

    @distributed.once
    def changed_settings(self, config: TrainConfig) -> list[dict[str, Any]]:
        """Return the settings that a resume changes. Call this before `write_config`."""
        return changed_settings(self.settings(), config) if self.has_trained() else []

    @distributed.once
    def record_changes(self, step: int, changes: list[dict[str, Any]]) -> None:
        """Add the changes that a resume made at `step` to changes.jsonl."""
        if changes:
            rows = [{"step": step, **row} for row in changes]
            storage.write_rows(self.path / CHANGES, self.changes() + rows)

    def changes(self) -> list[dict[str, Any]]:
        """Return the rows of changes.jsonl."""
        return storage.read_rows(self.path / CHANGES, "step", "setting")

    @distributed.once
    def write_config(self, config: RunConfig) -> None:
        """Store the settings, and save in-memory datasets as files that the settings name."""
        values = {"format_version": storage.FORMAT_VERSION, **plain_values(config)}
        values["out"] = os.path.abspath(self.path)  # noqa: PTH100
        in_memory = {}
        for key in SOURCES:
            for number, source in enumerate(getattr(config, key, []), 1):
                if not isinstance(source, str):
                    file = self.path / "problems" / f"{key}-{number}" / "data.jsonl"
                    trained = key == "data" and isinstance(config, TrainConfig)
                    in_memory[file] = rows_in_memory(source, "train" if trained else "test")
                    source = os.path.abspath(file)  # noqa: PTH100
                values.setdefault(key, []).append(source)
        storage.write_atomically(self.config_file, tomli_w.dumps(anchored(values)))
        for file, rows in in_memory.items():
            storage.write_rows(file, rows)

    @distributed.once
    def rewind(self, step: int | None) -> None:
        """Delete what was logged after `step`, because those steps are about to be repeated.

        With None the run starts anew. The samples of its step-0 evaluations are kept, to be reused
        if they are still valid.
        """
        logs = (self.path / name for name in (METRICS, EVALS, ROLLOUTS))
        for log in (*logs, *self.path.glob(f"{METHOD_LOGS}/*.jsonl")):
            rows = storage.read_rows(log, "step")
            storage.write_rows(log, [r for r in rows if step is not None and r["step"] <= step])
        kept = {evaluation.samples_file for evaluation in self.evaluations()}
        for path in self.path.glob("samples/step-*.jsonl"):
            if (name := f"samples/{path.name}") not in kept and "step-000000-" not in name:
                SampleFile(self, name).discard()

    def keep_verdict_rule(self, rule: VerdictRule, grading: str) -> None:
        """Restore the rule's state from verdicts.json, and store it whenever it changes.

        `grading` is the rewards' fingerprint. A state that other rewards stored is ignored.
        """
        stored = distributed.once(self._read_if_there)(VERDICTS)
        if stored and stored["grading"] == grading:
            # A folder that holds only samples has them graded again, so a stored finding that
            # there are no verdicts need not be kept.
            rule.reopened = stored["absent"] and not self.has_trained()
            if not rule.reopened:
                rule.load_state_dict(stored)

        def store(withdrawn: bool) -> None:
            if withdrawn:
                self._withdraw_verdicts()
            state = {"grading": grading, **rule.state_dict()}
            if rule.graded and state != self._read_if_there(VERDICTS):
                storage.write_rows(self.path / VERDICTS, [state])

        rule.on_change.append(store)
        rule.settle()

    def _read_if_there(self, name: str) -> Any:
        return storage.read_json(self.path / name) if (self.path / name).exists() else None

    def _withdraw_verdicts(self) -> None:
        """Remove the verdicts from all stored results.

        They took a reward of 1 to mean correct, and the reward has since given values other than 0
        and 1.
        """
        changes = {METRICS: lambda row: row | dict.fromkeys(BY_VERDICT), ROLLOUTS: without_verdicts}
        for name, change in changes.items():
            if rows := storage.read_rows(self.path / name, "step"):
                storage.write_rows(self.path / name, map(change, rows))
        for evaluation in self.evaluations():
            file = SampleFile(self, evaluation.samples_file)
            if file.path.exists() and (keys := file.counts().keys):
                file.finish(keys, has_verdicts=False)
            self.record_evaluation(evaluation.without_verdicts())

    @distributed.once
    def record_step(self, metrics: Metrics, groups: Sequence[Group]) -> None:
        """Append a training step's rollouts and metrics to their logs."""
        rows = (
            rollouts_row(g.problem.prompt, g.problem.answer, g.rollouts + g.unscored)
            for g in groups
        )
        self.log(ROLLOUTS, metrics["step"], rows)
        storage.append_rows(self.path / METRICS, [metrics])

    @distributed.once
    def log(self, name: str, step: int, rows: Iterable[dict[str, Any]]) -> None:
        """Append rows, each marked with the step, to the JSON Lines file `name`."""
        (self.path / name).parent.mkdir(exist_ok=True)
        storage.append_rows(self.path / name, ({"step": step, **row} for row in rows))

    def snapshot(self, step: int) -> Path:
        """Return the folder for the model snapshot of a step."""
        return self.path / "snapshots" / f"step-{step:06d}"

    def sample_file(self, step: int, number: int) -> SampleFile:
        """Return the file of samples for a step and an evaluation set, numbered from 0."""
        name = "reference" if step == REFERENCE_STEP else f"step-{step:06d}"
        return SampleFile(self, f"samples/{name}-set-{number + 1}.jsonl")

    @distributed.once
    def record_evaluation(self, evaluation: Evaluation) -> None:
        """Store an evaluation, replacing any earlier one of the same file of samples."""
        by_file = {each.samples_file: each for each in (*self.evaluations(), evaluation)}
        storage.write_rows(self.path / EVALS, map(Evaluation.as_row, by_file.values()))

    @distributed.once
    def evaluations(self) -> list[Evaluation]:
        """Return the stored evaluations, migrated to the current format."""
        rows = storage.read_rows(self.path / EVALS, "step", "pass_at", "protocol", "samples_file")
        located = (upgraded_evaluation(row) | {"folder": self.path.absolute()} for row in rows)
        return list(map(Evaluation.from_row, located))

    @distributed.once
    def metrics(self) -> list[Metrics]:
        """Return the metrics of every logged step."""
        return storage.read_rows(self.path / METRICS, "step", "seconds", "generated_tokens")

    @distributed.once
    def has_trained(self) -> bool:
        """Return whether the folder holds a model, a checkpoint or any step's metrics."""
        saved = self.model.exists() or any(self.path.glob("checkpoints/*step-*"))
        return saved or bool(self.metrics())

    @distributed.once
    def has_model_of(self, checkpoint: Path, step: int) -> bool:
        """Return whether model/ holds the weights of `checkpoint`, which was saved at `step`."""
        if (self.model / STEP_FILE).is_file():
            return (self.model / STEP_FILE).read_text() == str(step)
        # Format version 1 had no step file. It wrote the model just after its last checkpoint.
        return self.model.exists() and self.model.stat().st_mtime > checkpoint.stat().st_mtime - 2

    def history(self) -> History:
        """Return the stored evaluations as a `History`."""
        return History(self.evaluations(), self.path)

    @distributed.once
    def read(self) -> Run:
        """Return the run's results."""
        return Run(self.path, self.model, self.metrics(), self.evaluations())

    def _contents(self) -> list[Path]:
        paths = (path for path in self.path.glob("*") if not path.name.startswith("."))
        return [path for path in paths if path.name != LOADED_MODELS]

    def check(self, config: RunConfig) -> None:
        """Raise InputError unless `config` may start in this folder or continue its work."""
        if not self._contents():
            return
        stored = self.settings() if self.config_file.is_file() else {}
        training = isinstance(config, TrainConfig)
        # Only a config.toml that this command wrote has all the keys in `config.marks`.
        if not flatten(stored).keys() >= config.marks or "responses" in stored:
            raise InputError(f"{self.path} is not empty. Choose another --out.")
        if training and not self.has_trained():  # so there is nothing to lose
            return
        if training and not getattr(config, "resume", False):
            raise InputError(f"{self.path} holds a run. Add --resume, or choose another --out.")
        if self.model.exists() and not any(self.path.glob("checkpoints/step-*")):
            raise InputError(f"{self.path} holds a finished run, but no checkpoint to resume from.")
        check_settings(self.path, stored, config)


def _is_open_as(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False


def _is_refused_write(error: BaseException, folder: Path) -> bool:
    refused = getattr(error, "errno", None) in (errno.EACCES, errno.EPERM, errno.EROFS)
    file = Path(str(getattr(error, "filename", "")))
    return refused and file.absolute().is_relative_to(folder.absolute())

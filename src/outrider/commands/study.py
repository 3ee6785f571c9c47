"""`outrider study`."""

import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from filelock import FileLock, Timeout

from outrider.config.commands import StudyConfig
from outrider.config.secrets import split_secrets
from outrider.config.values import Values
from outrider.errors import InputError
from outrider.storage import FORMAT_VERSION, read_toml, write_atomically
from outrider.study.jobs import Job
from outrider.study.page import write_study
from outrider.study.plan import Design, Entry, read_plan
from outrider.study.results import (
    read_learning_curve,
    search_score,
    standing,
    summary,
    target_pass_at_1,
)
from outrider.study.runner import JobRunner
from outrider.training.interrupts import Interrupts

STUDY_FILE, SUMMARY_FILE = "study.toml", "summary.json"
BEGUN_FILE = "begun-in-format"


def run_study(config: StudyConfig) -> list[dict[str, Any]]:
    """Run or continue a study, write its report, and return the rows of summary.json."""
    (path,), out = config.study, config.out
    design, entries = read_plan(path)
    if any(out.glob("[!.]*")) and not (out / STUDY_FILE).is_file():
        raise InputError(f"{out} is not empty. Choose another --out.")
    try:
        with FileLock(out / ".lock", timeout=0), Interrupts():
            in_format_1 = _store_design(path, out)
            with closing(JobRunner(out, config.workers)) as runner:
                rows = [
                    {"task": task, "format_version": FORMAT_VERSION} | row
                    for task in design.tasks
                    for row in _TaskComparison(design, task, entries, runner, in_format_1).rows()
                ]
            write_atomically(out / SUMMARY_FILE, json.dumps(rows))
            write_study(rows, out)
    except Timeout as error:
        raise InputError(f"Another study is writing to {out}.") from error
    if failed := [f"{row['method']} {row['failure']}" for row in rows if "failure" in row]:
        raise InputError(f"Run it again to retry what is missing. {failed[0]}")
    return rows


def _store_design(path: Path, out: Path) -> bool:
    """Copy the study's file, without secrets, and say if it was begun in format version 1.

    That version did not record itself, so a study's file without a recorded version implies it.
    """
    if not (out / BEGUN_FILE).exists():
        write_atomically(
            out / BEGUN_FILE, str(1 if (out / STUDY_FILE).exists() else FORMAT_VERSION)
        )
    public, secret = split_secrets(read_toml(path))
    text = tomli_w.dumps(public) if secret else path.read_text(encoding="utf-8-sig")
    write_atomically(out / STUDY_FILE, text)
    return (out / BEGUN_FILE).read_text() == "1"


class _TaskComparison:
    """Compares the methods on one task.

    A method whose run fails is dropped. A failure of the baseline ends the study.
    """

    def __init__(
        self, design: Design, task: str, entries: list[Entry], runner: JobRunner, in_format_1: bool
    ) -> None:
        self.entries = {entry.method: entry for entry in entries if entry.task == task}
        self.baseline, self.share = self.entries[design.baseline], design.level
        self.runner, self.out, self.in_format_1 = runner, runner.out, in_format_1
        self.failures: dict[str, str] = {}

    def rows(self) -> Iterator[dict[str, Any]]:
        """Run the search and then every seed, and yield the task's rows of summary.json."""
        target = self._target_on_validation()
        chosen = self._search(target)
        finals = self._run(
            {
                method: entry.finals(self.out, chosen[method], target, entry is self.baseline)
                for method, entry in self.entries.items()
                if method not in self.failures
            }
        )
        if target is None:  # Without validation problems, the baseline's weakest seed sets it.
            target = min(self._target_of([job]) for job in finals[self.baseline.method])
        outcomes = {
            method: [job.outcome(target) for job in jobs] for method, jobs in finals.items()
        }
        base = [outcome.start for outcome in outcomes[self.baseline.method]]
        yield {"method": "base"} | summary(base)
        for method, each in outcomes.items():
            entry = self.entries[method]
            budget, amount = entry.budget
            marks = np.linspace(0, amount, entry.evaluations + 1).tolist()
            labels = {"method": method, "chosen": chosen[method], "level": target}
            labels |= {"at_edge": entry.edges(chosen[method]), "baseline": self.baseline.method}
            rivals = {name: theirs for name, theirs in outcomes.items() if name != method}
            yield labels | standing(each, base, rivals, marks, budget)
        for method, why in self.failures.items():
            yield {"method": method, "seeds": 0, "pass_at": {}, "failure": why}

    def _target_on_validation(self) -> float | None:
        if not self.baseline.validation:
            return None
        jobs = self.baseline.trials(self.out, None)
        self._run({self.baseline.method: jobs})
        return self._target_of(jobs)

    def _search(self, target: float | None) -> dict[str, Values]:
        chosen = {method: entry.choices[0] for method, entry in self.entries.items()}
        searching = [entry for entry in self.entries.values() if len(entry.choices) > 1]
        if target is not None:
            trials = self._run(
                {entry.method: entry.trials(self.out, target) for entry in searching}
            )
            for method, jobs in trials.items():
                scores = [search_score(job.outcome(target)) for job in jobs]
                chosen[method] = self.entries[method].choices[scores.index(max(scores))]
        return chosen

    def _target_of(self, jobs: list[Job]) -> float:
        return target_pass_at_1([read_learning_curve(job.path) for job in jobs], self.share)

    def _run(self, jobs: dict[str, list[Job]]) -> dict[str, list[Job]]:
        """Run each method's jobs, and return the jobs of the methods that succeeded."""
        flat = [job for each in jobs.values() for job in each]
        for job in flat:
            job.in_format_1 = self.in_format_1
        failed = self.runner.run(flat)
        for method, each in jobs.items():
            if why := next(filter(None, map(failed.get, each)), None):
                self.failures[method] = why
        if why := self.failures.get(self.baseline.method):
            raise InputError(f"The baseline {self.baseline.method} {why}")
        return {method: each for method, each in jobs.items() if method not in self.failures}

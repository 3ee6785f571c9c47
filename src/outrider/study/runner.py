"""Running a study's jobs in parallel."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from outrider.study.inputs import StudyInputs
from outrider.study.jobs import Command, Job
from outrider.workers import WorkerPool

logger = logging.getLogger(__name__)


class JobRunner:
    """Runs jobs on a pool of workers: by default one per GPU, or one per core without GPUs."""

    def __init__(self, out: Path, count: int | None) -> None:
        self.out, self.inputs, environments = out, StudyInputs(), list(_environments(count))
        self.pool = WorkerPool([sys.executable, "-m", "outrider.cli.study_worker"], environments)
        self.threads = ThreadPoolExecutor(len(environments))

    def run(self, jobs: Sequence[Job]) -> dict[Job, str]:
        """Run the unfinished jobs, and return the reason for each failure.

        A job that fails does not stop the others.
        """
        for job in jobs:
            job.write_settings(self.inputs)
        waiting = [job for job in jobs if any(job.commands())]
        failures: dict[Job, str] = {}
        results = zip(waiting, self.threads.map(self._complete, waiting), strict=True)
        for done, (job, failure) in enumerate(results, 1):
            name = job.path.relative_to(self.out)
            logger.info(f"{done}/{len(waiting)}  {name}  {failure or 'done'}")
            if failure:
                failures[job] = failure
        return failures

    def succeeds(self, command: Command, log: Path) -> bool:
        """Run one command on a worker, append its output to `log`, and say if it succeeded."""
        log.touch()
        return self.pool.ask([str(log), *command]).result() == 0

    def close(self) -> None:
        """Interrupt every run. Each saves its last complete step."""
        self.threads.shutdown(wait=False, cancel_futures=True)
        self.pool.close(interrupt=True)
        self.threads.shutdown()

    def _complete(self, job: Job) -> str | None:
        log = job.beside("log")
        if all(self.succeeds(command, log) for command in job.commands()):
            return None
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"failed: {last_line:.300} (see {log})"


def _environments(count: int | None) -> Iterator[dict[str, str]]:
    gpus, cores = _gpus(), os.cpu_count() or 1
    count = count or len(gpus) or cores
    for number in range(count):
        environment = {"OMP_NUM_THREADS": str(max(1, cores // count)), **os.environ}
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = gpus[number % len(gpus)]
        yield environment


def _gpus() -> list[str]:
    import torch

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    return visible.split(",")[:count] if visible else list(map(str, range(count)))

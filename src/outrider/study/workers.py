"""Runs side by side."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

from outrider.console import Display
from outrider.study.inputs import StudyInputs
from outrider.study.jobs import Command, Job


class Worker:
    """The near end of worker.py, which starts when it is first needed."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment, self.stopped = environment, False
        self.process: subprocess.Popen[str] | None = None

    def succeeds(self, command: Command, log: Path) -> bool:
        log.touch()
        if self.stopped:
            return False
        if not self.process or self.process.poll() is not None:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "outrider.cli.study_worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=self.environment,
                text=True,
            )
        assert self.process.stdin
        assert self.process.stdout
        print(json.dumps([str(log), *command]), file=self.process.stdin, flush=True)
        return self.process.stdout.readline() == "0\n"

    def stop(self) -> None:
        self.stopped = True
        if self.process:
            self.process.terminate()


class Workers:
    """One for each GPU, or else for each core. A run resumes where it was stopped."""

    def __init__(self, out: Path, count: int | None, display: Display) -> None:
        self.out, self.display, self.inputs = out, display, StudyInputs()
        self.all = list(map(Worker, _environments(count)))
        self.threads, self.idle = ThreadPoolExecutor(len(self.all)), SimpleQueue[Worker]()
        for worker in self.all:
            self.idle.put(worker)

    def run(self, jobs: Sequence[Job]) -> dict[Job, str]:
        """Why each one failed that did. The others go on without it."""
        for job in jobs:
            job.write_settings(self.inputs)
        waiting = [job for job in jobs if any(job.commands())]
        failures: dict[Job, str] = {}
        results = zip(waiting, self.threads.map(self._complete, waiting), strict=True)
        for done, (job, failure) in enumerate(results, 1):
            name = job.path.relative_to(self.out)
            self.display.say(f"{done}/{len(waiting)}  {name}  {failure or 'done'}")
            failures |= {job: failure} if failure else {}
        return failures

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        for worker in self.all:
            worker.stop()
        self.threads.shutdown()
        for process in filter(None, (worker.process for worker in self.all)):
            process.communicate()

    def _complete(self, job: Job) -> str | None:
        log = job.beside("log")
        with self._borrowed() as worker:
            if all(worker.succeeds(command, log) for command in job.commands()):
                return None
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"failed: {last_line:.300} (see {log})"

    @contextmanager
    def _borrowed(self) -> Iterator[Worker]:
        worker = self.idle.get()
        try:
            yield worker
        finally:
            self.idle.put(worker)


def _environments(count: int | None) -> Iterator[dict[str, str]]:
    gpus, cores = _gpus(), os.cpu_count() or 1
    count = count or len(gpus) or cores
    for number in range(count):
        place = {"OMP_NUM_THREADS": str(max(1, cores // count)), **os.environ}
        yield place | ({"CUDA_VISIBLE_DEVICES": gpus[number % len(gpus)]} if gpus else {})


def _gpus() -> list[str]:
    import torch

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    return visible.split(",")[:count] if visible else list(map(str, range(count)))

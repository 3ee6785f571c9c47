"""A pool of worker processes, which read a request as a line of JSON and answer with another.

They are plain subprocesses, since multiprocessing would rerun a script that has no main guard.
"""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue
from typing import Any

MOST_WORKERS = 16


class WorkerFailed(RuntimeError):
    """A worker did not start. The message is what it said in place of "ready", if anything."""


class Worker:
    """One subprocess, which starts when it is first asked, and again after it has died."""

    def __init__(self, command: list[str], environment: Mapping[str, str]) -> None:
        self.command, self.environment = command, environment
        self.process: Any = None

    def ask(self, question: str) -> str:
        """Return the worker's answer, or an empty string if it died."""
        if not self.process:
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=self.environment,
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
            if (greeting := self.process.stdout.readline().strip()) != "ready":
                self.stop()
                raise WorkerFailed(greeting)
        with contextlib.suppress(BrokenPipeError):
            print(question, file=self.process.stdin, flush=True)
        return self.process.stdout.readline()

    def stop(self) -> int | None:
        """Let the process end, and return its exit status."""
        process, self.process = self.process, None
        if not process:
            return None
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()
        process.stdout.close()
        return process.wait()


class WorkerPool:
    """Workers that all run `command`, one for each of the `environments`."""

    def __init__(self, command: list[str], environments: Sequence[Mapping[str, str]]) -> None:
        self.workers = [Worker(command, environment) for environment in environments]
        self.threads = ThreadPoolExecutor(len(self.workers))
        self.idle: LifoQueue[Worker] = LifoQueue()  # LIFO, so that only needed workers start
        for worker in reversed(self.workers):
            self.idle.put(worker)
        self.closed = False

    def ask(self, question: Any) -> Future[Any]:
        """Queue a question. The result is None if it used up its worker's time or memory."""
        return self.threads.submit(self._ask, json.dumps(question))

    def close(self, interrupt: bool = False) -> None:
        """Drop the waiting questions, and stop the workers; with `interrupt`, by SIGTERM."""
        self.closed = True
        self.threads.shutdown(wait=False, cancel_futures=True)
        for worker in self.workers:
            if interrupt and (process := worker.process):
                process.terminate()
        self.threads.shutdown()
        for worker in self.workers:
            worker.stop()

    def _ask(self, question: str) -> Any:
        worker = self.idle.get()
        try:
            while not self.closed:
                fresh = not worker.process
                if answer := worker.ask(question):
                    return json.loads(answer)
                # An old worker that died of something else says nothing about this question.
                if worker.stop() == -signal.SIGPROF or fresh:
                    break
            return None
        finally:
            self.idle.put(worker)


def worker_count(wanted: int | None) -> int:
    """Return the number of grading workers: `wanted`, or else one per core up to a limit."""
    return wanted or min(os.cpu_count() or 1, MOST_WORKERS)

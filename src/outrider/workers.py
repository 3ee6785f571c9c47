"""Workers for jobs that may never end: a JSON line in, a JSON line out.

They are plain subprocesses: multiprocessing would re-run a user's script that has no main guard.
"""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any

MOST_WORKERS = 16


class WorkerFailed(RuntimeError):
    """A worker did not start. The message is what it said in place of "ready", if anything."""


class Worker:
    def __init__(self, command: list[str], environment: Mapping[str, str]) -> None:
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
            start_new_session=True,  # Ctrl-C is the trainer's to handle
        )
        assert self.process.stdin and self.process.stdout
        self.requests, self.replies = self.process.stdin, self.process.stdout
        if (greeting := self.replies.readline().strip()) != "ready":
            self.stop()
            raise WorkerFailed(greeting)

    def ask(self, question: str) -> str:
        """The reply, or nothing if the worker died."""
        with contextlib.suppress(BrokenPipeError):
            print(question, file=self.requests, flush=True)
        return self.replies.readline()

    def stop(self) -> int:
        with contextlib.suppress(BrokenPipeError):
            self.requests.close()
        self.replies.close()
        return self.process.wait()


class WorkerPool:
    def __init__(
        self, command: list[str], environment: Mapping[str, str], workers: int | None = None
    ) -> None:
        self.command, self.environment = command, environment
        self.threads = ThreadPoolExecutor(workers or min(os.cpu_count() or 1, MOST_WORKERS))
        self.idle: SimpleQueue[Worker] = SimpleQueue()

    def ask(self, question: Any) -> Future[Any]:
        """The result is None if the job used up its worker's time or memory."""
        return self.threads.submit(self._ask, question)

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)
        while not self.idle.empty():
            self.idle.get().stop()

    def _ask(self, question: Any) -> Any:
        try:
            worker, fresh = self.idle.get_nowait(), False
        except Empty:
            worker, fresh = Worker(self.command, self.environment), True
        if reply := worker.ask(json.dumps(question)):
            self.idle.put(worker)
            return json.loads(reply)
        # A worker that died of something else says nothing about this job.
        out_of_time = worker.stop() == -signal.SIGPROF
        return None if out_of_time or fresh else self._ask(question)

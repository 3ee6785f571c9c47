"""Workers for comparisons that may never end.

They are plain subprocesses: multiprocessing would re-run a user's script that has no main guard.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue

MOST_WORKERS = 8
Reply = tuple[bool, str | None] | None
"""Whether the two are equal, and the answer's error class; None if time or memory ran out."""


class Worker:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "outrider.verifiers.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is the trainer's to handle
        )
        assert self.process.stdin and self.process.stdout
        self.requests, self.replies = self.process.stdin, self.process.stdout
        if not self.replies.readline():
            raise RuntimeError("The math verifier's worker did not start; its error is above.")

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
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.threads = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_WORKERS))
        self.idle: SimpleQueue[Worker] = SimpleQueue()

    def compare(self, reference: str, answer: str) -> Future[Reply]:
        return self.threads.submit(self._compare, json.dumps([reference, answer, self.seconds]))

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)
        while not self.idle.empty():
            self.idle.get().stop()

    def _compare(self, question: str) -> Reply:
        try:
            worker, fresh = self.idle.get_nowait(), False
        except Empty:
            worker, fresh = Worker(), True
        if reply := worker.ask(question):
            self.idle.put(worker)
            return json.loads(reply)
        # A worker that died of something else says nothing about this answer.
        out_of_time = worker.stop() == -signal.SIGPROF
        return None if out_of_time or fresh else self._compare(question)

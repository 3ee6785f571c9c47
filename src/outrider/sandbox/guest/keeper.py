"""The fork server. It starts one candidate at a time, holds it to its limits, and ends it."""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from .candidate import Candidate
from .confinement import Confinement, lower_limit

POLL_SECONDS = 0.02
MOST_THREADS, MOST_OPEN_FILES, MOST_FILES = 64, 64, 1000
CHANNEL = 3
MESSAGE_BYTES = 1 << 16


class Keeper:
    def __init__(self, judge: socket.socket, scratch: Path, confinement: Confinement | None):
        self.judge, self.scratch, self.confinement = judge, scratch, confinement
        self.judge_pid = os.getppid()
        self.null = os.open(os.devnull, os.O_RDWR)
        for stream in 0, 1:
            os.dup2(self.null, stream)

    def serve(self) -> None:
        try:
            while request := self.judge.recv(MESSAGE_BYTES):
                self._keep(**json.loads(request))
        finally:
            _remove([self.scratch])

    def _keep(self, prelude: str, streams: bool, seconds: float, memory: int, output: int) -> None:
        namespace, mapped = _prepared(prelude)
        theirs, ours = (end.detach() for end in socket.socketpair())
        files = [self._nameless_file() for _ in range(2 * streams)]
        pid = os.fork()
        if not pid:
            try:
                self._become_candidate(ours, files, mapped + memory, output)
                Candidate(CHANNEL, namespace).serve()
            finally:
                os._exit(0)
        try:
            socket.send_fds(self.judge, [b"."], [theirs, *files])
            for descriptor in theirs, ours, *files:
                os.close(descriptor)
            breach = self._watch(pid, seconds, output)
        finally:
            os.kill(pid, signal.SIGKILL)
            _, status, usage = os.wait4(pid, 0)
        _remove(list(self.scratch.iterdir()))
        if usage.ru_utime + usage.ru_stime > seconds:
            breach = breach or "timed out"
        if os.WIFSIGNALED(status) and os.WTERMSIG(status) != signal.SIGKILL:
            breach = breach or "crashed"
        if self.judge.recv(1):
            self.judge.sendall(json.dumps(breach).encode())

    def _nameless_file(self) -> int:
        with tempfile.TemporaryFile(dir=self.scratch) as file:
            return os.dup(file.fileno())

    def _become_candidate(self, channel: int, files: list[int], memory: int, output: int) -> None:
        if self.confinement:
            self.confinement.die_with_parent()
            self.confinement.enter()
        for number, descriptor in enumerate([*(files or [0, 1]), self.null, channel]):
            os.dup2(descriptor, number)
        os.closerange(CHANNEL + 1, 256)
        limits = {resource.RLIMIT_FSIZE: output, resource.RLIMIT_NOFILE: MOST_OPEN_FILES}
        if sys.platform == "linux":
            limits[resource.RLIMIT_AS] = memory
        for kind, limit in limits.items():
            lower_limit(kind, limit)

    def _watch(self, pid: int, seconds: float, output: int) -> str | None:
        """Until the judge has seen enough, or a limit is broken."""
        used = idle = 0.0
        while not select.select([self.judge], [], [], POLL_SECONDS)[0]:
            before, (waiting, used, threads) = used, _state(pid)
            # Waiting for a busy machine, or for the judge, is not the candidate's fault.
            idle += POLL_SECONDS * (waiting and used == before and _state(self.judge_pid)[0])
            if used + idle > seconds:
                return "timed out"
            if threads > MOST_THREADS:
                return "too many threads"
            if self._overfull(output):
                return "too much output"
        return None

    def _overfull(self, output: int) -> bool:
        size = 0
        with contextlib.suppress(OSError, RecursionError):  # it changes while we look
            for count, path in enumerate(self.scratch.rglob("*")):
                size += path.stat().st_size
                if size > output or count > MOST_FILES:
                    return True
        return False


@functools.cache
def _prepared(prelude: str) -> tuple[dict[str, Any], int]:
    """Trusted imports, made once for all candidates, and the address space that is in use then."""
    namespace: dict[str, Any] = {}
    exec(prelude, namespace)
    gc.freeze()  # else a candidate's first collection would copy every page
    if sys.platform != "linux":
        return namespace, 0
    return namespace, int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def _state(pid: int) -> tuple[bool, float, int]:
    """Whether a process is waiting, its CPU seconds, and its threads."""
    if sys.platform != "linux":
        return True, 0, 1  # so the limit is on the clock's time
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    ticks = int(fields[11]) + int(fields[12])
    return fields[0] != "R", ticks / os.sysconf("SC_CLK_TCK"), int(fields[17])


def _remove(paths: list[Path]) -> None:
    # Unlike shutil.rmtree, rm copes with any depth.
    for start in range(0, len(paths), MOST_FILES):
        subprocess.run(["rm", "-rf", "--", *paths[start : start + MOST_FILES]], check=True)

"""The fork server. It starts one candidate at a time, enforces its limits, and kills it."""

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


class ForkServer:
    """Forks a confined candidate process for each of the judge's requests."""

    def __init__(self, judge: socket.socket, scratch: Path, confinement: Confinement | None):
        self.judge, self.scratch, self.confinement = judge, scratch, confinement
        self.judge_pid = os.getppid()
        self.null = os.open(os.devnull, os.O_RDWR)
        for stream in 0, 1:
            os.dup2(self.null, stream)

    def serve(self) -> None:
        """Handle requests until the judge disconnects, and then remove the scratch folder."""
        try:
            while request := self.judge.recv(MESSAGE_BYTES):
                self._run_candidate(**json.loads(request))
        finally:
            _remove([self.scratch])

    def _run_candidate(
        self, prelude: str, streams: bool, seconds: float, memory: int, output: int
    ) -> None:
        """Fork a candidate, send its socket to the judge, and report any limit that it broke."""
        namespace, mapped = _run_prelude(prelude)
        theirs, ours = (end.detach() for end in socket.socketpair())
        files = [self._anonymous_file(), self._anonymous_file()] if streams else []  # stdin, stdout
        pid = os.fork()
        if not pid:
            try:
                self._become_candidate(ours, files, mapped + memory, output)
                Candidate(CHANNEL, namespace, memory).serve()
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

    def _anonymous_file(self) -> int:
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
        """Wait until the judge is done, or return the limit that the candidate has broken."""
        used = idle = 0.0
        while not select.select([self.judge], [], [], POLL_SECONDS)[0]:
            before = used
            waiting, used, threads = _state(pid)
            # Waiting for a busy machine, or for the judge, is not the candidate's fault.
            if waiting and used == before and _state(self.judge_pid)[0]:
                idle += POLL_SECONDS
            if used + idle > seconds:
                return "timed out"
            if threads > MOST_THREADS:
                return "too many threads"
            if self._scratch_too_full(output):
                return "too much output"
        return None

    def _scratch_too_full(self, output: int) -> bool:
        size = 0
        with contextlib.suppress(OSError, RecursionError):  # the candidate may be changing it
            for count, path in enumerate(self.scratch.rglob("*")):
                size += path.stat().st_size
                if size > output or count > MOST_FILES:
                    return True
        return False


@functools.cache
def _run_prelude(prelude: str) -> tuple[dict[str, Any], int]:
    """Run trusted imports once for all candidates. Return their names and the bytes now mapped."""
    namespace: dict[str, Any] = {}
    exec(prelude, namespace)
    gc.freeze()  # otherwise a candidate's first collection would copy every page
    if sys.platform != "linux":
        return namespace, 0
    return namespace, int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def _state(pid: int) -> tuple[bool, float, int]:
    """Return whether a process is waiting, its CPU seconds, and its number of threads."""
    if sys.platform != "linux":
        return True, 0, 1  # without /proc, the limit is on wall-clock time
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    ticks = int(fields[11]) + int(fields[12])
    return fields[0] != "R", ticks / os.sysconf("SC_CLK_TCK"), int(fields[17])


def _remove(paths: list[Path]) -> None:
    # Unlike shutil.rmtree, rm copes with any depth.
    for start in range(0, len(paths), MOST_FILES):
        subprocess.run(["rm", "-rf", "--", *paths[start : start + MOST_FILES]], check=True)

"""The entry point of a sandbox worker, which reads jobs and writes results as lines of JSON."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path

from .candidate import THREAD_STACK_BYTES
from .confinement import Confinement, libraries, lower_limit
from .fork_server import ForkServer
from .judge import Judge

JUDGE_MEMORY_BYTES = 4 << 30
RECURSION_LIMIT = 3000


def main(temporary: str, seccomp_filter: str) -> None:
    """Fork the fork server, and then serve jobs as the judge until stdin closes.

    `seccomp_filter` is a BPF program in hex. If it is empty, nothing is confined.
    """
    # PyTorch's threads wait for each other, so taking a core from one of them stalls them all.
    os.nice(19)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setrecursionlimit(RECURSION_LIMIT)
    threading.stack_size(THREAD_STACK_BYTES)
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    sys.dont_write_bytecode = True
    sys.argv[:] = ["solution.py"]
    readable = libraries()
    sys.path[:] = [p for p in sys.path if p and any(map(Path(p).is_relative_to, readable))]
    scratch = Path(tempfile.mkdtemp(prefix="outrider-", dir=temporary))
    os.chdir(scratch)
    os.umask(0o077)
    os.environ["HOME"] = os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
    try:
        confinement = (
            Confinement(scratch, bytes.fromhex(seccomp_filter)) if seccomp_filter else None
        )
    except OSError as error:
        scratch.rmdir()
        print(f"the kernel offers no Landlock ({error.strerror})", flush=True)
        return

    to_fork_server, to_judge = socket.socketpair()
    if not os.fork():
        to_fork_server.close()
        with contextlib.suppress(ConnectionError, FileNotFoundError):  # the judge has died
            ForkServer(to_judge, scratch, confinement).serve()
        os._exit(0)
    to_judge.close()
    _judge(to_fork_server, confinement)
    to_fork_server.close()
    os.wait()


def _judge(fork_server: socket.socket, confinement: Confinement | None) -> None:
    # Tests come from a data set, so they are confined too, and kept away from the worker's pipes.
    jobs, results = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    null = os.open(os.devnull, os.O_RDWR)
    for stream in 0, 1:
        os.dup2(null, stream)
    if confinement:
        lower_limit(resource.RLIMIT_DATA, JUDGE_MEMORY_BYTES)
        confinement.enter()
    print("ready", file=results, flush=True)
    for line in jobs:
        kind, limits, prelude, job = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, limits["seconds"] + 1)
        with contextlib.redirect_stderr(sys.stdout):
            result = getattr(Judge(fork_server, limits, prelude), kind)(**job)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), file=results, flush=True)

"""A worker: a job as a JSON line in, its result as a JSON line out."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import signal
import socket
import sys
import tempfile
from pathlib import Path

from .confinement import Confinement, libraries, lower_limit
from .judge import Judge
from .keeper import Keeper

JUDGE_MEMORY_BYTES = 4 << 30
RECURSION_LIMIT = 3000


def main(temporary: str, seccomp_filter: str) -> None:
    # PyTorch's threads wait for each other, so taking a core from one of them stalls them all.
    os.nice(19)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setrecursionlimit(RECURSION_LIMIT)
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

    to_keeper, to_judge = socket.socketpair()
    if not os.fork():
        to_keeper.close()
        with contextlib.suppress(ConnectionError, FileNotFoundError):  # the judge has died
            Keeper(to_judge, scratch, confinement).serve()
        os._exit(0)
    to_judge.close()
    _judge(to_keeper, confinement)
    to_keeper.close()
    os.wait()


def _judge(keeper: socket.socket, confinement: Confinement | None) -> None:
    # Tests come with a data set, so they are confined too, and kept off the worker's own lines.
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
            result = getattr(Judge(keeper, limits, prelude), kind)(**job)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), file=results, flush=True)

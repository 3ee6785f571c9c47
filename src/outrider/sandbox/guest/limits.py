"""Telling which of the sandbox's limits an exception is due to."""

from __future__ import annotations

import errno
import traceback

MEMORY, PROCESSES, OPEN_FILES = "out of memory", "too many processes", "too many open files"
OUTPUT, ISOLATION = "too much output", "not permitted"
LIMITS = (MEMORY, PROCESSES, OPEN_FILES, OUTPUT, ISOLATION)
BY_NUMBER = {errno.ENOMEM: MEMORY, errno.EMFILE: OPEN_FILES, errno.EFBIG: OUTPUT}
STARTERS = {"multiprocessing", "subprocess"}
STARTING_CALLS = {"fork", "forkpty", "posix_spawn", "posix_spawnp"}


def limit_behind(error: BaseException) -> str | None:
    """Return the limit that caused an exception, or None if the code would raise it anywhere."""
    if getattr(error, "remote", False):
        return getattr(error, "limit", None)
    # A thread's stack counts as memory.
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and "can't start new thread" in str(error)
    ):
        return MEMORY
    if not isinstance(error, OSError) or error.errno is None:
        return None
    if error.errno not in (errno.EPERM, errno.EACCES):
        return BY_NUMBER.get(error.errno)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames}
    forks = frames and not error.filename and STARTING_CALLS & {*frames[-1].f_code.co_names}
    return PROCESSES if forks or packages & STARTERS else ISOLATION

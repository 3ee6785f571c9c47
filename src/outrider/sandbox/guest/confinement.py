"""Landlock for files and a seccomp filter for everything else. Neither needs a privilege."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import site
import struct
import sys
import sysconfig
from pathlib import Path

# From linux/landlock.h, linux/prctl.h and linux/capability.h; the same on every architecture.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
WRITE_FILE, READ_FILE, READ_DIR, REMOVE_DIR, REMOVE_FILE = (1 << bit for bit in range(1, 6))
MAKE_DIR, MAKE_FILE, REFER, TRUNCATE = 1 << 7, 1 << 8, 1 << 13, 1 << 14
SET_PDEATHSIG, SET_SECCOMP, SET_NO_NEW_PRIVS = 1, 22, 38
CAPABILITY_VERSION = 0x20080522

SYSTEM = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache"),
    *("/usr/share/zoneinfo", "/dev/urandom", "/dev/zero"),
)


def libraries() -> list[Path]:
    """Return the library paths that confined code may read.

    The rest of the prefix and of `sys.path` is left out, as either may hold the user's project.
    """
    paths = sysconfig.get_paths()
    python = [paths[key] for key in ("stdlib", "platstdlib", "purelib", "platlib")]
    python += [*site.getsitepackages(), site.getusersitepackages(), f"{sys.base_prefix}/lib"]
    return [Path(path) for path in (*python, *SYSTEM) if Path(path).exists()]


def lower_limit(kind: int, limit: int) -> None:
    """Set a resource limit for good. A lower hard limit from `ulimit` stays, as it cannot rise."""
    _, hard = resource.getrlimit(kind)
    limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
    resource.setrlimit(kind, (limit, limit))


class Confinement:
    """A Landlock ruleset and a seccomp filter, built once so that entering them is cheap."""

    def __init__(self, scratch: Path, seccomp_filter: bytes) -> None:
        self.libc = ctypes.CDLL(None, use_errno=True)
        version = self._call("syscall", CREATE_RULESET, 0, 0, 1)
        # Landlock refuses access rights that are newer than the kernel's version of it.
        known = (1 << {1: 13, 2: 14}.get(version, 15)) - 1
        self.ruleset = self._call("syscall", CREATE_RULESET, struct.pack("Q", known), 8, 0)
        for path in libraries():
            self._allow(path, (READ_FILE | READ_DIR) if path.is_dir() else READ_FILE)
        self._allow(Path(os.devnull), READ_FILE | WRITE_FILE)
        changes = WRITE_FILE | REMOVE_DIR | REMOVE_FILE | MAKE_DIR | MAKE_FILE | REFER | TRUNCATE
        self._allow(scratch, (READ_FILE | READ_DIR | changes) & known)
        self.filter = ctypes.create_string_buffer(seccomp_filter)
        self.program = struct.pack("HP", len(seccomp_filter) // 8, ctypes.addressof(self.filter))
        self._call("prctl", SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        # Root could otherwise lift its own limits.
        self._call("capset", struct.pack("Ii", CAPABILITY_VERSION, 0), bytes(24))

    def enter(self) -> None:
        """Confine this process, irreversibly."""
        self._call("syscall", RESTRICT_SELF, self.ruleset, 0)
        os.close(self.ruleset)  # whoever holds it can add rules for the next candidate
        self._call("prctl", SET_SECCOMP, 2, self.program, 0, 0)

    def die_with_parent(self) -> None:
        """Have the kernel kill this process when its parent exits."""
        self._call("prctl", SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)

    def _allow(self, path: Path, access: int) -> None:
        descriptor = os.open(path, os.O_PATH)
        self._call("syscall", ADD_RULE, self.ruleset, 1, struct.pack("=Qi", access, descriptor), 0)
        os.close(descriptor)

    def _call(self, name: str, *arguments: int | bytes) -> int:
        words = (ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)
        result: int = getattr(self.libc, name)(*words)
        if result < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return result

"""The trainer's side of the sandbox: a pool of confined workers."""

import os
import resource
import shutil
import sys
import tempfile
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from outrider.config.grading import CodeConfig
from outrider.errors import InputError
from outrider.sandbox import deep_stack
from outrider.sandbox.system_calls import seccomp_filter
from outrider.workers import WorkerFailed, WorkerPool, worker_count

START = "import sys; sys.path[0] = sys.argv[1]; from guest.start import main; main(*sys.argv[2:])"
ENVIRONMENT = {
    "PATH": os.defpath,
    "LC_ALL": "C.UTF-8",
    "PYTHONHASHSEED": "0",  # so that the order of a set, and with it a verdict, repeats
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # each thread's arena would take 64 MB of the memory limit
}
USUAL_IMPORTS = (
    "for _ in 'bisect copy hashlib heapq itertools math re string typing'.split(): __import__(_)"
)
STARTER_IMPORTS = """
__starter__ = {}
for _ in ("from {} import *", "import {}"):
    exec("\\n".join(map(_.format, (
        "string re datetime collections heapq bisect copy math random statistics itertools "
        "functools operator io sys json typing"
    ).split())), __starter__)
exec("import fractions, time", __starter__)
__starter__ = {name: value for name, value in __starter__.items() if name[0] != "_"}
"""
"""The names that LiveCodeBench's harness and its kin give to every solution."""
SELF_TEST = """
import os, socket
def succeeds(attempt):
    try:
        if attempt() == 0:
            os._exit(0)
    except PermissionError:
        return False
    return True
attempts = {{
    "read a file": lambda: open({canary!r}),
    "write a file": lambda: open({canary!r}, "a"),
    "open a socket": socket.socket,
    "start a process": os.fork,
    "signal a process": lambda: os.kill(os.getppid(), 0),
}}
"""


class Sandbox:
    """Runs untrusted Python in confined workers. It tests the confinement before taking any job."""

    def __init__(self, config: CodeConfig, workers: int | None = None) -> None:
        python = shutil.which(os.path.expanduser(config.python or sys.executable))  # noqa: PTH111
        if not python:
            raise InputError(f"--code.python {config.python}: there is no such interpreter.")
        self.python = str(Path(python).absolute())
        self.limits = {
            "seconds": config.seconds,
            "memory": config.memory_mb << 20,
            "output": config.output_mb << 20,
        }
        _check_memory_limit(config.memory_mb)
        bpf = "" if config.unsafe_no_isolation else _filter().hex()
        command = [self.python, "-c", START, str(Path(__file__).parent), tempfile.gettempdir(), bpf]
        if sys.platform == "linux":
            command = [sys.executable, "-I", "-S", deep_stack.__file__, *command]
        needed = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        self.pool = WorkerPool(command, [ENVIRONMENT | needed] * worker_count(workers))
        try:
            self._self_test(isolated=bool(bpf))
        except BaseException:
            self.close()
            raise

    def run(
        self, kind: str, job: dict[str, Any], prelude: str = USUAL_IMPORTS, **limits: float
    ) -> Future[Any]:
        """Queue a job for the `Judge` method `kind`. The result is None if the judge timed out.

        `prelude` is trusted code that runs once, before candidates are forked. `limits` override
        the configured `seconds`, `memory` and `output`.
        """
        return self.pool.ask([kind, self.limits | limits, prelude, job])

    def value(self, source: str, expression: str, **options: Any) -> tuple[str | None, Any]:
        """Run `source`, and return (None, the value of `expression`) or (error class, message)."""
        job = {"source": source, "expression": expression}
        error, value = self.run("value", job, **options).result() or ("timed out", "")
        return error, value

    def require(self, module: str, advice: str) -> None:
        """Raise an `InputError` with `advice` if the sandbox's interpreter lacks a module."""
        source = "from importlib.util import find_spec"
        _, found = self.value(source, f"bool(find_spec({module!r}))")
        if not found:
            raise InputError(f"{self.python} has no {module}. {advice}")

    def close(self) -> None:
        """Stop the workers."""
        self.pool.close()

    def _self_test(self, isolated: bool) -> None:
        with tempfile.NamedTemporaryFile() as canary:
            source = SELF_TEST.format(canary=canary.name) if isolated else "attempts = {}"
            breaches = "[name for name, attempt in attempts.items() if succeeds(attempt)]"
            try:
                error, result = self.value(source, breaches, seconds=10)
            except WorkerFailed as failure:
                if failure.args[0]:
                    raise _refusal(failure.args[0]) from None
                raise InputError(
                    f"{self.python} cannot run the sandbox, which needs Python 3.9 or later."
                ) from None
        if error or result:
            raise _refusal(f"its self-test met {error}" if error else f"code could {result[0]}")


def _check_memory_limit(megabytes: int) -> None:
    """Refuse a `ulimit` below the configured memory, under which correct code could fail."""
    for kind, option in (resource.RLIMIT_DATA, "-d"), (resource.RLIMIT_AS, "-v"):
        if 0 <= (allowed := resource.getrlimit(kind)[0]) < megabytes << 20:
            raise InputError(
                f"`ulimit {option}` allows {allowed >> 20} MB, and generated code is to have "
                f"{megabytes}. Raise that limit, or lower --code.memory-mb."
            )


def _filter() -> bytes:
    if sys.platform != "linux":
        raise _refusal("this is not Linux")
    try:
        return seccomp_filter()
    except (ImportError, RuntimeError) as error:
        raise _refusal("libseccomp is missing") from error


def _refusal(cause: str) -> InputError:
    return InputError(
        f"Generated code cannot be isolated here: {cause}. It takes Linux 5.13 or later with "
        f"Landlock enabled, and libseccomp (`apt install libseccomp2`, `dnf install libseccomp`). "
        f"On a machine that you can afford to lose, --code.unsafe-no-isolation runs it anyway."
    )

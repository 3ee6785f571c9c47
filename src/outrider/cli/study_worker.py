"""One of a study's workers. It reads commands, and answers each with its exit status.

Every command gets a process of its own. On a CPU that is a fork, which saves importing torch anew.
"""

import atexit
import gc
import importlib
import json
import multiprocessing
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from outrider.cli.commands import COMMANDS, exit_status
from outrider.training.interrupts import Interrupts


def serve() -> None:
    """Run each command that arrives on stdin, and print its exit status."""
    forks = sys.platform == "linux" and not os.environ.get("CUDA_VISIBLE_DEVICES")
    if forks:
        importlib.import_module("outrider.training.run")
        gc.freeze()  # a collection would copy every page of the fork
        atexit.register(gc.unfreeze)
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    print("ready", flush=True)
    for line in sys.stdin:
        process = context.Process(target=_run, args=json.loads(line))
        process.start()
        try:
            process.join()
        finally:
            process.terminate()  # it saves its last complete step
            process.join()
        print(process.exitcode, flush=True)


def _run(log: str, command: str, file: str | None, settings: dict[str, Any]) -> None:
    with Path(log).open("ab") as output:
        for stream in sys.stdout, sys.stderr:
            os.dup2(output.fileno(), stream.fileno())
    sys.exit(exit_status(lambda: COMMANDS[command].run(file, **settings)))


if __name__ == "__main__":
    with suppress(KeyboardInterrupt), Interrupts():
        serve()

"""The worker process that compares math answers. Each request and each reply is a JSON line.

The kernel kills the process when a comparison uses up its CPU time. That works where a Python
signal handler would not, as inside one huge multiplication, and does not depend on how busy the
machine is.
"""

import json
import os
import resource
import signal
import sys

from outrider.sandbox.guest.confinement import lower_limit

MEMORY_BYTES = 2 << 30


def main() -> None:
    """Answer each `[reference, answer, seconds]` on stdin with `[equal, error class]` on stdout."""
    # Run at the lowest priority. PyTorch's threads wait for each other, so taking a core from one
    # of them stalls them all.
    os.nice(19)
    from outrider.rewards.algebra import equivalent, error_class

    if sys.platform == "linux":
        lower_limit(resource.RLIMIT_DATA, MEMORY_BYTES)
    replies, sys.stdout = sys.stdout, sys.stderr
    equivalent("\\sqrt{8}", "2\\sqrt{2}x")  # the first comparison is slow, and is not timed
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        reference, answer, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            equal = equivalent(reference, answer)
            result = [equal, None if equal else error_class(answer)]
        except MemoryError:
            result = None
        except Exception:  # sympy has no one error for "this is not mathematics"
            result = [False, None]
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    main()

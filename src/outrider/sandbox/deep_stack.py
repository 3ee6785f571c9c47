"""A script that runs the command in its arguments with a large stack, for deep recursion.

Python reads the size of its stack as it starts, so a worker cannot raise its own.
"""

import os
import resource
import sys

STACK_BYTES = 256 << 20
"""Enough for 200,000 nested calls of a function that `functools.cache` wraps."""

if __name__ == "__main__":
    _, hard = resource.getrlimit(resource.RLIMIT_STACK)
    size = STACK_BYTES if hard == resource.RLIM_INFINITY else min(STACK_BYTES, hard)
    resource.setrlimit(resource.RLIMIT_STACK, (size, size))
    os.execv(sys.argv[1], sys.argv[1:])

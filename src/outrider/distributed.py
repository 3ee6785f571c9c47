"""Sharing work and results between torchrun's ranks, which all run the same loop.

With one process everything here is a plain call, and torch is not imported.
"""

import atexit
import functools
import gc
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np

from outrider.errors import InputError, first_line


@dataclass
class _World:
    rank: int = 0
    count: int = 1
    group: Any = None
    """A gloo process group, so that Python objects never pass through a GPU."""
    independent: bool = False
    """True inside `each`, where the ranks run different code and must not wait for each other."""
    shared_error: BaseException | None = None
    failed: bool = False
    """Whether the last command ended in an error, so that others may be waiting for this rank."""
    exit_status: int | None = None


_world = _World()


def world_size() -> int:
    """Return the number of ranks that work together, which is 1 inside `each` and `once`."""
    return 1 if _world.independent else _world.count


def rank() -> int:
    """Return this process's rank, which is 0 outside `joined`."""
    return _world.rank


def is_first() -> bool:
    """Return whether this is rank 0."""
    return _world.rank == 0


def group() -> Any:
    """Return the gloo process group, or None if this process has never joined one."""
    return _world.group


@contextmanager
def joined(device: str, timeout_seconds: float, even_alone: bool = False) -> Iterator[None]:
    """Work together with torchrun's other ranks inside this context, and alone outside it.

    `even_alone` sets up a process group without torchrun too, since FSDP needs one.
    """
    if _world.group is None and ("TORCHELASTIC_RUN_ID" in os.environ or even_alone):
        _join(device, timedelta(seconds=timeout_seconds))
    before = _world.rank, _world.count
    if _world.group is not None:
        _world.rank, _world.count = _world.group.rank(), _world.group.size()
    try:
        yield
        _world.failed = False
    except BaseException as error:
        _world.failed = _world.count > 1
        if not (_world.failed and isinstance(error, RuntimeError) and "gloo" in str(error)):
            raise
        raise InputError(
            f"Rank {_world.rank} has lost another rank, which died or kept it waiting for over "
            f"--rank-timeout {timeout_seconds:g} seconds. The newest checkpoint is whole: start "
            f"again with --resume. ({first_line(error):.200})"
        ) from error
    finally:
        _world.rank, _world.count = before


def gather[T](value: T) -> list[T]:
    """Return every rank's value, in rank order. Every rank must call it."""
    if world_size() == 1:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, _world.group)
    return values


def each[T](work: Callable[[], T]) -> list[T]:
    """Run `work` independently on every rank, and return all the results.

    If it raises on one rank then it raises on all, so that they can still save a checkpoint
    together.
    """
    if world_size() == 1:
        return [work()]
    result, error = None, None
    _world.independent = True
    try:
        result = work()
    except (Exception, KeyboardInterrupt) as raised:
        error = raised
    _world.independent = False
    outcomes: list[Any] = gather((result, error and _portable(error)))
    if error := error or next((theirs for _, theirs in outcomes if theirs), None):
        _world.shared_error = error
        raise error
    return [result for result, _ in outcomes]


def once[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function so that only the first rank runs it, and every rank gets its result."""

    @functools.wraps(function)
    def shared(*arguments: P.args, **keywords: P.kwargs) -> T:
        if world_size() == 1:
            return function(*arguments, **keywords)
        results: list[Any] = each(lambda: function(*arguments, **keywords) if is_first() else None)
        return results[0]

    return shared


def met_by_all(error: Exception) -> Exception:
    """Mark an error that every rank raises at the same point, so that they save together."""
    _world.shared_error = error
    return error


def exiting_with(status: int) -> int:
    """Record the exit status for the exit handler, and return it."""
    _world.exit_status = status
    return status


def all_met(error: BaseException) -> bool:
    """Return whether every rank has raised this error, so that collectives are still safe."""
    return world_size() == 1 or error is _world.shared_error


def share[T](items: Sequence[T], costs: Sequence[int], team: int = 1) -> list[T]:
    """Return this rank's contiguous slice of the items, balanced by cost.

    Each `team` consecutive ranks, such as a tensor-parallel group, get the same slice.
    """
    if world_size() == 1:
        return list(items)
    middles = np.cumsum(costs) - np.divide(costs, 2)
    owners = middles * (world_size() // team) // max(sum(costs), 1)
    return [item for item, owner in zip(items, owners, strict=True) if owner == rank() // team]


def in_step[T](passes: Iterator[T], filler: Callable[[], T]) -> Iterator[T]:
    """Yield the passes, and then fillers until this rank has run as many as the busiest one.

    Every pass through a sharded model is a collective, so all ranks must run the same number.
    """
    if world_size() == 1:
        yield from passes
        return
    ours = list(passes)
    missing = max(gather(len(ours))) - len(ours)
    yield from ours + [filler() for _ in range(missing)]


def _join(device: str, timeout: timedelta) -> None:
    import torch
    import torch.distributed as dist

    if started_here := not dist.is_initialized():
        if cuda := device != "cpu" and torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        store: dist.Store = dist.HashStore()
        own, size = 0, 1
        if "TORCHELASTIC_RUN_ID" in os.environ:
            store, own, size = next(dist.rendezvous("env://", timeout=timeout))
            # After a restart, torchrun's store still holds the addresses of the dead ranks.
            store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
        dist.init_process_group(backend, timeout=timeout, store=store, rank=own, world_size=size)
    _world.group = dist.new_group(backend="gloo", timeout=timeout)
    atexit.register(_leave, started_here)


def _leave(started_here: bool) -> None:
    import torch.distributed as dist

    status = 1 if hasattr(sys, "last_value") else _world.exit_status  # set by an uncaught error
    if _world.failed and status:
        # Shutting NCCL down waits for the other ranks, which may be waiting for this one.
        for stream in sys.stdout, sys.stderr:
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)
    if dist.is_initialized() and (not _world.failed or dist.get_backend() == "gloo"):
        dist.destroy_process_group(None if started_here else _world.group)
    # A thread of gloo frees a collective's tensors after the call has returned, and aborts the
    # process if Python is shutting down by then. Freeing the group joins its threads.
    _world.group = _world.shared_error = None
    gc.collect()


def _portable(error: BaseException) -> BaseException:
    """Return an error that can be sent to other ranks, as a user's may not survive pickling."""
    if isinstance(error, InputError | KeyboardInterrupt) or type(error) is OSError:
        return error
    return InputError(f"Rank {rank()} failed: {traceback.format_exception_only(error)[-1].strip()}")

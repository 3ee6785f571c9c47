"""Running the user's functions, sync or async, in the background and under a time limit."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import Any

STUCK_LOOP_SECONDS = 1.0


class CallTimedOut(Exception):
    """A call has not returned within --tool-seconds."""


class OwnThread:
    """A thread that runs calls one after another, and that can be given up if one hangs.

    Each environment has one, since database connections and browsers are bound to the thread that
    made them.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def submit[T](self, function: Callable[[], T]) -> Future[T]:
        """Queue a call."""
        if not self._thread:
            self._calls: SimpleQueue[Any] = SimpleQueue()
            self._thread = threading.Thread(target=_serve, args=[self._calls], daemon=True)
            self._thread.start()
        future: Future[T] = Future()
        self._calls.put((function, future))
        return future

    def stop(self, interrupt: bool = False) -> None:
        """Let the thread end. A later call starts a new one.

        `interrupt` raises SystemExit in it, as an endless loop would slow down all other threads.
        """
        thread, self._thread = self._thread, None
        if not thread:
            return
        if interrupt:
            identity, error = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, error)
        self._calls.put(None)


def _serve(calls: SimpleQueue[Any]) -> None:
    while call := calls.get():
        function, future = call
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


class Caller:
    """Runs the work of up to `workers` episodes at once, and limits each of their calls in time.

    One event loop serves all async functions, since a client that they keep is bound to its loop.
    """

    def __init__(self, workers: int, seconds: float) -> None:
        self.seconds = seconds
        self._workers = ThreadPoolExecutor(workers)
        self._closed: Future[None] = Future()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_thread, self._loop_lock = OwnThread(), threading.Lock()

    def in_background[T](self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        """Start work that may use `call`."""
        return self._workers.submit(work, *arguments)

    def call(self, function: Callable[[], Any], thread: OwnThread, limited: bool = True) -> Any:
        """Run a function on `thread`, await its result if that is awaitable, and return it."""
        seconds = self.seconds if limited else None
        result = self._result(thread.submit(function), seconds, lambda: thread.stop(interrupt=True))
        if not inspect.isawaitable(result):
            return result
        loop = self._running_loop()
        task = asyncio.run_coroutine_threadsafe(_awaited(result), loop)
        return self._result(task, seconds, lambda: self._cancel(task, loop))

    def close(self) -> None:
        """Give up the calls that are running, and end the threads."""
        self._closed.set_result(None)
        self._workers.shutdown(cancel_futures=True)
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop_thread.stop()

    def _result[T](
        self, future: Future[T], seconds: float | None, give_up: Callable[[], None]
    ) -> T:
        either: list[Future[Any]] = [future, self._closed]
        wait(either, seconds, FIRST_COMPLETED)
        if future.done():
            return future.result()
        give_up()
        if self._closed.done():
            raise CancelledError
        raise CallTimedOut(f"The call did not return within {self.seconds:g} seconds.")

    def _running_loop(self) -> asyncio.AbstractEventLoop:
        with self._loop_lock:
            if not self._loop:
                self._loop = asyncio.new_event_loop()
                self._loop_thread.submit(self._loop.run_forever)
            return self._loop

    def _cancel(self, task: Future[Any], loop: asyncio.AbstractEventLoop) -> None:
        """Cancel a task. If it never awaits anything, it blocks its loop, which is given up too."""
        task.cancel()
        alive = threading.Event()
        loop.call_soon_threadsafe(alive.set)
        if not alive.wait(STUCK_LOOP_SECONDS):
            with self._loop_lock:
                if self._loop is loop:
                    self._loop = None
                    loop.call_soon_threadsafe(loop.stop)
                    self._loop_thread.stop(interrupt=True)


async def _awaited[T](result: Awaitable[T]) -> T:
    try:
        return await result
    except SystemExit as error:  # which would end the event loop
        raise RuntimeError(f"SystemExit: {error}") from error

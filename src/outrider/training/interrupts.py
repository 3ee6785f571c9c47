"""Ctrl-C, SIGTERM and SIGHUP stop a run at once, except where that would leave it half updated."""

import signal
import threading
from typing import Any

from outrider import distributed


class Interrupted(KeyboardInterrupt):
    """A signal has stopped the run. `exit_status` is the shell's usual code for that signal."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_status = 128 + number


class Interrupts:
    """A context manager that turns signals into `Interrupted`, and can defer them.

    A second Ctrl-C is never deferred.
    """

    def __init__(self) -> None:
        self.held = False
        self._distributed = distributed.world_size() > 1
        """Ranks can only stop together, so with several a signal waits for the end of the step."""
        self._pending: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self._previous[number] = signal.signal(number, self._receive)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def pipe_closed(self) -> None:
        """Stop the run at the next point where it can be saved, since its output is closed."""
        self._pending = self._pending or signal.SIGPIPE

    def hold(self) -> None:
        """Defer signals until `release`."""
        self.held = True

    def release(self) -> None:
        """Stop deferring signals, and raise on every rank if any rank has received one."""
        self.held = False
        distributed.each(self._raise_pending)

    def _raise_pending(self) -> None:
        if self._pending:
            self.held = True
            raise Interrupted(self._pending)

    def _receive(self, number: int, _: object) -> None:
        second_ctrl_c = number == self._pending == signal.SIGINT
        self._pending = number
        if second_ctrl_c or not (self.held or self._distributed):
            # A closing terminal sends a second signal, which must not interrupt the save.
            self.held = True
            raise Interrupted(number)

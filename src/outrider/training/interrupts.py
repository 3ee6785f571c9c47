"""Ctrl-C, SIGTERM and SIGHUP stop a run at once, except where that would leave it half updated."""

import signal
import threading
from typing import Any

from outrider import distributed


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_status = 128 + number


class Interrupts:
    def __init__(self) -> None:
        self.held = False
        self._in_company = distributed.world_size() > 1
        """Ranks can only stop together, at the end of a step."""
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
        """Nobody reads the output any more, so the run stops where it can next be saved."""
        self._pending = self._pending or signal.SIGPIPE

    def hold(self) -> None:
        self.held = True

    def release(self) -> None:
        self.held = False
        distributed.each(self._raise_pending)

    def _raise_pending(self) -> None:
        if self._pending:
            self.held = True
            raise Interrupted(self._pending)

    def _receive(self, number: int, _: object) -> None:
        insisting = number == self._pending == signal.SIGINT
        self._pending = number
        if insisting or not (self.held or self._in_company):
            self.held = True  # a terminal that closes sends a second signal, amid the saving
            raise Interrupted(number)

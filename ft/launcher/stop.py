"""Requests to stop. A signal only sets a flag, so that all ranks can stop after the same step."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from typing import Any

from ft.watchdog import heartbeat
from ft.watchdog.heartbeat import Order

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)


class StopRequest:
    """Becomes true when this process should halt: on a signal, a deadline or its launcher's order.

    It handles SIGTERM, SIGINT, SIGUSR1, SIGUSR2 and SIGHUP until it is closed.

    Args:
        deadline: When to halt even without a signal, in Unix seconds.
    """

    def __init__(self, deadline: float = math.inf) -> None:
        self.interrupts = 0  # how often Ctrl-C was pressed
        self._deadline = deadline
        self._signalled = False
        self._previous_handlers = _set_handlers(self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)  # a worker starts with them blocked

    def close(self) -> None:
        """Put the previous signal handlers back."""
        _restore_handlers(self._previous_handlers)

    def _on_signal(self, number: int, _frame: object) -> None:
        self._signalled = True
        if number == signal.SIGINT:
            self.interrupts += 1

    @property
    def reason(self) -> str | None:
        """Why this node leaves, unless it is only that a signal has come."""
        return "launch.time_limit" if time.time() >= self._deadline else None

    @property
    def leaving(self) -> bool:
        """Whether this node leaves the job, and does not just halt to form another group."""
        return self._signalled or bool(self.reason) or heartbeat.current.order == Order.STOP

    def __bool__(self) -> bool:
        return self.leaving or heartbeat.current.order == Order.REGROUP


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Block the stop signals.

    A process that is started in this block keeps them blocked until it makes a `StopRequest`.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextlib.contextmanager
def interrupting() -> Iterator[None]:
    """Make every stop signal raise KeyboardInterrupt. Use this while there is nothing to save."""
    previous_handlers = _set_handlers(signal.default_int_handler)
    try:
        yield
    finally:
        _restore_handlers(previous_handlers)


@contextlib.contextmanager
def dying() -> Iterator[None]:
    """Let every stop signal end this process at once, even if it started with them blocked."""
    previous_handlers = _set_handlers(signal.SIG_DFL)
    previous_mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        _restore_handlers(previous_handlers)


def _set_handlers(handler: Any) -> dict[signal.Signals, Any]:
    """Handle the stop signals with `handler`, and return the handlers that they had."""
    numbers = list(SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup, it must stay ignored
        numbers.remove(signal.SIGHUP)
    return {number: signal.signal(number, handler) for number in numbers}


def _restore_handlers(handlers: dict[signal.Signals, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)

"""Requests to stop. A signal only leaves a note, which the ranks act on together."""

import contextlib
import signal
import time
from collections.abc import Iterator

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


class StopRequest:
    def __init__(self) -> None:
        self.since: float | None = None
        self.interrupts = 0
        self._before = {number: signal.signal(number, self._note) for number in SIGNALS}
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, _frame: object) -> None:
        self.since = self.since or time.monotonic()
        self.interrupts += number == signal.SIGINT

    def __bool__(self) -> bool:
        return self.since is not None


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Processes started in here inherit the signals blocked, until they make a `StopRequest`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

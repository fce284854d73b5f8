"""Ends a launcher that has been asked to stop, but is stuck in a system call.

A read from a file system that hangs has no timeout. Python runs no signal handler meanwhile, so the
restart loop would never learn of the request.
"""

import contextlib
import os
import select
import signal
import threading
import time
from collections.abc import Iterator

from ft.base.errors import Exit
from ft.launcher import stop
from ft.launcher.local import fork_server
from ft.records import backlog
from ft.watchdog.monitor import AwakeClock

_MARGIN_S = 10.0  # for a sound launcher to end by itself, once its grace is over
_POLL_S = 0.4


@contextlib.contextmanager
def exit_if_stuck(deadline: float, grace_s: float) -> Iterator[None]:
    """Exit with status 75 if this block goes on for too long after a request to stop.

    Args:
        deadline: When the launcher asks to stop even without a signal, in Unix seconds.
        grace_s: How long it may then take to save.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    # Python writes the number of each signal to this pipe at once, whatever its main thread does.
    previous = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    threading.Thread(target=_watch, args=(reader, deadline, grace_s), daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        os.close(writer)


def _watch(reader: int, deadline: float, grace_s: float) -> None:
    signals = select.poll()
    signals.register(reader, select.POLLIN)
    since_request: AwakeClock | None = None
    while since_request is None or since_request() < grace_s + _MARGIN_S:
        numbers = b""
        if signals.poll(1000 * _POLL_S):
            numbers = os.read(reader, 4096)
            if not numbers:  # the block has ended
                os.close(reader)
                return
        is_asked = time.time() >= deadline or any(number in stop.SIGNALS for number in numbers)
        if is_asked and since_request is None:
            since_request = AwakeClock(time.monotonic)
    backlog.warn("the launcher is stuck, perhaps on a file system, and stops without a last save")
    fork_server.kill()
    os._exit(Exit.STOPPED)  # the kernel kills the workers

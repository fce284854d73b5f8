"""stdout and stderr that lose text, rather than fail or hold up the process that prints it.

Otherwise a closed pipe, a full disk or a terminal that is paused with Ctrl-S could end a rank, stop
the launcher, or change the exit status.
"""

import contextlib
import io
import os
import queue
import select
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO

_WRITE_TIMEOUT_S = 2.0  # after this, we do not wait again until the reader has caught up
_MOST_QUEUED_WRITES = 10_000


def open_closed_ones() -> None:
    """Put /dev/null in the place of each standard stream that is closed, as after `>&-`.

    Otherwise the next file that is opened would take its descriptor, and get what is printed.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)


def never_fail() -> None:
    """From now on, drop any text that cannot be written to stdout or stderr."""
    sys.stdout = _as_text(_NeverFailing(1), like=sys.stdout)
    sys.stderr = _as_text(_NeverFailing(2), like=sys.stderr)


@contextlib.contextmanager
def never_fail_or_block() -> Iterator[None]:
    """In this block, also keep text in a queue while nobody reads it.

    A stream that the program has replaced with one of its own is left alone.
    """
    with contextlib.ExitStack() as stack:
        for stream, original, redirect in (
            (sys.stdout, sys.__stdout__, contextlib.redirect_stdout),
            (sys.stderr, sys.__stderr__, contextlib.redirect_stderr),
        ):
            if stream is original and stream is not None:
                with contextlib.suppress(OSError):
                    stream.flush()
                replacement = _as_text(_NeverBlocking(stream.fileno()), like=stream)
                stack.enter_context(redirect(replacement))
                stack.callback(replacement.flush)
        yield


def _as_text(file: io.FileIO, like: TextIO) -> TextIO:
    return io.TextIOWrapper(file, like.encoding, like.errors, line_buffering=True)


class _NeverFailing(io.FileIO):
    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._descriptor = descriptor

    def write(self, data: Any, /) -> int:
        rest = bytes(data)
        with contextlib.suppress(OSError):
            while rest:
                try:
                    rest = rest[os.write(self._descriptor, rest) :]
                except BlockingIOError:  # another program has made the terminal non-blocking
                    select.select([], [self._descriptor], [])
        return len(data)


class _NeverBlocking(_NeverFailing):
    """Writes on a thread. While that thread keeps up, `write` returns only after the write."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._pid = os.getpid()
        self._queue: queue.Queue[tuple[bytes, threading.Event]] = queue.Queue(_MOST_QUEUED_WRITES)
        self._is_blocked = False
        self._thread: threading.Thread | None = None

    def write(self, data: Any, /) -> int:
        if os.getpid() != self._pid:  # a fork does not copy threads
            return super().write(data)
        if not self._thread:
            self._thread = threading.Thread(target=self._write_queue, name="output", daemon=True)
            self._thread.start()
        written = threading.Event()
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait((bytes(data), written))
        if not self._is_blocked and not written.wait(_WRITE_TIMEOUT_S):
            self._is_blocked = True
        return len(data)

    def _write_queue(self) -> None:
        while True:
            data, written = self._queue.get()
            super().write(data)
            written.set()
            if self._queue.empty():
                self._is_blocked = False

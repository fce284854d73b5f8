"""Lets one process do a long piece of work while the others wait, on any number of nodes.

A file lock cannot do that alone. On some file systems it holds only within a node, and a frozen
process keeps it for ever. So the worker also holds a *lease*: a file that names it, and that it
keeps touching. If the touches stop, a waiting process takes the lease over.

The lease only saves work. A frozen worker may wake at any time, so the work must be safe if two
processes do it at once; see `durable.py`.
"""

import contextlib
import errno
import logging
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from ft.base import durable

log = logging.getLogger(__name__)

EXPIRES_AFTER_S = 30.0
RENEW_EVERY_S = 3.0
_FIRST_POLL_S = 0.05
_LONGEST_POLL_S = 1.0


class LeaseLostError(Exception):
    """Another process has taken the work over."""


class Lease:
    """One process's claim to some work. `do_once` and `take_turn` make it."""

    def __init__(self, file: Path, expires_after_s: float) -> None:
        self.has_live_holder = False  # the holder has touched it since we first looked
        self._file = file
        self._node = socket.gethostname()
        self._holder = f"{self._node} {uuid.uuid4().hex}"
        self._was_ours = False
        self._last_seen: tuple[str, int] | None = None
        self._last_change = time.monotonic()
        # The waiters' patience differs a little, so that they do not all take over at once.
        self._patience_s = expires_after_s * random.SystemRandom().uniform(1.0, 1.2)

    def is_ours(self) -> bool:
        state = self._read()
        return state is not None and state[0] == self._holder

    def check(self) -> None:
        """Raise LeaseLostError if another process has taken over."""
        if not self.is_ours():
            raise LeaseLostError

    def try_to_take(self, has_lock: bool) -> bool:
        """Take the lease if it is free, or if its holder is dead or frozen."""
        state = self._read()
        if state != self._last_seen:  # only our own clock is used, as the nodes' clocks may differ
            self.has_live_holder = bool(state and self._last_seen)
            self._last_seen = state
            self._last_change = time.monotonic()
        has_expired = time.monotonic() - self._last_change > self._patience_s
        # On our own node the lock does hold, and the kernel frees it when its holder dies.
        is_on_our_node = state is not None and state[0].startswith(f"{self._node} ")
        # Two nodes may have one name. They must not take the lease from each other for ever.
        has_died = has_lock and is_on_our_node and not self._was_ours
        if has_expired or has_died:
            durable.write(self._file, self._holder)
        elif has_lock and state is None:
            durable.write_if_absent(self._file, self._holder)
        else:
            return False
        is_ours = self.is_ours()
        self._was_ours |= is_ours
        return is_ours

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Renew the lease during this block, and then give it up."""
        has_ended = threading.Event()

        def renew() -> None:
            while not has_ended.wait(RENEW_EVERY_S):
                with contextlib.suppress(OSError):
                    if self.is_ours():
                        os.utime(self._file)

        thread = threading.Thread(target=renew, name="lease", daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()
            with contextlib.suppress(OSError):
                if self.is_ours():
                    self._file.unlink()

    def _read(self) -> tuple[str, int] | None:
        """Return the holder and the time of its last touch, or None if there is no holder."""
        if not durable.exists_now(self._file):
            return None
        try:
            # NFS gives a cached time for a name, but a fresh one for a file that was just opened.
            with self._file.open(encoding="utf-8", errors="replace") as file:
                return file.read(), os.fstat(file.fileno()).st_mtime_ns
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):  # it was given up, or taken over
                raise
            return None


def do_once(result: Path, what: str, work: Callable[[Lease], None], *, lock: Path) -> None:
    """Return once the file `result` exists. Call `work` to make it, unless another process does.

    Args:
        result: The file that `work` makes last.
        what: The work, to complete "waiting for another process to".
        work: Gets the lease. It may `check` that now and then, to stop if it is no longer needed.
        lock: The lock's file. The lease's file is beside it.
    """
    lease = Lease(lock.with_suffix(".lease"), EXPIRES_AFTER_S)
    while not durable.exists_now(result):
        with _turn(lease, FileLock(lock), what, lambda: durable.exists_now(result)) as is_our_turn:
            if not is_our_turn:
                break
            try:
                work(lease)
                break
            except Exception:
                # Our successor removes our drafts, so after a takeover any error may come.
                if lease.is_ours() and not durable.exists_now(result):
                    raise
    durable.wait_until_visible(result)


@contextlib.contextmanager
def take_turn(lock: Path, what: str, expires_after_s: float) -> Iterator[bool]:
    """Hold the lease and yield True, or yield False as soon as its holder proves to be alive.

    This is for work that has no end of its own. `do_once` describes the arguments.
    """
    lease = Lease(lock.with_suffix(".lease"), expires_after_s)
    with _turn(lease, FileLock(lock), what, lambda: lease.has_live_holder) as is_our_turn:
        yield is_our_turn or lease.is_ours()


@contextlib.contextmanager
def _turn(
    lease: Lease, lock: FileLock, what: str, is_needless: Callable[[], bool]
) -> Iterator[bool]:
    """Yield True once we hold the lease, or False once the work `is_needless`."""
    pause_s = _FIRST_POLL_S
    has_said = False
    try:
        while not lease.try_to_take(_try_to_lock(lock)):
            # Keep the lock only with the lease. Otherwise it would tell nothing about the holder.
            lock.release()
            if not has_said:
                log.info("waiting for another process to %s", what)
                has_said = True
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_POLL_S)
            if is_needless():
                yield False
                return
        with lease.held():
            yield not is_needless()
    finally:
        lock.release()


def _try_to_lock(lock: FileLock) -> bool:
    with contextlib.suppress(Timeout):
        lock.acquire(blocking=False)
    return lock.is_locked

"""The lock that keeps two jobs out of one run folder.

It has two parts. The `flock` on the file `lock` answers at once wherever it can be seen. The
files in `launchers/` hold between machines on every
file system; see `presence`.
"""

import contextlib
import fcntl
import os
import socket
from collections.abc import Callable, Iterator
from typing import NoReturn

from ft.base.errors import InputError, Stopped
from ft.records import file_system, landmark
from ft.records.presence import Presence, find_alive
from ft.records.run_dir import RunDir

_held: dict[RunDir, Presence] = {}  # not in the RunDir itself, which is pickled for children


class AlreadyRunning(InputError):
    """Another launch has the folder. The run itself is well."""


@contextlib.contextmanager
def hold(
    run: RunDir, shared: bool = False, on_stop_request: Callable[[], None] = lambda: None
) -> Iterator[Presence]:
    """Create the folder, and keep other launches out of it while the block runs.

    The lock is released if this process is killed: at once for this machine, and after about 12 s
    for others.

    Args:
        run: The run folder.
        shared: Let in other launchers that also pass `shared`, as the nodes of one job do.
        on_stop_request: Called if `ftgpt stop` asks this launcher to stop.
    """
    with contextlib.ExitStack() as stack:
        try:
            (run.path / "logs").mkdir(parents=True, exist_ok=True)
            file_system.check_run_dir(run.path)
            file = stack.enter_context((run.path / "lock").open("a+"))
        except OSError as error:
            raise InputError(f"cannot write to run.dir={run.path}: {error.strerror}") from error
        landmark.expect_in(run.path)
        stack.callback(landmark.forget, run.path)
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            _refuse(run, file.read() or "just starting")

        # We show ourselves before we look. So of two that start together, one sees the other.
        presence = Presence(run.launchers_folder, "shared" if shared else "alone", on_stop_request)
        stack.callback(presence.close)
        if rival := find_alive(presence.others("alone" if shared else "")):
            _refuse(run, rival.description)
        _held[run] = presence
        stack.callback(_held.pop, run, None)

        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}")
        file.flush()
        yield presence


def presence_in(run: RunDir) -> Presence | None:
    """This launcher's file, if it holds the lock through this `RunDir`."""
    return _held.get(run)


def look_for_stop_request(run: RunDir) -> None:
    """Check now for a request from `ftgpt stop`. A thread does that only every few seconds."""
    if run in _held:
        _held[run].look_for_stop_request()


def is_asked_to_stop(run: RunDir) -> bool:
    return run in _held and _held[run].is_asked_to_stop


def check_not_replaced(run: RunDir) -> None:
    """Raise Stopped if another launch has taken this one for dead. This reads no file."""
    if run in _held and _held[run].was_replaced:
        raise Stopped(
            f"another launch has taken over {run.path}, because this one gave no sign of life"
        )


def _refuse(run: RunDir, holder: str) -> NoReturn:
    raise AlreadyRunning(
        f"{run.path} is already running ({holder}). Stop that job, or choose another run.dir"
    ) from None

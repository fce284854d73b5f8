"""Recognises a run folder that is full, read-only or away, and waits until it is back.

A restart cannot work without the folder, because new workers must write a claim to it. So a group
that ends during an outage costs no restart, and the next one is not formed until the outage ends.
"""

import contextlib
import errno
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ft.base.errors import SERVER_IS_AWAY, InputError, Stopped
from ft.launcher.coordinator import LaunchEnded
from ft.records import backlog, landmark
from ft.records.run_dir import RunDir

_FIRST_DELAY_S = 0.25
_LONGEST_DELAY_S = 4.0  # the other nodes form a group without one that comes much later
_PROBE_BYTES = 4096
# These say that the file system has failed, and not that a program has asked for the wrong file.
_OUTAGE_ERRORS = (*SERVER_IS_AWAY, errno.ENOSPC, errno.EDQUOT, errno.EROFS)


class FolderCheck:
    """Tells whether the run folder can be used. The launcher makes it, and workers get a copy."""

    def __init__(self, run: RunDir) -> None:
        self.folder = run.path.absolute()
        # A file system that is not mounted leaves an empty folder, which may even be writable.
        landmarks = run.environment_file, run.config_file
        self._landmarks = [file.absolute() for file in landmarks if file.exists()]

    def problem(self, error: Exception | None = None) -> str | None:
        """Return what is wrong with the folder, or None.

        An outage that has ended counts too, if `error` shows it.
        """
        try:
            if self._landmarks and not any(file.exists() for file in self._landmarks):
                return landmark.MISSING
            with tempfile.TemporaryFile(dir=self.folder) as file:
                file.write(bytes(_PROBE_BYTES))
        except OSError as failure:
            return failure.strerror or str(failure)
        if isinstance(error, OSError) and error.errno in _OUTAGE_ERRORS and self._holds(error):
            return f"{error.strerror}: {error.filename}"
        return None

    def _holds(self, error: OSError) -> bool:
        """Whether the error is about a file in the folder."""
        if not isinstance(error.filename, str | os.PathLike):
            return False
        return Path(error.filename).absolute().is_relative_to(self.folder)


def with_advice(problem: str) -> str:
    """For a launch that stops. Without its folder, the same command would begin a new run."""
    if landmark.MISSING not in problem:
        return problem
    return f"{problem}. Put them back before the next launch, or it will begin a new run there"


@contextlib.contextmanager
def stopping_at_an_outage(run: RunDir) -> Iterator[None]:
    """Raise Stopped in place of an error from an outage, so that a scheduler tries again.

    This is for a launch that has not reached the restart loop, which waits instead. A folder that
    cannot be written, and has no run in it, is still the user's mistake.
    """
    try:
        yield
    except (OSError, InputError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(cause, OSError) or cause.errno not in _OUTAGE_ERRORS:
            raise
        is_away = cause.errno in SERVER_IS_AWAY
        if is_away or (run.environment_file.exists() and FolderCheck(run).problem(cause)):
            raise Stopped(str(error)) from error
        raise


class OutageWaiter:
    """Waits for the folder, with a delay that doubles until the run makes progress again.

    Args:
        run: The run.
        node: This node's name.
        timeout_s: How long to wait in all, with no progress in between.
    """

    def __init__(self, run: RunDir, node: str, timeout_s: float) -> None:
        self.check = FolderCheck(run)
        self._run = run
        self._node = node
        self._timeout_s = timeout_s
        self._delay_s = _FIRST_DELAY_S
        self._waited_s = 0.0

    def reset(self) -> None:
        """The run has made progress, so the next outage is a new one."""
        self._delay_s = _FIRST_DELAY_S
        self._waited_s = 0.0

    def wait_for_folder(self, wait: Callable[[], object], problem: str | None = None) -> None:
        """Return when the folder can be used. Raises `Stopped` if that takes too long.

        Args:
            wait: Waits for a moment, and may raise `LaunchEnded`.
            problem: An outage that has just been seen. It causes a delay even if the check passes,
                because it may affect only some files.
        """
        problem = self.check.problem() or problem
        if problem:
            backlog.warn(f"node {self._node} waits for run.dir={self._run.path}: {problem}")
        began = time.monotonic()
        while problem:
            folder = f"run.dir={self._run.path}"
            cause = problem
            if self._waited_s >= self._timeout_s:
                raise Stopped(
                    f"node {self._node} stops, as it could not use {folder} for "
                    f"{self._timeout_s:g} s: {with_advice(cause)}"
                )
            try:
                self._back_off(wait)
            except LaunchEnded as ended:
                if ended.plan.message:
                    ended.plan.message += f", and cannot use {folder}: {with_advice(cause)}"
                raise
            problem = self.check.problem()
            if not problem:
                seconds = time.monotonic() - began
                self._run.warn(
                    f"node {self._node} has {folder} again, after {seconds:.1f} s ({cause})"
                )
        backlog.flush()  # before the next generation's rows, after which readers would skip these

    def _back_off(self, wait: Callable[[], object]) -> None:
        deadline = time.monotonic() + self._delay_s
        while time.monotonic() < deadline:
            wait()
        self._waited_s += self._delay_s
        self._delay_s = min(2 * self._delay_s, _LONGEST_DELAY_S)

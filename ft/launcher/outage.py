"""Recognises a run folder that is full, read-only or away, and waits until it is back.

A restart cannot work without the folder, because new workers must write a claim to it. So a group
that ends during an outage costs no restart, and the next one is not formed until the outage ends.
"""

import errno
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ft.errors import Stopped
from ft.launcher.coordinator import LaunchEnded
from ft.records import backlog
from ft.records.run_dir import RunDir

_FIRST_DELAY_S = 0.25
_LONGEST_DELAY_S = 4.0  # the other nodes form a group without one that comes much later
_PROBE_BYTES = 4096
# These say that the file system has failed, and not that a program has asked for the wrong file.
_OUTAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ESTALE, errno.ENOTCONN)


class FolderCheck:
    """Tells whether the run folder can be used. The launcher makes it, and workers get a copy."""

    def __init__(self, run: RunDir) -> None:
        self.folder = run.path.absolute()
        # A file system that is not mounted leaves an empty folder, which may even be writable.
        landmarks = run.environment_file, run.config_file
        self._landmarks = [file.absolute() for file in landmarks if file.exists()]

    def problem(self, error: Exception | None = None) -> str | None:
        """Why the folder cannot be used now, or why `error` shows that it just could not be."""
        try:
            if self._landmarks and not any(file.exists() for file in self._landmarks):
                return "the run's files are not there"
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
            without_folder = f"without run.dir={self._run.path}: {problem}"
            if self._waited_s >= self._timeout_s:
                timeout = f"{self._timeout_s:g} s"
                raise Stopped(f"node {self._node} stops after {timeout} {without_folder}")
            try:
                self._back_off(wait)
            except LaunchEnded as ended:
                if ended.plan.message:
                    ended.plan.message += f", and {without_folder}"
                raise
            problem = self.check.problem()
            if not problem:
                seconds = time.monotonic() - began
                self._run.warn(f"node {self._node} was {seconds:.1f} s {without_folder}")
        backlog.flush()  # before the next generation's rows, after which readers would skip these

    def _back_off(self, wait: Callable[[], object]) -> None:
        deadline = time.monotonic() + self._delay_s
        while time.monotonic() < deadline:
            wait()
        self._waited_s += self._delay_s
        self._delay_s = min(2 * self._delay_s, _LONGEST_DELAY_S)

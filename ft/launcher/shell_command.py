"""Runs one of the user's shell commands, with a time limit."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path


class ShellCommand:
    """A command that has been started. A signal to the launcher's process group does not reach it.

    Args:
        line: What `sh` is to run.
        timeout_s: When to kill it, with all that it has started.
        log: The file that gets its output, if that can be written.
        given: What it gets on its standard input.
        variables: Added to its environment.
    """

    def __init__(
        self,
        line: str,
        timeout_s: float,
        log: Path,
        given: str = "",
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._timeout_s = timeout_s
        # The limit is that of `timeout`, so that it holds even if the launcher is killed.
        command = ["timeout", "-s", "KILL", f"{timeout_s:g}", "sh", "-c", line]
        with contextlib.ExitStack() as files:
            stdin = files.enter_context(tempfile.TemporaryFile())
            stdin.write(given.encode())
            stdin.seek(0)
            output = None
            with contextlib.suppress(OSError):
                output = files.enter_context(log.open("ab"))
            self.process = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=output or subprocess.DEVNULL,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(variables or {})},
                start_new_session=True,
            )

    def problem(self) -> str | None:
        """Wait for the command to end, and say how it has failed, if it has."""
        status = self.process.wait()
        if status == -signal.SIGKILL:
            return f"was killed, or took more than {self._timeout_s:g} s"
        return f"ended with status {status}" if status else None

    def kill(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

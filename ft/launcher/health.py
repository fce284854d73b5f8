"""`launch.health_check`: a site's own test, which a node must pass before it joins a group.

The protocol knows nothing of it. A node that is being tested just does not come to the round, and
the others go on without it, as they do without a node that is slow to start.
"""

import time
from collections.abc import Callable

from ft.launcher.config import LaunchConfig
from ft.launcher.coordinator import LaunchEnded, Wait
from ft.launcher.shell_command import ShellCommand
from ft.records.run_dir import RunDir

_FIRST_PAUSE_S = 1.0  # between two tries. It doubles.
_LONGEST_PAUSE_S = 60.0


class HealthCheck:
    """Tests one node.

    Attributes:
        is_due: Whether the node must pass before its next group. Set it when the node is blamed.
    """

    def __init__(self, config: LaunchConfig, run: RunDir, node: str) -> None:
        self.is_due = True
        self._config = config
        self._run = run
        self._node = node
        self._log = run.log_file(f"health_check-{node.replace('/', '_')}")

    def wait_until_healthy(self, wait: Wait, last_progress: Callable[[], float]) -> None:
        """Return once the node may join. Raises `LaunchEnded` if that is of no more use.

        Args:
            wait: Waits for a moment, and returns whether the node is leaving.
            last_progress: Returns when the run last made progress, by `time.monotonic`.
        """
        if not (self._config.health_check and self.is_due):
            return
        began = time.monotonic()
        pause_s = _FIRST_PAUSE_S
        problem = self._test(wait)
        if problem:
            fields = {"node": self._node, "cause": problem, "log": str(self._log)}
            self._run.log_event("unhealthy", **fields)
        while problem:
            # Like a spare, the node may wait for as long as the others train.
            if time.monotonic() - max(began, last_progress()) > self._config.timeout:
                raise LaunchEnded.stopped(
                    f"node {self._node} stops, as its health check {problem} (see {self._log})"
                )
            try_again_at = time.monotonic() + pause_s
            while time.monotonic() < try_again_at and not wait():
                pass
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            problem = self._test(wait)
            if wait():
                raise LaunchEnded.stopped(
                    f"node {self._node} is unhealthy, so it stops with no save"
                )
            if not problem:
                self._run.log_event("healthy", node=self._node)
        self.is_due = False

    def _test(self, wait: Wait) -> str | None:
        """Return how the check fails. A stop cuts it short, as this node may have to save."""
        assert self._config.health_check
        timeout_s = self._config.health_check_timeout
        command = ShellCommand(self._config.health_check, timeout_s, self._log)
        try:
            while command.process.poll() is None:
                if wait():
                    return None
            return command.problem()
        finally:
            command.kill()

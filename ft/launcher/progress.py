"""Follows the run's logs, whichever node wrote them, to see whether the run makes progress."""

import contextlib

from ft.records.polling import Poll
from ft.records.run_dir import RunDir

# Days may pass between two restarts. The ends of the logs are enough to show how far the run got.
_TAIL_BYTES = 1 << 18
_QUIET_READ_EVERY_S = 60.0


class Progress:
    """Knows whether the run has finished, and how many restarts this launcher has left.

    Each new step or checkpoint gives all restarts back. So a run that meets many faults goes on,
    and a run that keeps failing at the same place gives up.
    """

    def __init__(self, run: RunDir, max_restarts: int) -> None:
        self.generation = 0  # the highest in the logs
        self._logs = [run.follow(run.metrics_file), run.follow(run.events_file)]
        self._poll = Poll(run, _QUIET_READ_EVERY_S)
        self._max_restarts = max_restarts
        self._restarts_left = max_restarts
        self._furthest = {"step": 0, "checkpoint": 0}  # the highest step that was made, and saved
        self._finished = False

    def has_finished(self, *, fresh: bool = False) -> bool:
        """Unless it must be `fresh`, a quiet launcher's answer may be a minute old."""
        if fresh or self._poll.is_due():
            self._read_logs()
        return self._finished

    def is_out_of_restarts(self) -> bool:
        self._read_logs()
        return self._restarts_left <= 0

    def spend_restart(self) -> None:
        self._read_logs()
        self._restarts_left -= 1

    def _read_logs(self) -> None:
        rows = []
        for log in self._logs:
            # A shared folder may fail for a moment. That must not end the launcher.
            with contextlib.suppress(OSError):
                log.skip_to_tail(_TAIL_BYTES)
                rows += log.read()
        for row in rows:
            kind = row.get("event", "step")  # a row of metrics has no "event"
            self.generation = max(self.generation, row.get("generation", 0))
            if kind == "finish":
                self._finished = True
            elif kind == "rollback":  # the steps after it count as new ones
                self._furthest = dict.fromkeys(self._furthest, int(row["step"]))
            elif kind in self._furthest and row["step"] > self._furthest[kind]:
                self._furthest[kind] = row["step"]
                self._restarts_left = self._max_restarts

"""Follows the run's logs, whichever node wrote them, to see whether the run makes progress."""

import contextlib
import time
from collections.abc import Callable

from ft.records import jsonl
from ft.records.events import is_usable
from ft.records.polling import Poll
from ft.records.run_dir import RunDir

# Days may pass between two restarts. The ends of the logs are enough to show how far the run got.
_TAIL_BYTES = 1 << 18
_QUIET_READ_EVERY_S = 60.0


class LaunchProgress:
    """Knows whether the run has finished, and how many restarts this launcher has left.

    Each new step or checkpoint gives all restarts back. So a run that meets many faults goes on,
    and a run that keeps failing at the same place gives up.

    Args:
        run: The run to follow.
        max_restarts: How many restarts there are between one new step or checkpoint and the next.
        on_progress: Called at each new step or checkpoint.
    """

    def __init__(self, run: RunDir, max_restarts: int, on_progress: Callable[[], None]) -> None:
        self.generation = 0  # the highest in the logs
        self.last_progress = time.monotonic()
        self._run = run
        self._logs = [run.follow(run.metrics_file), run.follow(run.events_file)]
        self._poll = Poll(run, _QUIET_READ_EVERY_S)
        self._max_restarts = max_restarts
        self._on_progress = on_progress
        self._restarts_left = max_restarts
        self._furthest = {"step": 0, "checkpoint": 0}  # the highest step that was made, and saved
        self._finished = False
        self._had_steps = run.metrics_file.exists()  # before this launch
        self._new_settings_from = 0  # the first step of the last settings that this launch recorded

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

    def has_made_a_step(self) -> bool:
        """Whether the run has completed a step since its settings last changed."""
        self._read_logs()
        if self._new_settings_from:
            return self._furthest["step"] >= self._new_settings_from
        return self._had_steps or self._furthest["step"] > 0

    def record_step(self, step: int) -> None:
        """Learn of a step from the workers themselves, in case the logs cannot be written."""
        self._read_logs()
        self._reach("step", step)

    def _read_logs(self) -> None:
        rows = []
        for log in self._logs:
            # A shared folder may fail for a moment. That must not end the launcher.
            with contextlib.suppress(OSError):
                log.skip_to_tail(_TAIL_BYTES)
                rows += log.read()
        for row in rows:
            if "event" not in row or is_usable(row):
                self._learn_from(row)

    def _learn_from(self, row: jsonl.Row) -> None:
        if isinstance(row.get("generation"), int):
            self.generation = max(self.generation, row["generation"])
        if not isinstance(row.get("step"), int):
            return
        kind = row.get("event", "step")  # a row of metrics has no "event"
        if _ends_the_launch(row):
            # A log that was away is read again from an earlier place, where an old finish may be.
            turns = [row]
            with contextlib.suppress(OSError):
                turns = self._run.key_events("start", "finish", "stop") or turns
            self._finished |= _ends_the_launch(turns[-1])
        elif kind == "rollback":  # the steps after it count as new ones
            self._had_steps = True
            self._new_settings_from = 0  # the step with the spike has fitted
            self._furthest = dict.fromkeys(self._furthest, int(row["step"]))
        elif kind == "decision" and row.get("kind") == "settings":
            self._new_settings_from = row["step"]
        elif kind in self._furthest:
            self._reach(kind, row["step"])

    def _reach(self, kind: str, step: int) -> None:
        if step > self._furthest[kind]:
            self._furthest[kind] = step
            self._restarts_left = self._max_restarts
            self.last_progress = time.monotonic()
            self._on_progress()


def _ends_the_launch(row: jsonl.Row) -> bool:
    """Whether this event says that the run has finished, or has reached `train.stop_at`."""
    return row.get("event") == "finish" or (row.get("event") == "stop" and "planned" in row)

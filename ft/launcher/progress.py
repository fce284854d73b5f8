"""What a launcher learns from the run's logs, whichever node wrote them."""

from ft import jsonl
from ft.rundir import RunDir


class Progress:
    def __init__(self, run: RunDir, restarts: int) -> None:
        self.generation = 0
        self._logs = [jsonl.Follower(f, from_end=True) for f in (run.metrics_file, run.events_file)]
        self._restarts = self._left = restarts
        self._furthest = {"step": 0, "checkpoint": 0}
        self._finished = False

    def has_finished(self) -> bool:
        self._catch_up()
        return self._finished

    def is_spent(self) -> bool:
        """Tells a run that meets many faults, and gets on, from one that fails at one place."""
        self._catch_up()
        return self._left <= 0

    def spend_restart(self) -> None:
        self._catch_up()
        self._left -= 1

    def _catch_up(self) -> None:
        for row in (row for log in self._logs for row in log.read()):
            kind = row.get("event", "step")
            self._finished |= kind == "finish"
            self.generation = max(self.generation, row.get("generation", 0))
            if kind in self._furthest and row["step"] > self._furthest[kind]:
                self._furthest[kind], self._left = row["step"], self._restarts

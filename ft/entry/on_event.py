"""`launch.on_event`: runs the user's command for each incident, milestone and end.

Every launcher follows the event log, so the command does not depend on any one node. The launcher
that first creates an event's file in `notified/` runs it.
"""

import contextlib
import json
import queue
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ft.base import credentials
from ft.base.checksums import checksum
from ft.base.errors import Exit, Fatal, InputError
from ft.launcher.config import LaunchConfig
from ft.launcher.shell_command import ShellCommand
from ft.records import backlog
from ft.records.decisions import read_history
from ft.records.events import INCIDENTS, describe_incident, is_usable
from ft.records.jsonl import Row
from ft.records.polling import Poll
from ft.records.run_dir import RunDir
from ft.records.run_lock import AlreadyRunning

_READ_EVERY_S = 0.5
_QUIET_READ_EVERY_S = 15.0
_WAIT_AT_A_STOP_S = 10.0  # a scheduler may be about to kill the launcher


def text_of(row: Row) -> str | None:
    """Return a sentence about an event, or None if the command is not run for it."""
    match row["event"]:
        case name if name in INCIDENTS:
            return f"{name}: {describe_incident(row)}"
        case "checkpoint" if row.get("milestone"):
            return f"milestone: saved step {row['step']}"
        case "finish":
            return f"finished at step {row['step']}"
        case "error" | "quit":
            return f"{row['event']}: {row['message']}"
    return None


class Notifier:
    """Runs the command on threads of its own: one for the milestones, and one for the rest.

    So an alert does not wait for an evaluation, and evaluations do not pile up.

    Attributes:
        job: What all launchers of this job have in common. Until they have met, this one's own id.
        is_stopping: Set it if the launch ends with status 75.
    """

    def __init__(self, config: LaunchConfig, run: RunDir, job: str) -> None:
        self.job = job
        self.is_stopping = False
        self._config = config
        self._run = run
        self._has_ended = threading.Event()
        self._milestones: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self._others: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self._last_rows: list[Row] = []
        self._stop_reason: Row = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Follow the log while the block runs, and then wait for the commands that are left."""
        if not self._config.on_event:
            yield
            return
        threading.Thread(target=self._follow, daemon=True).start()
        lanes = self._milestones, self._others
        workers = [threading.Thread(target=self._work, args=[each], daemon=True) for each in lanes]
        for worker in workers:
            worker.start()
        try:
            yield
        except AlreadyRunning:
            raise
        except (Fatal, OSError) as error:  # the log may be what has failed, so do not count on it
            status = error.status if isinstance(error, Fatal) else Exit.GAVE_UP
            self.is_stopping = status == Exit.STOPPED
            message = credentials.hide(str(error).partition("\n")[0])
            row = {"time": time.time(), "status": status, "message": message}
            self._last_rows.append(row | {"event": "quit" if self.is_stopping else "error"})
            raise
        finally:
            self._has_ended.set()
            with contextlib.suppress(KeyboardInterrupt):
                for worker in workers:
                    worker.join(_WAIT_AT_A_STOP_S / len(workers) if self.is_stopping else None)
            self._name_dropped_milestones()

    def _follow(self) -> None:
        events = self._run.follow(self._run.events_file)
        poll = Poll(self._run, _QUIET_READ_EVERY_S)
        has_ended = False
        while not has_ended:
            has_ended = self._has_ended.wait(_READ_EVERY_S)
            if has_ended or poll.is_due():
                with contextlib.suppress(OSError):  # the folder may be back at the next look
                    for row in filter(is_usable, events.rows()):
                        self._put_in_its_lane(row)
        for last_row in *self._last_rows, None:
            self._others.put(last_row)
        self._milestones.put(None)

    def _put_in_its_lane(self, row: Row) -> None:
        if row["event"] == "leaving":  # the ranks, which log the stop, may not know its reason
            self._stop_reason = {"reason": row["reason"]} if "reason" in row else {}
        elif row["event"] == "stop":
            self._others.put(self._stop_reason | row)
        elif row["event"] != "error" and text_of(row):
            (self._milestones if row["event"] == "checkpoint" else self._others).put(row)

    def _work(self, lane: "queue.SimpleQueue[Row | None]") -> None:
        while row := lane.get():
            if not self._claim(row):
                continue
            try:
                problem = self._start(row).problem()
            except OSError as error:
                problem = f"cannot be started: {error}"
            if problem:
                self._warn(f"launch.on_event {problem} (see {self._run.log_file('on_event')})")

    def _name_dropped_milestones(self) -> None:
        steps = []
        with contextlib.suppress(queue.Empty, OSError, InputError):
            while row := self._milestones.get_nowait():
                if not self._file_of(row).exists():
                    steps.append(str(row["step"]))
        self._milestones.put(None)
        if steps:
            self._warn(f"launch.on_event had no time here for the milestones {', '.join(steps)}")

    def _warn(self, message: str) -> None:
        self._run.warn(message)
        if self._has_ended.is_set():  # the console has closed
            backlog.warn(message)

    def _claim(self, row: Row) -> bool:
        """Without the folder, every node runs the command. That is better than silence."""
        try:
            file = self._file_of(row)
            file.parent.mkdir(exist_ok=True)
            file.touch(exist_ok=False)
        except (OSError, InputError) as error:
            return not isinstance(error, FileExistsError)
        return True

    def _file_of(self, row: Row) -> Path:
        match row["event"]:
            case "error" | "quit":  # each launcher tells of the job's end in a row of its own
                identity = [self.job, self._run.claims.latest()]
            case "checkpoint":  # a restart may save the same milestone again
                identity = [row["step"], read_history(self._run).in_force(row["step"])]
            case _:
                identity = [row["time"]]
        return self._run.path / "notified" / f"{row['event']}-{checksum(identity)}"

    def _start(self, row: Row) -> ShellCommand:
        assert self._config.on_event
        folder = str(self._run.path.absolute())
        given = json.dumps(row | {"run": folder, "text": f"{folder}: {text_of(row)}"}) + "\n"
        variables = {"RUN": folder, "EVENT": row["event"], "STEP": str(row.get("step", ""))}
        return ShellCommand(
            self._config.on_event,
            self._config.on_event_timeout,
            self._run.log_file("on_event"),
            given,
            {f"FTGPT_{name}": value for name, value in variables.items()},
        )

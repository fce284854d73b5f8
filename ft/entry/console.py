"""What the user sees in the terminal.

The launcher draws it from the run's logs, so it goes on across restarts of the workers, and every
node shows the same.
"""

import contextlib
import itertools
import statistics
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from ft.base import streams
from ft.entry import event_text
from ft.records import jsonl
from ft.records.polling import Poll
from ft.records.run_dir import RunDir

__all__ = ["show"]

_REFRESH_S = 0.5
_QUIET_REFRESH_S = 30.0  # of a quiet launcher whose output is no terminal
_CLOSE_TIMEOUT_S = 30.0  # for the last read of the logs, whose file system may hang
_STATUS_EVERY_S = 10.0  # where the output is no terminal, and so has no progress bar
# These events can come very often, so each is shown at most once in so many seconds for a tier.
_QUIET_S = {"interval": 600.0, "skip": 10.0}
_NODES_LISTED = 8
_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {desc}"


@contextlib.contextmanager
def show(run: RunDir) -> Iterator[None]:
    """Print the run's progress and events, from now until the block ends.

    Args:
        run: The run to follow.
    """
    console = Console(run)
    poll = Poll(run, _QUIET_REFRESH_S)
    done = threading.Event()

    def follow() -> None:
        while not done.wait(_REFRESH_S):
            if sys.stdout.isatty() or poll.is_due():
                console.refresh()
        console.refresh()
        console.close()

    thread = threading.Thread(target=follow, daemon=True)
    with streams.never_fail_or_block():
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join(_CLOSE_TIMEOUT_S)


class Console:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._events = run.follow(run.events_file)
        self._metrics = run.follow(run.metrics_file)
        self._bar: tqdm[Any] | None = None
        self._recent_steps: deque[jsonl.Row] = deque(maxlen=50)
        self._status_printed_at = 0.0
        self._group_description = ""
        self._data_lines: set[str] = set()
        self._shown_at: dict[tuple[str, str], float] = {}  # by event and tier
        # A failure is held back, so that one line can also say where the run resumed.
        self._failure: jsonl.Row | None = None

    def refresh(self) -> None:
        """Show the rows that the logs have gained."""
        rows = []
        # Read the events first. Every step that came before one of them is then read too.
        for log in self._events, self._metrics:
            with contextlib.suppress(OSError):  # the folder may be back at the next refresh
                rows += [row for row in log.read() if isinstance(row.get("time"), int | float)]
        for row in sorted(rows, key=lambda row: row["time"]):
            # A damaged row can lack any field, or have any type in it. It is not shown.
            with contextlib.suppress(Exception):
                if "event" in row:
                    self._show_event(row)
                elif isinstance(row.get("step"), int):
                    self._show_step(row)
        if self._bar is not None:
            with contextlib.suppress(Exception):
                self._bar.refresh()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._show_failure()
        if self._bar is not None:
            self._bar.close()

    def _show_event(self, row: jsonl.Row) -> None:
        match row["event"]:
            case "start":
                self._recent_steps.clear()
                self._show_group(row)
            case "failure" | "hang" if {"rank", "cause"} <= row.keys():
                self._show_failure()
                self._failure = row
            case "restore" | "initialise" if self._failure:
                seconds = row["time"] - self._failure["time"]
                self._show_failure(f"; {event_text.resumed(row)} in {seconds:.1f} s")
            case "initialise" if self._recent_steps:  # a rollback to step 0
                self._print(event_text.resumed(row))
            case "data":  # every restart logs one, but it seldom changes
                for line in (event_text.describe(row) or "").splitlines():
                    if line not in self._data_lines:
                        self._data_lines.add(line)
                        self._print(line)
            case "interval" | "skip" if self._was_just_shown(row):
                pass
            case _:
                if row["event"] == "waiting" and row["reason"] == "too few":
                    self._show_failure()  # no restore will follow it for a while
                if text := event_text.describe(row):
                    self._print(text)

    def _show_group(self, start: jsonl.Row) -> None:
        """Say which ranks are training, if that has changed."""
        count = start["world_size"]
        description = "1 rank" if count == 1 else f"{count} ranks"
        nodes = sorted({worker["node"] for worker in start["workers"]})
        had_several_nodes = " on " in self._group_description
        if len(nodes) > 1 or had_several_nodes:
            description += f" on {', '.join(nodes[:_NODES_LISTED])}"
            if len(nodes) > _NODES_LISTED:
                description += " and more"
        if description != self._group_description:
            self._group_description = description
            self._print(f"{self._run.path}: {description}")

    def _was_just_shown(self, row: jsonl.Row) -> bool:
        key = row["event"], row["tier"]
        if key in self._shown_at and row["time"] - self._shown_at[key] < _QUIET_S[row["event"]]:
            return True
        self._shown_at[key] = row["time"]
        return False

    def _show_failure(self, outcome: str = "") -> None:
        if row := self._failure:
            log = f" (see {row['log']})" if "log" in row else ""
            self._print(f"rank {row['rank']} {row['cause']}{outcome}{log}")
        self._failure = None

    def _show_step(self, row: jsonl.Row) -> None:
        """Show a row of metrics. Any metric but the step may be missing from it."""
        if self._recent_steps and row["step"] <= self._recent_steps[-1]["step"]:
            self._recent_steps.clear()
        self._recent_steps.append(row)
        status = self._status(row)
        if sys.stdout.isatty():
            self._update_bar(row, status)
        is_overdue = self._bar is None and row["time"] - self._status_printed_at >= _STATUS_EVERY_S
        if is_overdue or "val_loss" in row or row["step"] == row.get("last_step"):
            self._status_printed_at = row["time"]
            self._print(status)

    def _update_bar(self, row: jsonl.Row, status: str) -> None:
        if self._bar is None:
            self._bar = tqdm(
                bar_format=_BAR_FORMAT, file=sys.stdout, dynamic_ncols=True, leave=False
            )
        self._bar.n = row["step"]
        self._bar.total = row.get("last_step")
        self._bar.set_description_str(status, refresh=False)

    def _status(self, row: jsonl.Row) -> str:
        last_step = row.get("last_step")
        parts = [f"step {row['step']}/{last_step}" if last_step else f"step {row['step']}"]
        for name, label in ("loss", "loss"), ("val_loss", "val"):
            if isinstance(row.get(name), int | float):
                parts.append(f"{label} {row[name]:.4f}")
        if len(self._recent_steps) < 2:  # the first step after a start is not typical
            return "  ".join(parts)

        if rates := [r["tokens_per_s"] for r in self._recent_steps if r.get("tokens_per_s")]:
            parts.append(f"{statistics.median(rates):,.0f} tok/s")
        if row.get("mfu"):
            parts.append(f"MFU {row['mfu']:.0%}")
        if last_step:
            seconds_left = (last_step - row["step"]) * self._seconds_per_step()
            parts.append(f"{tqdm.format_interval(seconds_left)} left")
        return "  ".join(parts)

    def _seconds_per_step(self) -> float:
        pairs = itertools.pairwise(self._recent_steps)
        return statistics.median(
            (b["time"] - a["time"]) / (b["step"] - a["step"]) for a, b in pairs
        )

    def _print(self, text: str) -> None:
        # A sample or an error may hold any character, even a terminal's control codes.
        text = "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)
        encoding = sys.stdout.encoding or "utf-8"
        tqdm.write(text.encode(encoding, "replace").decode(encoding), file=sys.stdout)
        sys.stdout.flush()

"""Reads what a report needs of a run's logs, and adds what they only imply."""

import collections
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ft.records import jsonl
from ft.records.events import INCIDENTS, TIERS, is_failed_audit, is_usable
from ft.records.jsonl import Row
from ft.records.jsonl import has_number as has_number
from ft.records.run_dir import RunDir
from ft.report.steps import Indices, Steps

RESTORES = ("initialise", "restore")  # the events after which a group is ready to train
FAULTS = ("failure", "hang")

# Every event of these kinds is kept. Checkpoints and audits can come at every step, and are not.
_RARE_EVENTS = {
    *("launch", "start", "regroup", "finish", "held", "released", "sample", "branch"),
    "mismatch",
    *RESTORES,
    *INCIDENTS,
}
_SAVES_KEPT = 1000  # the newest of each tier, from which the planner takes its costs


@dataclass
class RunEvents:
    """A run's steps and events.

    Args:
        parent: For a branch, the `folder` of the run that it comes from, and the `step`.
        steps: Every step, including those that a branch has inherited.
        timed_rows: The rows of `steps` that took this run's time, oldest first.
        events: The events that the report uses, oldest first.
        audits: How many audits have passed.
        last_audit: The step of the newest one.
    """

    parent: dict[str, Any] | None
    steps: Steps
    timed_rows: Indices
    events: list[Row]
    audits: int = 0
    last_audit: int | None = None

    @classmethod
    def read(cls, run: RunDir) -> Self:
        parent = run.environment().get("parent")  # this refuses a folder that is not a run's
        history = cls(parent, Steps.read(run), np.empty(0, np.intp), [])
        history._read_events(run)
        history._find_timed_rows()
        history.events += history._unlogged_initialises() + _unlogged_crashes(history.events)
        history.events.sort(key=lambda row: row["time"])
        history._drop_steps_after_last_restore()
        return history

    def named(self, *names: str) -> list[Row]:
        return [row for row in self.events if row["event"] in names]

    def _read_events(self, run: RunDir) -> None:
        final_steps = set(self.steps.step[self.steps.step == self.steps.last_step].tolist())
        saves = {tier: collections.deque[Row](maxlen=_SAVES_KEPT) for tier in TIERS}
        for row in jsonl.Follower(run.events_file).rows():
            name = row.get("event")
            if name == "checkpoint":
                tier = row.get("tier")
                if tier == "disk" and is_usable(row) and row["step"] in final_steps:
                    self.events.append(row)  # the ledger needs each save of a last step
                elif tier in TIERS:
                    saves[tier].append(row)
            elif name == "audit":
                self.audits += 1
                self.last_audit = row.get("step")
            elif isinstance(name, str) and name in _RARE_EVENTS and is_usable(row):
                self.events.append(_with_ranks_by_node(row) if name == "start" else row)
        self.events += [row for rows in saves.values() for row in rows if is_usable(row)]
        self.events.sort(key=lambda row: row["time"])

    def _find_timed_rows(self) -> None:
        is_own = ~np.isnan(self.steps.time)
        if branches := self.named("branch"):
            is_own &= self.steps.time > branches[-1]["time"]
        elif self.parent:  # the events are lost
            is_own &= self.steps.step > self.parent["step"]
        rows = np.flatnonzero(is_own)
        self.timed_rows = rows[np.argsort(self.steps.time[rows], kind="stable")]

    def _unlogged_initialises(self) -> list[Row]:
        """Return an `initialise` event for each group that made step 1 and did not log one.

        A loop without `ft.Session` may not log it. Without it, the start-up would never end.
        """
        times = self.steps.time[self.timed_rows]
        events = self.named("start", *RESTORES)
        ends = [row["time"] for row in events[1:]] + [math.inf]
        added = []
        for row, end in zip(events, ends, strict=False):
            first = np.searchsorted(times, row["time"])
            if row["event"] != "start" or first == len(times) or times[first] >= end:
                continue
            if self.steps.step[self.timed_rows[first]] == 1:
                just_before = math.nextafter(times[first], -math.inf)
                added.append({"event": "initialise", "step": 0, "time": just_before})
        return added

    def _drop_steps_after_last_restore(self) -> None:
        """If the run has gone back and made no step since, no row shows that yet."""
        restores = self.named(*RESTORES)
        if restores and len(self.steps.time) and restores[-1]["time"] > self.steps.time[-1]:
            self.steps.kept &= self.steps.step <= restores[-1]["step"]


def _with_ranks_by_node(start: Row) -> Row:
    """Replace the list of workers, which is long in a large job, with a count for each node."""
    workers = start.pop("workers", [])
    return start | {"ranks": collections.Counter(str(worker.get("node")) for worker in workers)}


def _unlogged_crashes(events: list[Row]) -> list[Row]:
    """Return a `crash` event for each group that never logged its end before the next one started.

    That happens when the whole job is killed, and at every failure under torchrun.
    """
    crashes = []
    is_running = False
    for row in events:
        if row["event"] == "start":
            if is_running:
                crashes.append({"event": "crash", "time": row["time"]})
            is_running = True
        elif ends_a_group(row):
            is_running = False
    return crashes


def ends_a_group(row: Row) -> bool:
    return row["event"] in ("stop", "regroup", "finish", *FAULTS) or is_failed_audit(row)

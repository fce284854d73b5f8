"""Assigns each second of a run's wall time to one use, from the run's logs alone.

We go through the rows in order of time. A row that ends an activity assigns all the time since the
previous such row. So there are no gaps, and the uses add up to the wall time wherever the logs end.
"""

import array
from enum import StrEnum
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ft.records import jsonl
from ft.records.events import is_rehearsals_finding
from ft.records.run_dir import RunDir
from ft.report.run_events import FAULTS, RESTORES, RunEvents
from ft.report.steps import Floats, Indices


class Use(StrEnum):
    """What time was spent on. The values are the labels in the report."""

    USEFUL = "useful steps"
    START_UP = "start-up"
    STALL = "checkpoint stalls"
    DETECTION = "detection"
    RESTART = "restart"
    REPEATED = "repeated work"
    EVALUATION = "evaluation"
    DOWN = "not running"


USES = list(Use)


class _Transition(NamedTuple):
    """What an event says about the time around it."""

    before: Use  # the use of the time that led up to the event
    after: Use | None  # the use of the time that follows, or None if training follows


_TRANSITIONS = {
    "failure": _Transition(Use.DETECTION, Use.RESTART),
    "hang": _Transition(Use.DETECTION, Use.RESTART),
    # A group that starts in the middle of training means a failure, which torchrun does not log.
    "start": _Transition(Use.DETECTION, Use.RESTART),
    "stop": _Transition(Use.STALL, Use.RESTART),
    "regroup": _Transition(Use.STALL, Use.RESTART),
    "spike": _Transition(Use.REPEATED, Use.RESTART),
    "mismatch": _Transition(Use.REPEATED, Use.RESTART),
    "corruption": _Transition(Use.REPEATED, Use.RESTART),
    "initialise": _Transition(Use.RESTART, None),
    "restore": _Transition(Use.RESTART, None),
    # After the last save, the run generates a sample and computes its digest.
    "finish": _Transition(Use.EVALUATION, Use.DOWN),
    # A chaos trial holds the run at its step gate, until the event `released`.
    "held": _Transition(Use.STALL, Use.DOWN),
}
_RECOVERY_USES = (Use.DETECTION, Use.RESTART, Use.START_UP, Use.DOWN)


class Recovery(NamedTuple):
    """A restore that followed a failure."""

    tier: str  # where the checkpoint came from; starting again from step 0 counts as `disk`
    seconds: float  # since training was interrupted, without any time between two launches


class Ledger:
    """A run's history, and the use of each second in it. Make one with `Ledger.of(run)`.

    The wall time is cut into spans with no gaps. A long run has millions, so they are in arrays.

    Attributes:
        edges: The Unix times between the spans. Span `i` is from `edges[i]` to `edges[i + 1]`.
        uses: The use of each span, as an index into `USES`.
        seconds: The total time of each use.
    """

    def __init__(self, history: RunEvents) -> None:
        self.history = history
        self.edges, self.uses = _Spans(history).assign_all()
        totals = np.bincount(self.uses, np.diff(self.edges), minlength=len(USES))
        self.seconds: dict[Use, float] = dict(zip(USES, map(float, totals), strict=True))

    @classmethod
    def of(cls, run: RunDir) -> Self:
        return cls(RunEvents.read(run))

    @property
    def wall_s(self) -> float:
        return float(self.edges[-1] - self.edges[0])

    @property
    def goodput(self) -> float:
        return self.seconds[Use.USEFUL] / (self.wall_s or 1)

    def events(self, *names: str) -> list[jsonl.Row]:
        return self.history.named(*names)

    def recoveries(self) -> list[Recovery]:
        """Return every restore that followed a failure, a hang or a crash."""
        recoveries = []
        has_failed = False
        for row in self.events("crash", *FAULTS, *RESTORES):
            is_restore = row["event"] in RESTORES
            if has_failed and is_restore:
                seconds = self._seconds_recovering(until=row["time"])
                recoveries.append(Recovery(row.get("source", "disk"), seconds))
            has_failed = not is_restore
        return recoveries

    def _seconds_recovering(self, until: float) -> float:
        """Add up the spans from `until` back to the last training, except those not running."""
        seconds = 0.0
        index = min(int(np.searchsorted(self.edges[1:], until)), len(self.uses) - 1)
        while index >= 0 and USES[self.uses[index]] in _RECOVERY_USES:
            if USES[self.uses[index]] is not Use.DOWN:
                seconds += float(min(self.edges[index + 1], until) - self.edges[index])
            index -= 1
        return seconds


class _Spans:
    """Goes through a history, and cuts its time into the spans of a `Ledger`."""

    def __init__(self, history: RunEvents) -> None:
        self._history = history
        self._edges = array.array("d")
        self._uses = array.array("b")
        self._idle_use: Use | None = Use.START_UP  # what the run waits for; None while it trains
        self._final_step: float | None = None  # the run's last step, right after that step

    def assign_all(self) -> tuple[Floats, NDArray[np.int8]]:
        """Return the edges and the uses."""
        rows = self._history.timed_rows
        times = self._history.steps.time[rows]
        done = 0
        for event in self._history.events:
            before_event = int(np.searchsorted(times, event["time"], side="right"))
            self._assign_steps(rows[done:before_event])
            done = before_event
            self._assign_event(event)
        self._assign_steps(rows[done:])
        return np.asarray(self._edges or [0.0]), np.asarray(self._uses, np.int8)

    def _assign_event(self, row: jsonl.Row) -> None:
        event = row["event"]
        time: float = row["time"]
        # A `launch` is logged after the imports, and `began` is when its process started.
        began = min(row.get("began", time), time)
        if not self._edges:
            if event not in ("launch", *_TRANSITIONS):
                return
            self._edges.append(began)

        if event == "launch":
            self._assign(Use.DOWN, until=began)
            self._assign(Use.START_UP, until=time)
            self._idle_use = Use.START_UP
        elif event == "released":
            self._assign(Use.DOWN, until=time)
            self._idle_use = None
        elif event == "checkpoint":
            # The run waits for its final save, and no later step reports that wait.
            if row.get("tier") == "disk" and row["step"] == self._final_step:
                self._assign(self._idle_use or Use.STALL, until=time)
        elif event in _TRANSITIONS and not is_rehearsals_finding(row):
            self._assign_transition(_TRANSITIONS[event], time)

    def _assign_transition(self, transition: _Transition, time: float) -> None:
        """Assign the time up to an event, and note the use of the time that follows it."""
        if self._idle_use in (Use.START_UP, Use.RESTART):
            # A new failure during a start-up or a restart only makes that one longer.
            self._assign(self._idle_use, until=time)
            if transition.after is Use.RESTART:
                return
        else:
            self._assign(transition.before, until=time)
        self._idle_use = transition.after

    def _assign_steps(self, rows: Indices) -> None:
        """Split each step's time: the stall of the previous save, then work, then evaluation."""
        if not len(rows):
            return
        steps = self._history.steps
        ends = steps.time[rows]
        if not self._edges:
            self._edges.append(ends[0])
        starts = np.append(self._edges[-1], ends[:-1])
        stall_ends = np.minimum(starts + np.nan_to_num(steps.stall_s[rows]), ends)
        work_ends = np.minimum(ends - np.nan_to_num(steps.eval_s[rows]), ends)

        # A row for each step, and a column for each of its three parts.
        edges = np.stack([stall_ends, work_ends, ends], axis=1)
        uses = np.empty(edges.shape, np.int8)
        uses[:] = [USES.index(use) for use in (Use.STALL, Use.USEFUL, Use.EVALUATION)]
        uses[~steps.kept[rows], 1] = USES.index(Use.REPEATED)

        rising_edges = np.maximum.accumulate(np.append(self._edges[-1], edges))
        has_length = rising_edges[1:] > rising_edges[:-1]
        self._edges.frombytes(rising_edges[1:][has_length].tobytes())
        self._uses.frombytes(uses.ravel()[has_length].tobytes())
        last = rows[-1]
        self._final_step = steps.step[last] if steps.step[last] == steps.last_step[last] else None

    def _assign(self, use: Use, until: float) -> None:
        """Give `use` all the time up to `until` that has no use yet."""
        if until > self._edges[-1]:
            self._edges.append(until)
            self._uses.append(USES.index(use))

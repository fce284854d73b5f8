"""Lays out the chart of what the job and each node did when. The template draws it as SVG."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ft.report.charts import Axis
from ft.report.ledger import USES, Ledger, Use
from ft.report.run_events import ends_a_group

_LEFT = 90
_RIGHT = 990


@dataclass
class Bar:
    left: float
    right: float
    text: str


class Timeline:
    """The chart's parts, in pixels of an SVG that is 1,000 wide.

    Attributes:
        axis: From Unix time to x.
        labels: The x and the text of each label on that axis.
        job: Bars, each with its use, left edge and right edge.
        nodes: For each node, bars for the times in which it was in a group.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.axis = Axis(ledger.edges[0], ledger.edges[-1], _LEFT, _RIGHT)
        self.labels = _labels(ledger.wall_s, self.axis)
        self.job = _job_bars(ledger)
        self.nodes = _node_bars(ledger, self.axis)


def _labels(wall_s: float, axis: Axis) -> list[tuple[float, str]]:
    if wall_s < 10 * 60:
        unit, unit_s = "s", 1
    elif wall_s <= 5 * 3600:
        unit, unit_s = "min", 60
    elif wall_s <= 5 * 86400:
        unit, unit_s = "h", 3600
    else:
        unit, unit_s = "d", 86400
    ticks = Axis(0, wall_s / unit_s, _LEFT, _RIGHT).ticks()
    return [(axis(axis.low + tick * unit_s), f"{tick:g} {unit}") for tick in ticks]


def _job_bars(ledger: Ledger) -> list[tuple[Use, int, int]]:
    """A column of pixels may cover many spans. It shows the use that has the most time in it."""
    if not ledger.wall_s:
        return []
    column_edges = np.linspace(ledger.edges[0], ledger.edges[-1], _RIGHT - _LEFT + 1)
    lengths = np.diff(ledger.edges)
    seconds_by_use = []
    for index in range(len(USES)):
        total_so_far = np.append(0, np.cumsum(np.where(ledger.uses == index, lengths, 0)))
        seconds_by_use.append(np.diff(np.interp(column_edges, ledger.edges, total_so_far)))

    bars = []
    left = _LEFT
    for index, neighbours in itertools.groupby(np.argmax(seconds_by_use, axis=0)):
        right = left + len(list(neighbours))
        bars.append((USES[index], left, right))
        left = right
    return bars


def _node_bars(ledger: Ledger, axis: Axis) -> dict[str, list[Bar]]:
    """Return a bar for each group that a node was in. Bars that touch are joined into one."""
    bars_by_node: dict[str, list[Bar]] = {}
    starts = ledger.events("start")
    for start, end in zip(starts, _last_signs_of_life(ledger), strict=True):
        left, right = axis(start["time"]), min(axis(end), _RIGHT)
        for node, ranks in start["ranks"].items():
            bars = bars_by_node.setdefault(node, [])
            if bars and left - bars[-1].right < 0.5:
                bars[-1] = Bar(bars[-1].left, right, "several groups")
            else:
                text = f"generation {start.get('generation')}: {ranks} of its ranks"
                bars.append(Bar(left, right, text))
    return dict(sorted(bars_by_node.items()))


def _last_signs_of_life(ledger: Ledger) -> list[float]:
    """Return, for each `start` event, the last time at which that group logged something."""
    ends: list[float] = []
    has_ended = True
    for row in ledger.history.events:
        if row["event"] == "start":
            ends.append(row["time"])
            has_ended = False
        elif not has_ended:
            if "generation" in row:  # the ranks logged this, and not their launcher
                ends[-1] = row["time"]
            has_ended = ends_a_group(row)

    step_times = ledger.history.steps.time[ledger.history.timed_rows]
    next_starts = [row["time"] for row in ledger.events("start")[1:]] + [math.inf]
    for index, next_start in enumerate(next_starts[: len(ends)]):
        steps_before = np.searchsorted(step_times, next_start)
        if steps_before:
            ends[index] = max(ends[index], step_times[steps_before - 1])
    return ends

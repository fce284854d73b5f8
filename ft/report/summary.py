"""Describes a run in a few lines of text. The HTML page uses the same phrases."""

import collections
import math
import time

from ft.records import scores
from ft.records.events import INCIDENTS
from ft.records.run_dir import RunDir
from ft.report.ledger import Ledger, Use
from ft.report.run_events import RunEvents
from ft.report.units import duration as duration
from ft.report.units import printable


def text(run: RunDir, ledger: Ledger) -> str:
    """Return a headline, a table with the seconds and the share of each use, and any scores."""
    history = ledger.history
    lines = [f"{run.path}: {state(history)}; {count_incidents(history)}"]
    if history.parent:
        lines.append(origin(history))
    lines.append("")
    totals: list[tuple[str, float]] = [(use, ledger.seconds[use]) for use in Use]
    totals.append(("all", ledger.wall_s))
    for name, seconds in totals:
        share = seconds / (ledger.wall_s or 1)
        lines.append(f"{name:18}{seconds:12,.1f} s {share:7.1%}")
    if results := scores.read(run):
        lines += ["", *map(str, results)]
    return "\n".join(map(printable, lines))


def origin(history: RunEvents) -> str:
    """Return a sentence about a branch's parent, or nothing if the run is not a branch."""
    if not history.parent:
        return ""
    folder, step = history.parent["folder"], history.parent["step"]
    return (
        f"It is a branch of {folder} at step {step:,}. The inherited steps took none of its time."
    )


def state(history: RunEvents) -> str:
    """Return how far the run has come, such as `stopped at step 40 of 100`."""
    progress = _progress(history)
    starts_and_ends = history.named("start", "stop", "finish", "branch")
    last_event = starts_and_ends[-1]["event"] if starts_and_ends else None
    if last_event == "finish":
        return f"finished {progress}"
    if last_event in ("stop", "branch"):
        return f"stopped {progress}"
    times = [row["time"] for row in history.events[-1:]]
    times += history.steps.time[history.timed_rows[-1:]].tolist()
    if not times:
        return f"unfinished {progress}"
    return f"unfinished {progress}, last heard from {duration(time.time() - max(times))} ago"


def _progress(history: RunEvents) -> str:
    row = history.steps.newest_kept()
    if row is None:
        return "with no step in its metrics"
    step, last_step = history.steps.step[row], history.steps.last_step[row]
    if math.isnan(last_step):
        return f"at step {step:,.0f}"
    return f"at step {step:,.0f} of {last_step:,.0f}"


def count_incidents(history: RunEvents) -> str:
    """Return a phrase such as `2 failures, 1 hang; 9 audits passed, the last at step 900`."""
    counts = collections.Counter(row["event"] for row in history.events)
    phrases = []
    for name in INCIDENTS:
        if counts[name] == 1:
            phrases.append(f"1 {name}")
        elif counts[name] > 1:
            plural = {"crash": "crashes", "unhealthy": "unhealthy"}.get(name, f"{name}s")
            phrases.append(f"{counts[name]:,} {plural}")
    listed = ", ".join(phrases) or "no incidents"
    if not history.audits:
        return listed
    passed = "1 audit" if history.audits == 1 else f"{history.audits:,} audits"
    return f"{listed}; {passed} passed, the last at step {history.last_audit}"

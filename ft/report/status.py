"""Where a run is now, from the ends of its logs. The work does not grow with the run's length.

This takes no lock. The run's lock would tell a live run from a dead one, but a launch at that very
moment would find it taken, and be refused. So a run that has not logged its end counts as running
until it has logged nothing for too long.
"""

import itertools
import statistics
import time
from pathlib import Path
from typing import Any

from ft.base.errors import Exit
from ft.records import jsonl, metric_rows
from ft.records.audit_record import audited_step
from ft.records.events import INCIDENTS, TIERS, describe_incident, is_usable
from ft.records.jsonl import Row, has_number
from ft.records.run_dir import RunDir

FORMAT = 1
METRICS_BYTES = 1 << 20  # how much of the end of each log is read
EVENTS_BYTES = 1 << 22

_RECENT_STEPS = 50  # the speed is the median of this many
# A run is silent after this long, or after three times its longest recent step if that is more.
_PATIENCE_S = 120.0
_START_UP_PATIENCE_S = 900.0  # before a group's first step, which may have to compile
_BEGINNINGS = ("launch", "start")
_ENDINGS = ("stop", "finish", "branch", "error", "quit")
_RESTORES = ("initialise", "restore")


def read(run: RunDir) -> dict[str, Any]:
    """Return the fields that docs/reference.md lists. Whatever is unknown is None."""
    environment = run.environment()
    events_offset = max(jsonl.size(run.events_file) - EVENTS_BYTES, 0)
    events = jsonl.Follower(run.events_file, events_offset).read()
    events = [row for row in events if is_usable(row) and has_number(row, "time")]
    logged_steps = _last_metrics(run)
    if not events and (progress := run.progress()).digest:  # the log was deleted
        written_at = run.claims.path(run.claims.latest()).stat().st_mtime
        finish = {"step": progress.finished_step, "digest": progress.digest}
        events = [{"event": "finish", "time": written_at, **finish}]

    start = _newest(events, "start") or _find_start(run.events_file, events + logged_steps[-1:])
    ending = _ending(events, logged_steps)
    step = _current_step(events, logged_steps)
    steps = [row for row in logged_steps if step is not None and row["step"] <= step]
    last_step = _newest_number(logged_steps, "last_step")
    step_times = _step_times(logged_steps)
    step_s = statistics.median(step_times[-_RECENT_STEPS:]) if step_times else None

    last_heard = max((row["time"] for row in events[-1:] + logged_steps[-1:]), default=None)
    quiet_s = None if last_heard is None else max(time.time() - last_heard, 0)
    is_quiet = quiet_s is None or quiet_s > _patience_s(events, logged_steps, step_times)
    since_start = itertools.takewhile(lambda row: row["event"] not in _BEGINNINGS, reversed(events))
    requests = [row for row in since_start if row["event"] in ("leaving", "stop")]
    is_in_this_launch = start and _newest(events, *_BEGINNINGS) in (start, None)
    state = _state(ending, start if is_in_this_launch else None, requests, is_quiet)

    return {
        "format": FORMAT,
        "run": str(run.path),
        "run_id": environment["run_id"],
        "parent": environment.get("parent"),
        "state": state,
        "stopped_by": _reason_in(requests) if state == "stopped" else None,
        "quiet_s": quiet_s,
        "step": step,
        "last_step": last_step,
        "loss": _newest_number([row for row in steps if row["step"] == step], "loss"),
        "val_loss": _newest_number(steps, "val_loss"),
        "step_s": step_s,
        "tokens_per_s": _recent_median(logged_steps, "tokens_per_s"),
        "left_s": 0.0 if state == "finished" else _seconds_left(step, last_step, step_s),
        "world_size": start["world_size"] if start else _newest_number(steps, "world_size"),
        "nodes": _nodes(start),
        "checkpoints": _checkpoints(events, has_ended=state in ("stopped", "finished")),
        "audited_step": audited_step(run),
        "last_incident": _last_incident(events),
        "events_since": events[0]["time"] if events and events_offset else None,
        "digest": ending.get("digest") if ending else None,
        "error": ending.get("message") if ending and state == "failed" else None,
    }


def _last_metrics(run: RunDir) -> list[Row]:
    offset = max(jsonl.size(run.metrics_file) - METRICS_BYTES, 0)
    rows = metric_rows.usable_metrics(jsonl.Follower(run.metrics_file, offset).rows())
    return [row for row in rows if has_number(row, "time") and has_number(row, "step")]


def _newest(events: list[Row], *names: str) -> Row | None:
    return next((row for row in reversed(events) if row["event"] in names), None)


def _newest_number(rows: list[Row], key: str) -> Any:
    return next((row[key] for row in reversed(rows) if has_number(row, key)), None)


def _recent_median(rows: list[Row], key: str) -> float | None:
    values = [row[key] for row in rows[-_RECENT_STEPS:] if has_number(row, key)]
    return statistics.median(values) if values else None


def _find_start(log: Path, recent_rows: list[Row]) -> Row | None:
    """Find the `start` event of the newest group, which may lie far back, by bisection.

    It is the first row of its generation, and the generations rise through the log.
    """
    generation = _newest_number(recent_rows, "generation")
    if generation is None:
        return None

    def first_ranks_row(offset: int) -> Row:
        rows = itertools.islice(jsonl.Follower(log, offset).rows(), 1000)
        return next((row for row in rows if has_number(row, "generation")), {})

    low, high = 0, jsonl.size(log)
    while low < high:
        middle = (low + high) // 2
        if first_ranks_row(middle).get("generation", generation) < generation:
            low = middle + 1
        else:
            high = middle
    # A rank that had been replaced may have logged late, so the event may lie a little earlier.
    nearby = itertools.islice(jsonl.Follower(log, max(low - (1 << 18), 0)).rows(), 10_000)
    for row in nearby:
        if row.get("event") == "start" and row.get("generation") == generation:
            return row if is_usable(row) else None
    return None


def _ending(events: list[Row], steps: list[Row]) -> Row | None:
    """Return the event with which the run ended, unless it has gone on since."""
    event = _newest(events, *_BEGINNINGS, *_ENDINGS)
    if not event or event["event"] in _BEGINNINGS or _has_stepped_since(event, steps):
        return None
    if event["event"] == "error" and event.get("status") == Exit.BAD_INPUT:
        earlier = _newest(events, *(name for name in _ENDINGS if name != "error"))
        if earlier and not _has_stepped_since(earlier, steps):
            return earlier  # the launch was refused, so the run is where it was
    return event


def _has_stepped_since(event: Row, steps: list[Row]) -> bool:
    """Go by the generations where they differ, because the clocks of two nodes may disagree."""
    if not steps:
        return False
    step = steps[-1]
    have_generations = has_number(step, "generation") and has_number(event, "generation")
    if have_generations and step["generation"] != event["generation"]:
        return bool(step["generation"] > event["generation"])
    return bool(step["time"] > event["time"])


def _current_step(events: list[Row], steps: list[Row]) -> int | None:
    """Return the last logged step, or the step that the run has gone back to since."""
    event = _newest(events, *_RESTORES, *_ENDINGS)
    if event and isinstance(event.get("step"), int) and not _has_stepped_since(event, steps):
        return event["step"]
    return steps[-1]["step"] if steps else None


def _step_times(steps: list[Row]) -> list[float]:
    """Return the seconds that each step took, except a group's first, which includes a restart."""
    return [
        (row["time"] - before["time"]) / (row["step"] - before["step"])
        for before, row in itertools.pairwise(steps)
        if row["step"] > before["step"] and row.get("generation") == before.get("generation")
    ]


def _seconds_left(step: int | None, last_step: int | None, step_s: float | None) -> float | None:
    if step is None or last_step is None or step_s is None:
        return None
    return max(last_step - step, 0) * step_s


def _patience_s(events: list[Row], steps: list[Row], step_times: list[float]) -> float:
    beginning = _newest(events, *_BEGINNINGS)
    is_starting = beginning and not _has_stepped_since(beginning, steps)
    least_s = _START_UP_PATIENCE_S if is_starting else _PATIENCE_S
    return max(least_s, 3 * max(step_times, default=0))


def _state(ending: Row | None, start: Row | None, requests: list[Row], is_quiet: bool) -> str:
    if not ending:
        return "silent" if is_quiet else "running"
    if ending["event"] == "finish":
        return "finished"
    if ending["event"] == "error" or (ending["event"] == "quit" and not requests):
        return "failed"
    # If only some nodes asked to stop, the others are about to form a new group.
    leaving = {*ending.get("nodes", []), *(row.get("node") for row in requests)}
    is_of_some = "nodes" in ending or ending["event"] == "quit"
    some_stay = is_of_some and not leaving.issuperset(_nodes(start) or [])
    return "running" if some_stay and not is_quiet else "stopped"


def _reason_in(requests: list[Row]) -> str | None:
    return next((row["reason"] for row in requests if "reason" in row), None)


def _nodes(start: Row | None) -> list[str] | None:
    workers = start.get("workers") if start else None
    if not isinstance(workers, list):
        return None
    return sorted({str(worker.get("node")) for worker in workers if isinstance(worker, dict)})


def _checkpoints(events: list[Row], has_ended: bool) -> dict[str, Row | None]:
    """Return each tier's newest save that the run has not gone back behind since."""
    newest: dict[str, Row | None] = dict.fromkeys(TIERS)
    tiers = ("disk",) if has_ended else TIERS  # a run frees its RAM when it ends
    last_valid = float("inf")
    for row in reversed(events):
        if row["event"] in _RESTORES:
            last_valid = min(last_valid, row["step"])
        elif row["event"] == "decision" and has_number(row, "step"):
            last_valid = min(last_valid, row["step"] - 1)
        elif row["event"] == "checkpoint" and row["tier"] in tiers and row["step"] <= last_valid:
            newest[row["tier"]] = newest[row["tier"]] or {"step": row["step"], "time": row["time"]}
    return newest


def _last_incident(events: list[Row]) -> Row | None:
    row = _newest(events, *(set(INCIDENTS) - {"stop"}))  # the state tells of a stop
    if not row:
        return None
    return {"event": row["event"], "time": row["time"], "text": describe_incident(row)}

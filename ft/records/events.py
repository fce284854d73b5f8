"""The table of the events in `events.jsonl`: their fields, and what each reader makes of them.

Events are for people, and no result depends on them. A damaged row can still be valid JSON, so
each reader keeps only the rows that `is_usable` passes. A loop may log events of its own.
"""

import collections
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Annotated, Any, Literal, get_args

import msgspec

from ft.records.jsonl import Row

Tier = Literal["memory", "peer", "disk"]
TIERS: tuple[str, ...] = get_args(Tier)
_Count = Annotated[int, msgspec.Meta(gt=0)]


class Index(Enum):
    """Which rows of an event `key_events` keeps for a restart."""

    NONE = auto()
    ALL = auto()
    LATEST = auto()  # only the last one before each of the others


@dataclass(frozen=True)
class Event:
    """One kind of event. Every row also has `time`, and a rank's rows have `generation`.

    Args:
        required: The fields without which a row is of no use, and their types.
        optional: The other fields.
        index: Which rows a restart needs.
        incident: If the event is an incident, its text in the report, `ftgpt status` and W&B.
    """

    required: Mapping[str, Any] = field(default_factory=dict)
    optional: Mapping[str, Any] = field(default_factory=dict)
    index: Index = Index.NONE
    incident: str | None = None


_BLAME = {"rank": int, "node": str, "cause": str, "pid": int, "log": str}
_COSTS = {"cost_s": float, "flush_s": float}

EVENTS = {
    # A command found no other node running. It was started at the time `began`.
    "launch": Event(optional={"began": float}),
    # A group of ranks has formed. Each of the `workers` has a `rank`, a `pid` and a `node`.
    "start": Event({"world_size": int}, {"workers": list[dict[str, Any]]}, Index.ALL),
    # The ranks are ready to train: from the first weights, or from the slowest tier `source`.
    "initialise": Event({"step": int}, {"parameters": int, "init_from": Any}, Index.ALL),
    "restore": Event({"step": int}, {"source": Tier}, Index.ALL),
    # The `epochs` of each source that the run takes, and whether it validates only on its `tail`.
    "data": Event({"epochs": dict[str, float], "tail": bool}),
    # The run was branched from the folder `parent`.
    "branch": Event({"step": int}, {"parent": str}, Index.ALL),
    # A save is complete, or was skipped, or `auto` has chosen the seconds between two saves.
    "checkpoint": Event(
        {"step": int, "tier": Tier}, _COSTS | {"milestone": bool, "dir": str}, Index.LATEST
    ),
    "skip": Event({"step": int, "tier": Tier}),
    "interval": Event(
        _COSTS,
        {"tier": Tier, "seconds": float, "rule": str, "mtbf_s": float, "failures": int},
        Index.LATEST,
    ),
    # A rank has died or raised an error, or its node is lost.
    "failure": Event(
        optional=_BLAME | {"raised": str | None, "out_of_memory": bool},
        index=Index.ALL,
        incident="rank {rank} on {node} {cause}",
    ),
    "hang": Event(
        {"phase": str, "step": int},
        _BLAME | {"seconds": float},
        Index.ALL,
        incident="rank {rank} on {node} {cause}",
    ),
    # No log has this event. The report adds it where a group started and the last had not ended.
    "crash": Event(
        incident="the previous group ended without logging why, as when the whole job is killed"
    ),
    "straggler": Event(
        optional={"rank": int, "node": str, "step": int, "ratio": float, "seconds": float},
        incident="rank {rank} on {node} is slow",
    ),
    # The watchdog's timeout for each phase, for the settings whose hash is `workload`.
    "limits": Event(
        {"workload": str, "seconds": dict[str, float]}, {"world_size": _Count}, Index.LATEST
    ),
    # A node is in no group. The `reason` is `joining`, `spare`, `unfit`, `cut off` or `too few`.
    "waiting": Event({"node": str, "reason": str}),
    # A node has failed its `launch.health_check`, and has passed it again.
    "unhealthy": Event(
        {"node": str, "cause": str},
        {"log": str},
        incident="node {node} stays out, as its health check {cause}",
    ),
    "healthy": Event({"node": str}),
    # A node's standbys are ready.
    "standby": Event(optional={"node": str, "pids": list[int], "seconds": float}),
    # A loss or a norm is null if it is not finite.
    "spike": Event(
        optional={"step": int, "loss": float | None, "grad_norm": float | None, "reason": str},
        incident="step {step}: {reason}",
    ),
    # A step has passed its audit.
    "audit": Event(optional={"step": int}, index=Index.LATEST),
    # The steps after `step`, up to `last`, gave the same bits after a restore as without one.
    "rehearsal": Event({"step": int, "last": int}),
    # After a restore, `step` gave the fingerprint `again`, and not the `first`. The cause is open.
    "mismatch": Event({"step": int}, {"restored": int, "first": str, "again": str}),
    # An audit has a `cause`, and perhaps a culprit. A triage has its `spike`, the `first`
    # fingerprint, and `again`. Or a rehearsal has cleared the restore after a `mismatch`, whose two
    # times were `alike` if they had one launch and one number of ranks.
    "corruption": Event(
        optional=_BLAME | {"step": int, "spike": int, "first": Any, "again": Any, "alike": bool},
        index=Index.ALL,
        incident="step {step} gave different bits the second time",
    ),
    "rollback": Event(
        optional={"step": int, "spike": int, "start": int, "end": int, "report": str},
        incident="back to step {step}, without the positions from {start} to before {end}",
    ),
    # The ranks have halted so that another group can form, and that group has another size.
    "regroup": Event(optional={"step": int, "nodes": list[str]}, index=Index.ALL),
    "resize": Event(
        {"world_size": int},
        {"step": int, "before": int},
        Index.ALL,
        incident="the number of ranks goes from {before} to {world_size}",
    ),
    # A row of decisions.jsonl. `history.FIELDS_BY_KIND` has its other fields. One that is
    # `planned` is a stage, which has no row there.
    "decision": Event(optional={"kind": str, "step": int}, index=Index.ALL),
    "inject": Event(optional={"kind": str, "rank": int, "step": int, "phase": str, "pid": int}),
    # The ranks wait at a test's step gate, and go on.
    "held": Event(optional={"step": int, "serial": int}),
    "released": Event(optional={"step": int}),
    # The seconds of a step in each of its `parts`, and in the slowest `operators`.
    "profile": Event(
        {"folder": str, "first": int, "last": int, "operators_s": float},
        {"parts": dict[str, float], "operators": dict[str, float]},
    ),
    "warning": Event({"message": str}),
    # Other versions or another processor, on all nodes or only on `nodes`. Or other source files.
    "stack_changed": Event({"stack": dict[str, Any]}, {"nodes": list[str]}, Index.ALL),
    "code_changed": Event(optional={"files": list[str]}),
    "sample": Event({"text": str}, {"step": int}),
    # A node has been asked to stop, and the step has been saved for the `nodes` that were.
    # The `reason` is `launch.time_limit` or `ftgpt stop`. A signal gives none.
    "leaving": Event({"node": str}, {"reason": str}),
    # A stop that is `planned` is that of `train.stop_at`.
    "stop": Event(
        optional={"step": int, "nodes": list[str], "planned": bool, "reason": str},
        index=Index.ALL,
        incident="saved step {step} on request",
    ),
    # A launcher has ended with status 75 and no save, or has given up.
    "quit": Event({"message": str}),
    "error": Event(optional={"status": int, "message": str}),
    "finish": Event({"step": int}, {"digest": str}, Index.ALL),
}
INCIDENTS = tuple(name for name, event in EVENTS.items() if event.incident)


def is_usable(row: Row) -> bool:
    """Return whether a row is an event, with the fields and the types that the table gives."""
    name = row.get("event")
    if not isinstance(name, str):
        return False
    try:
        msgspec.convert(row, _row_type(name if name in EVENTS else ""))
    except ValueError:
        return False
    return True


@functools.cache
def _row_type(name: str) -> type[msgspec.Struct]:
    event = EVENTS.get(name, Event())
    optional = [(key, kind, None) for key, kind in event.optional.items()]
    return msgspec.defstruct("Row", [("time", float), *event.required.items(), *optional])


def is_failed_audit(row: Row) -> bool:
    """Return whether the row is an audit's finding, and not that of a spike's triage."""
    return row["event"] == "corruption" and "cause" in row


def is_rehearsals_finding(row: Row) -> bool:
    """Return whether the row tells of a corruption that a rehearsal has shown, and is undone."""
    return row["event"] == "corruption" and "alike" in row


def describe_incident(row: Row) -> str:
    """Fill in an incident's text. A field that the row lacks is shown as `?`."""
    template = EVENTS[row["event"]].incident
    assert template
    if row["event"] == "stop" and "reason" in row:
        template = "saved step {step}, because of {reason}"
    if is_failed_audit(row):
        culprit = "; rank {rank} on {node} is at fault" if "rank" in row else ""
        template = "the audit of step {step} failed: {cause}" + culprit
    return template.format_map(collections.defaultdict(lambda: "?", row))

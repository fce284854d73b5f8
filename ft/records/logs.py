"""Leaving the damaged rows out of `events.jsonl` and `metrics.jsonl`.

These logs are for people, and a run resumes without them. The program takes only hints from them,
such as how long a step may take. A damaged row can still be valid JSON, so these functions drop the
rows that a reader would trip over.
"""

from collections.abc import Iterable, Iterator

from ft.records.jsonl import Row

TIERS = ("memory", "peer", "disk")
SOURCE_PREFIXES = ("tokens/", "val_loss/")  # a mixture logs these for each of its sources

_NUMBER = (int, float)
# The fields that the program itself reads from an event, and their types.
_NEEDED_FIELDS: dict[str, dict[str, type | tuple[type, ...]]] = {
    "start": {"world_size": int},
    "resize": {"world_size": int},
    "initialise": {"step": int},
    "restore": {"step": int},
    "checkpoint": {"step": int, "tier": str},
    "interval": {"cost_s": _NUMBER, "flush_s": _NUMBER},
    "limits": {"workload": str, "seconds": dict},
    "finish": {"step": int},
    "hang": {"phase": str, "step": int},
    "stack_changed": {"stack": dict},
}


def is_usable_event(row: Row) -> bool:
    """Return whether an event has every field that the program reads from it."""
    name = row.get("event")
    if not isinstance(name, str):
        return False
    needed = {"time": _NUMBER, **_NEEDED_FIELDS.get(name, {})}
    if not all(isinstance(row.get(field), kind) for field, kind in needed.items()):
        return False
    if name == "checkpoint":
        return row["tier"] in TIERS
    if name == "limits":
        world_size = row.get("world_size", 1)
        has_size = isinstance(world_size, int) and world_size > 0
        return has_size and all(isinstance(value, _NUMBER) for value in row["seconds"].values())
    if name == "restore":
        return row.get("source", "disk") in TIERS
    return True


def usable_metrics(rows: Iterable[Row]) -> list[Row]:
    """Return the rows of metrics that have a step, except any whose step is damaged."""
    return list(iter_usable_metrics(rows))


def iter_usable_metrics(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield the rows that `usable_metrics` returns. Each is held back until the next is read."""
    earlier = before = row = None
    for after in rows:
        if not isinstance(after.get("step"), int):
            continue
        if row and not (earlier and before and _only_seems_to_go_back(earlier, before, row, after)):
            yield row
        earlier, before, row = before, row, after
    if row:
        yield row


def leading_to_the_end(rows: list[Row]) -> list[Row]:
    """Return the rows of the steps that the last row builds on, oldest first.

    Usually that is each row whose step is below all later ones. But a group that lacks some nodes
    may go back, and the next group find a later snapshot. The steps between then count for nothing.
    """
    last_index: dict[int, int] = {}  # by step
    previous = []  # for each row, the index of the row before it, or of the step that it restored
    for index, row in enumerate(rows):
        jumps_ahead = index > 0 and row["step"] > rows[index - 1]["step"] + 1
        previous.append(last_index.get(row["step"] - 1, index - 1) if jumps_ahead else index - 1)
        last_index[row["step"]] = index

    kept: list[Row] = []
    index = len(rows) - 1
    while index >= 0:
        if not kept or rows[index]["step"] < kept[-1]["step"]:
            kept.append(rows[index])
        index = previous[index]
    return kept[::-1]


def _only_seems_to_go_back(earlier: Row, before: Row, row: Row, after: Row) -> bool:
    """Tell a damaged step from a rollback: after a rollback, the next row has the next step."""
    if row["step"] > before["step"]:
        return False
    logs_every_step = before["step"] == earlier["step"] + 1
    is_restart = row.get("generation") != before.get("generation")
    return logs_every_step and not is_restart and after["step"] > row["step"] + 1

"""Finds the rows of `metrics.jsonl` that count: those that are neither damaged nor undone.

The log has no checksums, and a damaged row can still be valid JSON.
"""

from collections.abc import Iterable, Iterator

from ft.records.jsonl import Row

SOURCE_PREFIXES = ("tokens/", "val_loss/")  # a mixture logs these for each of its sources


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

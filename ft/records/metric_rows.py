"""Finds the rows of `metrics.jsonl` that count: those that are neither damaged nor undone.

The log has no checksums, and a damaged row can still be valid JSON.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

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


class _Span(NamedTuple):
    """Rows of consecutive steps."""

    first_row: int
    steps: range


def leading_to_the_end(steps: Iterable[int]) -> list[range]:
    """Given each row's step, return the indices of the rows that the last builds on, oldest first.

    Usually that is each row whose step is below all later ones. But a group that lacks some nodes
    may go back, and the next group find a later snapshot. The steps between then count for nothing.
    """
    spans: list[_Span] = []
    previous = []  # for each, the span before it, or the one whose step it has restored
    highest = 0
    for index, step in enumerate(steps):
        last = spans[-1].steps if spans else None
        if last and step == last.stop:
            spans[-1] = _Span(spans[-1].first_row, range(last.start, step + 1))
        else:
            jumps_ahead = last and last.stop < step <= highest + 1
            earlier = reversed(range(len(spans) if jumps_ahead else 0))
            restored = (number for number in earlier if step - 1 in spans[number].steps)
            previous.append(next(restored, len(spans) - 1))
            spans.append(_Span(index, range(step, step + 1)))
        highest = max(highest, step)

    kept = []
    number = len(spans) - 1
    limit = highest + 1
    while number >= 0:
        index, own = spans[number]
        if own.start < limit:
            kept.append(range(index, index + min(own.stop, limit) - own.start))
            limit = own.start
        number = previous[number]
    return kept[::-1]


def _only_seems_to_go_back(earlier: Row, before: Row, row: Row, after: Row) -> bool:
    """Tell a damaged step from a rollback: after a rollback, the next row has the next step."""
    if row["step"] > before["step"]:
        return False
    logs_every_step = before["step"] == earlier["step"] + 1
    is_restart = row.get("generation") != before.get("generation")
    return logs_every_step and not is_restart and after["step"] > row["step"] + 1

"""Reads a run's metrics into arrays, without ever holding more than a few thousand rows.

A row needs only `time` and `step`, because a user's own loop may log any metrics that it likes.
"""

import collections
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ft.records import jsonl, metric_rows
from ft.records.jsonl import Row
from ft.records.run_dir import RunDir

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

# These are kept for every row.
_COLUMNS = ("time", "step", "last_step", "stall_s", "eval_s")
# The timeline shows the ranks, and the other two only count up with the step.
_WITHOUT_A_CURVE = ("generation", "world_size", "tokens", "samples")
_POINT = np.dtype([("row", np.intp), ("column", np.int32), ("value", np.float64)])
# The log is cut into about this many buckets of rows. A curve keeps the lowest and the highest
# point of each, so that its spikes still show.
_BUCKETS = 2000
_CHUNK_BYTES = 1 << 18  # the rows of about this much of the log are converted at a time


@dataclass
class Curve:
    """Some of a metric's values, and the numbers of the rows that they come from."""

    rows: Indices
    values: Floats


@dataclass
class Steps:
    """The rows of `metrics.jsonl`, in the order of the file. A missing number is NaN.

    Args:
        kept: False for a row if the run later went back to before its step.
        curves: Each metric that has numbers, by name.
    """

    time: Floats
    step: Floats
    last_step: Floats
    stall_s: Floats
    eval_s: Floats
    kept: NDArray[np.bool_]
    curves: dict[str, Curve]

    @classmethod
    def read(cls, run: RunDir) -> Self:
        bucket_rows, chunk_rows = _bucket_and_chunk_rows(run)
        column_of = {name: index for index, name in enumerate(_COLUMNS + _WITHOUT_A_CURVE)}
        first_curve = len(column_of)
        whole_columns = [np.empty((0, len(_COLUMNS)))]
        points = [np.empty(0, _POINT)]
        first_row = 0
        for chunk in _chunks(rows(run), chunk_rows):
            table = _table(chunk, column_of)
            whole_columns.append(table[:, : len(_COLUMNS)].copy())
            row, column = np.nonzero(_extremes(table[:, first_curve:], bucket_rows))
            column += first_curve
            points.append(np.rec.fromarrays([first_row + row, column, table[row, column]], _POINT))
            first_row += len(chunk)

        arrays = dict(zip(_COLUMNS, np.concatenate(whole_columns).T, strict=True))
        curves = _curves(np.concatenate(points), list(column_of))
        return cls(**arrays, kept=_kept(arrays["step"]), curves=curves)

    def newest_kept(self) -> int | None:
        """Return the number of the last row that is kept, if there is one."""
        kept_rows = np.flatnonzero(self.kept)
        return int(kept_rows[-1]) if len(kept_rows) else None

    def kept_rows(self, run: RunDir) -> Iterator[Row]:
        """Read the log again, and yield the whole row of each step that is kept."""
        return itertools.compress(rows(run), self.kept)


def rows(run: RunDir) -> Iterator[Row]:
    return metric_rows.iter_usable_metrics(jsonl.Follower(run.metrics_file).rows())


def _bucket_and_chunk_rows(run: RunDir) -> tuple[int, int]:
    """Return the rows in a bucket and in a chunk, going by the length of the log's first lines."""
    size = jsonl.size(run.metrics_file)
    if not size:
        return 1, 1
    with run.metrics_file.open("rb") as file:
        sample = file.read(_CHUNK_BYTES)
    lines = max(sample.count(b"\n"), 1)
    bucket_rows = math.ceil(lines * size / max(len(sample), 1) / _BUCKETS)
    return bucket_rows, bucket_rows * math.ceil(lines / bucket_rows)


def _chunks(all_rows: Iterator[Row], size: int) -> Iterator[list[Row]]:
    while chunk := list(itertools.islice(all_rows, size)):
        yield chunk


def _table(chunk: list[Row], column_of: dict[str, int]) -> Floats:
    """Return the rows as a table, with NaN for whatever is not a finite number.

    A metric that is new is added to `column_of`.
    """
    # Most rows have the same metrics in the same order. Those can be converted in one call.
    rows_by_names = collections.defaultdict(list)
    for index, row in enumerate(chunk):
        rows_by_names[tuple(row)].append(index)
    for name in itertools.chain.from_iterable(rows_by_names):
        column_of.setdefault(name, len(column_of))

    table = np.full((len(chunk), len(column_of)), math.nan)
    for names, indices in rows_by_names.items():
        values = _values([chunk[index] for index in indices]).reshape(len(indices), len(names))
        table[np.ix_(indices, [column_of[name] for name in names])] = values
    table[np.isinf(table)] = math.nan
    return table


def _values(chunk: list[Row]) -> Floats:
    try:
        return np.fromiter(itertools.chain.from_iterable(map(dict.values, chunk)), np.float64)
    except (ValueError, TypeError, OverflowError):  # a loop may log text too
        return np.array(
            [row[key] if jsonl.has_number(row, key) else math.nan for row in chunk for key in row]
        )


def _extremes(table: Floats, bucket_rows: int) -> NDArray[np.bool_]:
    """Mark the lowest and the highest value of each column in each bucket, and the last row."""
    rows_short = -len(table) % bucket_rows
    padded = np.pad(table, [(0, rows_short), (0, 0)], constant_values=math.nan)
    buckets = padded.reshape(len(padded) // bucket_rows, bucket_rows, table.shape[1])
    is_missing = np.isnan(buckets)
    lowest = np.where(is_missing, math.inf, buckets).argmin(axis=1, keepdims=True)
    highest = np.where(is_missing, -math.inf, buckets).argmax(axis=1, keepdims=True)
    place = np.arange(bucket_rows)[:, np.newaxis]
    marked = ((place == lowest) | (place == highest)).reshape(padded.shape)[: len(table)]
    marked[-1] = True
    return marked & ~np.isnan(table)


def _curves(points: NDArray[np.void], names: list[str]) -> dict[str, Curve]:
    """Sort the points into a curve for each column that has any."""
    points = points[np.argsort(points["column"], kind="stable")]
    ends = np.searchsorted(points["column"], np.arange(len(names)), side="right")
    parts = zip(names, np.split(points, ends[:-1]), strict=True)
    return {name: Curve(part["row"], part["value"]) for name, part in parts if len(part)}


def _kept(steps: Floats) -> NDArray[np.bool_]:
    numbered = np.flatnonzero(~np.isnan(steps))
    kept = np.zeros(len(steps), np.bool_)
    for indices in metric_rows.leading_to_the_end(map(int, steps[numbered])):
        kept[numbered[indices.start : indices.stop]] = True
    return kept

"""`fingerprints.jsonl`: what each recent step gave, so that it can be compared if it is made again.

Rank 0 appends a row when a step is made for the first time. A row takes the place of all earlier
rows of its step and of later steps. Each row has a checksum, and a damaged row ends the reading:
without it, we cannot tell which of the earlier rows still count.
"""

import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import xxhash

from ft.base import durable
from ft.records import backlog, jsonl
from ft.records.run_dir import RunDir

FORMAT = 1
_KEPT_BYTES = 1 << 21  # about 10,000 steps


def fingerprint(loss: float, grad_norm: float) -> str:
    """Return a text that is equal when the values have equal bits, or are both NaN."""
    return f"{loss!r} {grad_norm!r}"


class FirstTime(NamedTuple):
    """What one step gave, and how it was made."""

    step: int
    fingerprint: str
    conditions: str  # a hash of the code, the software, the processor and the decisions
    layout: str  # a hash of the ranks on each node
    launch: str  # the id of rank 0's launcher
    generation: int


class Appender:
    """Appends one session's rows. That is part of every step, so it makes few system calls."""

    def __init__(self, run: RunDir) -> None:
        self._file = run.fingerprints_file
        self._name = os.fsencode(self._file)
        self._ends_with_our_row = False

    def append(self, row: FirstTime) -> None:
        stored = {"format": FORMAT, **row._asdict(), "checksum": _checksum(row)}
        if self._ends_with_our_row and self._write(msgspec.json.encode(stored) + b"\n"):
            return
        backlog.append(self._file, stored)  # this makes the file, and outlasts a full folder
        self._ends_with_our_row = not backlog.is_holding(self._file)

    def _write(self, line: bytes) -> bool:
        try:
            descriptor = os.open(self._name, os.O_WRONLY | os.O_APPEND)
            try:
                return os.write(descriptor, line) == len(line)
            finally:
                os.close(descriptor)  # on NFS, only this shows the row to other nodes
        except OSError:
            return False


def _checksum(row: FirstTime) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode((FORMAT, *row)))


def newest_first(run: RunDir) -> Iterator[FirstTime]:
    """Yield the rows that count. They are verified one at a time, as few are usually needed."""
    backlog.flush()
    content = run.fingerprints_file.read_bytes() if run.fingerprints_file.exists() else b""
    lowest = math.inf
    for line in reversed(content.split(b"\n")[:-1]):  # a kill may have cut the last one short
        try:
            stored = msgspec.json.decode(line)
            row = FirstTime(*(stored[name] for name in FirstTime._fields))
            is_intact = stored["checksum"] == _checksum(row)
        except (ValueError, TypeError, KeyError):
            is_intact = False
        if not is_intact:
            return
        if row.step < lowest:
            lowest = row.step
            yield row


def trim(run: RunDir) -> None:
    """Drop the oldest rows, if the file has grown to twice the size that is kept."""
    if jsonl.size(run.fingerprints_file) > 2 * _KEPT_BYTES:
        tail = run.fingerprints_file.read_bytes()[-_KEPT_BYTES:]
        durable.write(run.fingerprints_file, tail.partition(b"\n")[2])

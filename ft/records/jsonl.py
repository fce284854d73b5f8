"""Logs with one JSON object on each line.

Several processes may append to a log, and any of them may be killed in the middle of a line.
"""

import fcntl
import json
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

Row = dict[str, Any]

_DECODER = msgspec.json.Decoder()  # several times as fast as `json`, and as exact

LOCK_TIMEOUT_S = 1.0
# The logs whose lock timed out last time. We still try those locks, but do not wait for them.
_timed_out: set[str] = set()


def append(path: Path, row: Row) -> None:
    """Append one row to a log. This does not sync it to the disk."""
    line = json.dumps(as_stored(row)).encode() + b"\n"
    with path.open("a+b") as file:
        _lock(file)
        end = os.fstat(file.fileno()).st_size
        if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
            # The last writer was killed in mid-line. Start a new line, so that ours can be read.
            line = b"\n" + line
        file.write(line)


def as_stored(row: Row) -> Row:
    """Return the row as it will be read back from a log."""
    return {name: _finite_or_none(value) for name, value in row.items()}


def _finite_or_none(value: Any) -> Any:
    """Replace NaN and infinity. They are not JSON, and a strict reader would reject the file."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _lock(file: IO[bytes]) -> None:
    """Try to lock a log until it is closed, and go on without the lock after a timeout.

    Without a lock, appends from two NFS clients can overwrite each other. But the process that
    holds the lock may be frozen, and that must not stop the run.
    """
    timeout = 0 if file.name in _timed_out else LOCK_TIMEOUT_S
    deadline = time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _timed_out.discard(file.name)
            return
        except BlockingIOError:
            if time.monotonic() >= deadline:
                _timed_out.add(file.name)
                return
            time.sleep(0.001)


class Follower:
    """Reads a growing log, like `tail -f`, from the byte `offset` on.

    It skips damaged lines. It also skips a row from an older generation than one it has already
    seen, because the writer of that row had been replaced. A generation counts as seen from its
    second row on, so that one damaged number cannot hide the rest of the log.
    """

    def __init__(self, path: Path, offset: int = 0) -> None:
        self._path = path
        self.offset = offset
        self._newest_generation = 0
        self._generations: set[int] = set()  # those that have had a row

    def bookmark(self) -> list[int]:
        """Return this reader's state as plain numbers, from which `at` goes on."""
        later = sorted(number for number in self._generations if number > self._newest_generation)
        return [self.offset, self._newest_generation, *later]

    @classmethod
    def at(cls, path: Path, bookmark: list[int]) -> "Follower":
        follower = cls(path, bookmark[0])
        follower._newest_generation = bookmark[1]
        follower._generations = set(bookmark[1:])
        return follower

    def skip_to_tail(self, tail_bytes: int) -> None:
        """Leave out all that is unread, except for the last `tail_bytes`."""
        self.offset = max(self.offset, size(self._path) - tail_bytes)

    def read(self) -> list[Row]:
        """Return the rows that were added since the last call."""
        return list(self.rows())

    def rows(self) -> Iterator[Row]:
        """Yield those rows one at a time, so that a long log need not fit in memory."""
        if not self._path.exists():
            return
        with self._path.open("rb", buffering=1 << 16) as file:
            if os.fstat(file.fileno()).st_size < self.offset:
                self.offset = 0  # someone has deleted or emptied the log, and it has begun again
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break  # the rest of this line may still be on its way
                self.offset += len(line)
                try:
                    row = _DECODER.decode(line)
                except ValueError:
                    row = _decode_leniently(line)
                if not isinstance(row, dict):
                    continue
                generation = row.get("generation")
                if generation == self._newest_generation or self._is_current(generation):
                    yield row

    def _is_current(self, generation: object) -> bool:
        if not isinstance(generation, int):
            return True  # a launcher's rows have no generation
        if generation in self._generations:
            self._newest_generation = max(self._newest_generation, generation)
        self._generations.add(generation)
        return generation >= self._newest_generation


def read(path: Path) -> list[Row]:
    """Return all the rows of a log, except those that a `Follower` skips."""
    return Follower(path).read()


def _decode_leniently(line: bytes) -> Any:
    """Decode what only Python's `json` writes, such as a lone surrogate. None if it is damaged."""
    try:
        return json.loads(line)
    except ValueError:
        return None


def size(path: Path) -> int:
    """Return a log's size in bytes, which is 0 before its first row."""
    return path.stat().st_size if path.exists() else 0


def has_number(row: Row, key: str) -> bool:
    """Return whether the row has a number under `key`, and a finite float can hold it."""
    value = row.get(key)
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max

"""Rows that could not be appended to the metrics or the events. They are written later, in order.

These logs are for people, so a full or absent disk must not fail the rank that logs. Decisions and
claims never come through here: they must be on the disk before they take effect.
"""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from ft.records import jsonl, landmark

MOST_ROWS = 100_000  # for each log. Later rows are dropped.
_RETRY_S = 0.25

# Called with each row that is held back, and with None each time that the log's oldest such row has
# been written. A worker tells its launcher, so that the rows outlive the worker.
observer: Callable[[Path, jsonl.Row | None], None] | None = None

_rows: dict[Path, deque[jsonl.Row]] = {}  # only the logs that have a backlog
_lock = threading.RLock()


def append(log: Path, row: jsonl.Row) -> None:
    """Append a row to a log now if that works, and otherwise as soon as it does."""
    with _lock:
        if not _catch_up(log):
            _hold_back(log, row)
            return
        try:
            _write(log, row)
        except OSError as error:
            warn(f"cannot write to {log}: {error.strerror}. Its rows are kept for later")
            _rows[log] = deque()
            _hold_back(log, row)
            threading.Thread(target=_retry, args=(log,), name="backlog", daemon=True).start()


def is_holding(log: Path) -> bool:
    return log in _rows


def flush() -> list[Path]:
    """Write what has been held back. Returns the logs that still cannot be written."""
    with _lock:
        return [log for log in list(_rows) if not _catch_up(log)]


def warn(message: str) -> None:
    """Show a warning that cannot go through the events, because they may be what has failed."""
    with contextlib.suppress(OSError):
        print(f"warning: {message}", file=sys.stderr)


def _write(log: Path, row: jsonl.Row) -> None:
    landmark.check(log)
    jsonl.append(log, row)


def _hold_back(log: Path, row: jsonl.Row) -> None:
    if len(_rows[log]) < MOST_ROWS:
        _rows[log].append(row)
        if observer:
            observer(log, row)


def _catch_up(log: Path) -> bool:
    """Write a log's backlog, and return whether none is left."""
    while _rows.get(log):
        try:
            _write(log, _rows[log][0])
        except OSError:
            return False
        _rows[log].popleft()
        if observer:
            observer(log, None)
    _rows.pop(log, None)
    return True


def _retry(log: Path) -> None:
    while True:
        time.sleep(_RETRY_S)
        with _lock:
            if _catch_up(log):
                return

"""The events that a restart needs, and `events.index`, which keeps it from reading the whole log.

A restart asks where the run was saved, how often it has failed, and which timeouts it has learned.
Of a million events, a few thousand answer all that. They are the *key events*:

- every start, failure, decision and the like;
- between two of those, only the last event of each recurring kind, and the first save to storage.

The index holds the key events of the log up to some offset, so a reader needs only the log's tail.
It is only a cache. If it is missing, damaged or made for another log, the whole log is read.

Its first line is a JSON header, and the rest is a JSON array of the events.
"""

import contextlib
import functools
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import xxhash

from ft.base import durable
from ft.base.errors import LASTING
from ft.records import jsonl
from ft.records.events import EVENTS, Index, is_usable

FORMAT = 1
MAX_TAIL_BYTES = 1 << 18  # `update_index` leaves the index as it is if it lacks less than this

NAMES = frozenset(name for name, event in EVENTS.items() if event.index != Index.NONE)
_ANCHOR_BYTES = 4096


@dataclass
class _Header:
    format: int
    bookmark: list[int]  # how far the log was read; see `jsonl.Follower.bookmark`
    anchor: str  # a hash of the log's bytes just before that offset
    checksum: str  # of the bookmark and the events


def read(log: Path) -> list[jsonl.Row]:
    """Return the key events, oldest first. A log that can never be read counts as lost."""
    indexed, follower = _read_index(log)
    try:
        return [*indexed, *abridge(follower.rows())]
    except LASTING:
        return []


def update_index(log: Path) -> None:
    """Add the log's tail to the index, if it has grown long. Several processes may do so."""
    with contextlib.suppress(OSError):  # without an index, a restart is only slower
        indexed, follower = _read_index(log)
        if jsonl.size(log) - follower.offset <= MAX_TAIL_BYTES:
            return
        body = json.dumps(abridge([*indexed, *abridge(follower.rows())])).encode()
        bookmark = follower.bookmark()
        header = _Header(FORMAT, bookmark, _anchor(log, follower.offset), _checksum(bookmark, body))
        content = json.dumps(asdict(header)).encode() + b"\n" + body
        durable.write(_index_file(log), content, flush=False)


def abridge(rows: Iterable[jsonl.Row]) -> list[jsonl.Row]:
    """Return the key events among some rows of the log, in their order."""
    kept: list[jsonl.Row] = []
    latest: dict[tuple[str, str], jsonl.Row] = {}  # the recurring events since the last turn
    for row in rows:
        if not is_usable(row) or row["event"] not in NAMES:
            continue
        if EVENTS[row["event"]].index == Index.ALL:
            row.pop("workers", None)  # a large job's list would be most of the index
            kept += [*latest.values(), row]
            latest.clear()
            continue
        kind = row["event"], str(row.get("tier"))
        if kind == ("checkpoint", "disk") and ("first", "disk") not in latest:
            kind = "first", "disk"  # a rollback asks whether there was a save that is old enough
        latest.pop(kind, None)  # so that the dict stays in the order of the log
        latest[kind] = row
    return [*kept, *latest.values()]


def _read_index(log: Path) -> tuple[list[jsonl.Row], jsonl.Follower]:
    with contextlib.suppress(OSError, ValueError, TypeError, IndexError):
        first_line, _, body = _index_file(log).read_bytes().partition(b"\n")
        header = _Header(**json.loads(first_line))
        if header.format == FORMAT and header.checksum == _checksum(header.bookmark, body):
            follower = jsonl.Follower.at(log, header.bookmark)
            if header.anchor == _anchor(log, follower.offset):
                return _parse(body), follower
    return [], jsonl.Follower(log)


@functools.lru_cache(maxsize=1)  # a restart asks several times
def _parse(body: bytes) -> list[jsonl.Row]:
    return json.loads(body)


def _anchor(log: Path, offset: int) -> str:
    with log.open("rb") as file:
        file.seek(max(offset - _ANCHOR_BYTES, 0))
        return xxhash.xxh3_64_hexdigest(file.read(min(offset, _ANCHOR_BYTES)))


def _checksum(bookmark: list[int], body: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(body, seed=xxhash.xxh3_64_intdigest(repr(bookmark).encode()))


def _index_file(log: Path) -> Path:
    return log.with_suffix(".index")

"""One file of token ids, and how to read a part of a file that someone may change at any time.

Files are read, and never memory-mapped. Mapped bytes could change after they have been checked,
and touching the mapping of a file that was cut short kills the process with SIGBUS.
"""

import functools
import os
import resource
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data.ids import Ids

CHUNK_TOKENS = 1 << 19  # the most tokens that are read from a file at once
_MAX_OPEN_FILES = 4096


class BadFileError(Exception):
    """A file of a corpus is missing or has changed. `Corpus` adds what the user can do about it."""

    def __init__(self, path: str | Path, problem: str) -> None:
        super().__init__(f"{path} {problem}")
        self.path = Path(path)


@dataclass(frozen=True)
class Shard:
    """One file of token ids."""

    path: str
    dtype: str
    tokens: int
    offset: int = 0  # the bytes of header before the first token
    mtime_ns: int | None = None  # of another tool's file. It is recorded, but nothing relies on it.

    def read(self, start: int, end: int) -> Ids:
        """Return the tokens from `start` up to `end`. This checks only the file's size."""
        width = np.dtype(self.dtype).itemsize
        content = read_bytes(
            self.path,
            start=self.offset + start * width,
            count=(end - start) * width,
            file_size=self.offset + self.tokens * width,
        )
        return np.frombuffer(content, self.dtype)

    def chunks(self) -> Iterator[Ids]:
        """Yield all the tokens, with only one chunk in memory at a time."""
        for start in range(0, self.tokens, CHUNK_TOKENS):
            yield self.read(start, min(start + CHUNK_TOKENS, self.tokens))


def read_bytes(path: str, start: int, count: int, file_size: int) -> bytes:
    """Read from the file that has this name now, which must have `file_size` bytes.

    Raises `BadFileError` if the file is at fault. Any other `OSError` is passed on, because it may
    be a brief outage of a shared folder, and then a restart helps.
    """
    try:
        try:
            return _read_bytes(path, start, count, file_size)
        except OSError:
            # On NFS, an open file goes stale when another machine replaces or removes it.
            _open.cache_clear()
            return _read_bytes(path, start, count, file_size)
    except FileNotFoundError as error:
        raise BadFileError(path, "is missing") from error
    except (IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise BadFileError(path, f"cannot be read: {error.strerror}") from error


def _read_bytes(path: str, start: int, count: int, file_size: int) -> bytes:
    status = os.stat(path)  # noqa: PTH116 (making a Path would take longer than the call)
    if status.st_size != file_size:
        raise BadFileError(path, f"has {status.st_size:,} bytes, and should have {file_size:,}")
    file = _open(path, status.st_dev, status.st_ino)
    content = os.pread(file.descriptor, count, start)
    if len(content) != count:
        raise BadFileError(path, "was cut short")
    return content


class _OpenFile:
    """A file that is closed when nothing refers to it any more."""

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


def _files_to_keep_open() -> int:
    """Take only a quarter of `ulimit -n`. Sockets, logs and checkpoints need the rest."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return _MAX_OPEN_FILES
    return min(limit // 4, _MAX_OPEN_FILES)


@functools.lru_cache(maxsize=_files_to_keep_open())  # one cache for all the corpora of a process
def _open(path: str, device: int, inode: int) -> _OpenFile:
    """Keep files open, because opening one on a network file system is a call to the server.

    The device and the inode are in the cache's key, so a file that was replaced is opened again.
    """
    return _OpenFile(path)

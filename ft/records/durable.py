"""Writing a file so that, after a kill or a power cut, it is either complete or absent."""

import contextlib
import io
import os
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

_staging: ContextVar[tuple[Path, Path] | None] = ContextVar("staging", default=None)


@contextlib.contextmanager
def staging(folder: Path, staging_folder: Path) -> Iterator[None]:
    """Make this thread's `write`s of the files in `folder` go through `staging_folder`.

    Another process can then stop them for good, by removing `staging_folder`. A check before each
    write could not do that: the writer may freeze between the check and the write.
    """
    token = _staging.set((folder, staging_folder))
    try:
        yield
    finally:
        _staging.reset(token)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the device."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(
    path: Path, content: bytes | memoryview, *, exclusive: bool = False, flush: bool = True
) -> None:
    """Write a file atomically: first under a temporary name, and then give it its real one.

    Args:
        path: The file to write. Its folder must exist.
        content: All of the file's bytes.
        exclusive: Raise FileExistsError if the file exists, in place of replacing it.
        flush: Sync the file and its folder. Without this the write is safe against a kill, but
            not against a power cut.
    """
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    if (staged := _staging.get()) and path.parent == staged[0]:
        partial = staged[1] / partial.name
    try:
        with partial.open("wb", buffering=io.DEFAULT_BUFFER_SIZE) as file:  # saves a system call
            file.write(content)
        if flush:
            sync(partial)  # otherwise the name could reach the disk before the content
        if exclusive:
            os.link(partial, path)  # unlike a rename, this never replaces a file, even on NFS
        else:
            partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    if exclusive:
        partial.unlink(missing_ok=True)
    if flush:
        sync(path.parent)

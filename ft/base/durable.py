"""Writing a file so that, after a kill or a power cut, it is either complete or absent.

Each writer fills a *draft* that has a name of its own, and then gives it the final name. So two
processes may write the same file at once.
"""

import contextlib
import errno
import glob
import io
import os
import time
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

Content = str | bytes | memoryview

_NO_HARD_LINKS = (errno.ENOSYS, errno.EPERM, errno.EOPNOTSUPP)
_NFS_FORGETS_AFTER_S = 70.0  # by default, NFS may repeat "no such file" for a minute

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


def new_draft(path: Path) -> Path:
    """Return a name beside `path` that no other writer has."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")


def remove_drafts(path: Path) -> None:
    """Remove the drafts that killed writers have left. Call it only once `path` is complete."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        draft.unlink(missing_ok=True)


def write(path: Path, content: Content, *, exclusive: bool = False, flush: bool = True) -> None:
    """Write a file atomically.

    Args:
        path: The file to write. Its folder must exist.
        content: All of the file's bytes, or its text.
        exclusive: Raise FileExistsError if the file exists, in place of replacing it.
        flush: Sync the file and its folder. Without this the write is safe against a kill, but
            not against a power cut.
    """
    with _draft_of(path, content) as draft:
        if flush:
            sync(draft)  # otherwise the name could reach the disk before the content
        if exclusive:
            os.link(draft, path)  # unlike a rename, this never replaces a file, even on NFS
        else:
            draft.replace(path)
    if flush:
        sync(path.parent)


def write_if_absent(path: Path, content: Content) -> None:
    """Write a file that several processes may make. The first one's content stays."""
    with _draft_of(path, content) as draft:
        publish(draft, path)


@contextlib.contextmanager
def _draft_of(path: Path, content: Content) -> Iterator[Path]:
    draft = new_draft(path)
    if (staged := _staging.get()) and path.parent == staged[0]:
        draft = staged[1] / draft.name
    try:
        with draft.open("wb", buffering=io.DEFAULT_BUFFER_SIZE) as file:  # saves a system call
            file.write(content.encode() if isinstance(content, str) else content)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def rename(draft: Path, path: Path) -> None:
    """Give a complete draft its final name, in place of any file that has that name."""
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def publish(draft: Path, path: Path) -> bool:
    """Give a complete draft its final name, unless that is taken. Returns whether it was free.

    If it was taken, the draft stays, and the other file can be read.
    """
    sync(draft)
    try:
        os.link(draft, path)  # the server decides this, whatever our node has cached
    except FileExistsError:
        wait_until_visible(path)
        return False
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        if exists_now(path):
            return False
        draft.replace(path)
    draft.unlink(missing_ok=True)
    sync(path.parent)
    return True


def exists_now(path: Path) -> bool:
    """Like `path.exists()`, for a file that another node may have made since we last looked.

    NFS caches "no such file". Listing the folder makes it ask the server, and drop that answer.
    """
    if path.exists():
        return True
    try:
        return exists_now(path.parent) and path in path.parent.iterdir()
    except OSError:
        return False


def wait_until_visible(path: Path) -> None:
    """Wait, for a limited time, until this node can open a file that is known to exist."""
    deadline = time.monotonic() + _NFS_FORGETS_AFTER_S
    while not (exists_now(path) and path.exists()) and time.monotonic() < deadline:
        time.sleep(0.1)

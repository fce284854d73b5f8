"""File writes that survive a crash, and that are safe even if two processes make them at once.

Each writer fills a draft that has a name of its own, and then gives it the final name.
"""

import errno
import glob
import os
import time
import uuid
from pathlib import Path

_NO_HARD_LINKS = (errno.ENOSYS, errno.EPERM, errno.EOPNOTSUPP)
_NFS_FORGETS_AFTER_S = 70.0  # by default, NFS may repeat "no such file" for a minute


def new_draft(path: Path) -> Path:
    """Return a name beside `path` that no other writer has."""
    return path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")


def remove_drafts(path: Path) -> None:
    """Remove the drafts that killed writers have left. Call it only once `path` is complete."""
    for draft in path.parent.glob(f"{glob.escape(path.name)}.*.partial"):
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, text: str, *, replace: bool = True) -> None:
    """Write a file so that readers find either all of the new text or none of it.

    Without `replace`, a file that exists stays as it is.
    """
    draft = new_draft(path)
    try:
        draft.write_text(text, encoding="utf-8")
        if replace:
            rename(draft, path)
        else:
            publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def rename(draft: Path, path: Path) -> None:
    """Give a complete draft its final name, in place of any file that has that name."""
    fsync(draft)
    draft.replace(path)
    fsync(path.parent)


def publish(draft: Path, path: Path) -> bool:
    """Give a complete draft its final name, unless that is taken. Returns whether it was free.

    If it was taken, the draft stays, and the other file can be read.
    """
    fsync(draft)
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
    fsync(path.parent)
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


def fsync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

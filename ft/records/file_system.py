"""Tries what a folder must be able to do, so that a launch is refused before it begins.

A mounted bucket looks like a folder, but gcsfuse has no hard links, and Mountpoint for S3 can
neither link nor append. A run would fail on those only at its first claim or checkpoint.
"""

import contextlib
import errno
import fcntl
import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

from ft.base import durable
from ft.base.errors import InputError

# What file systems answer to a call that they do not have. Any other error may pass.
_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EINVAL, errno.ENOLCK)

# Each of these gets a file that exists, and a name that is free.
Operation = Callable[[Path, Path], object]


def _replace(file: Path, free: Path) -> None:
    free.write_bytes(b"2")
    free.replace(file)


def _sync(file: Path, _: Path) -> None:
    durable.sync(file)
    durable.sync(file.parent)


def _append(file: Path, _: Path) -> None:
    with file.open("a+b") as opened:
        opened.write(b"3")


def _lock(file: Path, _: Path) -> None:
    with file.open("a+b") as opened:
        fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)


_FOR_CHECKPOINTS: dict[str, Operation] = {
    "rename a file over another": _replace,
    "sync a file": _sync,
    "make hard links": lambda file, free: os.link(file, free),
}
_FOR_A_RUN: dict[str, Operation] = {
    **_FOR_CHECKPOINTS,
    "append to a file": _append,
    "set a file's time": lambda file, _: os.utime(file),
    "lock a file with flock": _lock,
}


def check_run_dir(folder: Path) -> None:
    """Raise InputError if the folder's file system cannot hold a run."""
    advice = (
        "Put run.dir on a POSIX file system, such as a local disk, NFS, or Lustre with flock or "
        "localflock. The checkpoints can still go to a bucket, with checkpoint.dir=s3://BUCKET/PATH"
    )
    _check("run.dir", folder, _FOR_A_RUN, advice)


def check_checkpoint_dir(folder: Path) -> None:
    """Raise InputError if the folder's file system cannot hold checkpoints."""
    advice = "Choose a POSIX file system, or name an S3 bucket as s3://BUCKET/PATH, with no mount"
    _check("checkpoint.dir", folder, _FOR_CHECKPOINTS, advice)


def _check(key: str, folder: Path, operations: Mapping[str, Operation], advice: str) -> None:
    """Other errors are raised as they are: the folder may be full, read-only or away."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f".probe-{uuid.uuid4().hex}"
    free = folder / f".probe-{uuid.uuid4().hex}"
    try:
        file.write_bytes(b"1")
        for action, operation in operations.items():
            try:
                operation(file, free)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                raise InputError(
                    f"the file system of {key}={folder} cannot {action} ({error.strerror}). "
                    f"A mounted bucket, as with gcsfuse or Mountpoint, is not enough. {advice}"
                ) from error
    finally:
        for path in file, free:
            with contextlib.suppress(OSError):
                path.unlink()

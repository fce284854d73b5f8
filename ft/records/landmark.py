"""Tells a run folder from the empty one that is left where a file system is not mounted.

A launch must write nothing there, and must not make a folder that was moved away again. What it
wrote would be lost, and the real folder could not be moved back. A run folder is known by its
*landmarks*: the first files that a launch makes.
"""

import errno
from pathlib import Path

_LANDMARKS = ("lock", "environment.json")  # either will do, in case somebody has deleted the lock
MISSING = "the run's files are not there"

_in_use: set[Path] = set()


def expect_in(folder: Path) -> None:
    """Say that this process works on the run in `folder`, if that has a landmark."""
    if _has_landmark(folder):
        _in_use.add(folder.absolute())


def forget(folder: Path) -> None:
    _in_use.discard(folder.absolute())


def check(path: Path) -> None:
    """Before making `path`: raise FileNotFoundError if its run folder was unmounted or moved."""
    for folder in _in_use.intersection(path.absolute().parents):
        if not _has_landmark(folder):
            raise FileNotFoundError(errno.ENOENT, MISSING, str(folder))


def make_folder(folder: Path) -> None:
    """Make a folder and its parents, unless its run folder was unmounted or moved."""
    check(folder)
    folder.mkdir(parents=True, exist_ok=True)


def _has_landmark(folder: Path) -> bool:
    return any((folder / name).exists() for name in _LANDMARKS)

"""Finds the user's files."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data.config import CorpusError

LEAVE_OUT = "Leave it out with a glob such as data.path='corpus/*.txt'"


def find_files(pattern: str) -> list[Path]:
    """Return the files that a path or glob names, sorted. Folders are searched recursively."""
    path = Path(pattern).expanduser()
    if path.exists():
        matches = [path]
    else:
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    found = {file for match in matches for file in _files_in(match)}
    files = sorted(found, key=lambda file: file.parts)  # the order of paths, but faster
    if not files:
        raise CorpusError(f"data.path: found no files at {pattern}")
    return files


def _files_in(path: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield `path` if it is a file, and otherwise all the files below it that are not hidden."""
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise CorpusError(f"data.path: {path} is neither a regular file nor a folder")
    elif path.resolve() not in ancestors:  # a symbolic link to a parent folder would loop forever
        ancestors |= {path.resolve()}
        for child in path.iterdir():
            if not child.name.startswith("."):
                yield from _files_in(child, ancestors)


def file_identity(file: Path) -> list[Any]:
    """Return values for a cache key that change when the file does, without reading the file."""
    status = file.stat()
    # An editor or `cp -p` can restore the old mtime of a changed file, but not the old ctime.
    return [str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]

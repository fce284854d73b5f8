"""The launchers' store as files in a folder, without locks. The key `a/b` is the file `a/b`.

torch's FileStore locks its file, sometimes while it holds the GIL. A node that froze with that lock
would freeze every other launcher.
"""

import contextlib
import functools
import os
import uuid
from pathlib import Path

from ft.base import durable
from ft.records import landmark


class FolderStore:
    """A `store.Backend` in `folder`, which all nodes must see."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._has_folder: set[str] = set()  # the keys whose last `overwrite` has succeeded

    def read(self, key: str) -> bytes | None:
        file = self._folder / key
        return file.read_bytes() if file.name in _list(file.parent) else None

    def write_once(self, key: str, value: bytes) -> bool:
        file = self._folder / key
        if file.name not in _list(file.parent):
            with contextlib.suppress(FileExistsError):  # another writer was faster
                durable.write(file, value, exclusive=True, flush=False)
                return True
        return False

    def overwrite(self, key: str, value: bytes) -> None:
        file = self._folder / key
        # The launchers write their heartbeat all the time, so they look for its folder only once.
        if key not in self._has_folder:
            landmark.make_folder(file.parent)
        self._has_folder.discard(key)
        durable.write(file, value, flush=False)
        self._has_folder.add(key)

    def add(self, key: str, line: bytes) -> None:
        landmark.make_folder(self._folder / key)
        durable.write(self._folder / key / uuid.uuid4().hex, line, flush=False)

    def read_added(self, key: str) -> list[bytes]:
        folder = self._folder / key
        return [_read_once(folder / name) for name in _list(folder) if not name.startswith(".")]

    def close(self) -> None:
        pass


def _list(folder: Path) -> list[str]:
    # We list the folder instead of asking for a file. An NFS client remembers for a while that a
    # name did not exist, and would not see a new file.
    try:
        return os.listdir(folder)  # noqa: PTH208
    except FileNotFoundError:
        landmark.make_folder(folder)  # this clears that memory too
        return os.listdir(folder)  # noqa: PTH208


@functools.lru_cache(maxsize=4096)  # a few files for each node of a large job
def _read_once(file: Path) -> bytes:
    """Read a file that never changes."""
    return file.read_bytes()

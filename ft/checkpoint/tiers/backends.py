"""The file operations that storage needs, and how a folder does them. S3's are in `s3.py`.

A file's name is relative to the storage's root, such as `step-00000100/manifest.json`.
"""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from ft.base import durable
from ft.base.errors import Stopped
from ft.checkpoint.format.shards import Buffer
from ft.records import landmark

_READ_BYTES = 64 << 20  # a read reports its progress after this many bytes


class Unreachable(Stopped, OSError):
    """Storage has failed every try. Its files may well be whole, so the run stops with status 75.

    It must never be taken for damage, which makes a run go back to an older checkpoint.
    """


class Backend(Protocol):
    """A place to store files. Every method reports a failure as an OSError."""

    def write(self, name: str, content: Buffer, *, exclusive: bool = False) -> None:
        """Write a file atomically. Once this has returned, the file survives a power cut.

        With `exclusive`, raise FileExistsError if the file exists.
        """

    def read(self, name: str) -> bytearray: ...

    def delete(self, name: str) -> None: ...

    def names(self, folder: str = "") -> list[str]:
        """Return the names that are directly in a folder, or none if it does not exist."""

    def abort_uploads(self, is_abandoned: Callable[[str], bool]) -> None:
        """Free the space of the unfinished writes whose file names `is_abandoned` accepts."""


class Folder:
    """A `Backend` for a local or shared file system."""

    def __init__(self, root: str, on_progress: Callable[[], None]) -> None:
        self._root = Path(root)
        self._on_progress = on_progress

    def write(self, name: str, content: Buffer, *, exclusive: bool = False) -> None:
        path = self._root / name
        landmark.make_folder(path.parent)
        # A new folder survives a power cut only if its parent is synced too.
        for folder in self._root.parent, self._root:
            durable.sync(folder)
        durable.write(path, memoryview(content), exclusive=exclusive)

    def read(self, name: str) -> bytearray:
        with (self._root / name).open("rb") as file:
            content = bytearray(os.fstat(file.fileno()).st_size)
            for start in range(0, len(content), _READ_BYTES):
                file.readinto(memoryview(content)[start : start + _READ_BYTES])
                self._on_progress()
        return content

    def delete(self, name: str) -> None:
        path = self._root / name
        path.unlink(missing_ok=True)
        if path.parent != self._root:
            with contextlib.suppress(OSError):  # this fails while other files are in it
                path.parent.rmdir()

    def names(self, folder: str = "") -> list[str]:
        path = self._root / folder
        if not path.exists() or (folder and path.is_file()):
            return []
        try:
            return [file.name for file in path.iterdir()]
        except FileNotFoundError:  # it has just been deleted
            return []

    def abort_uploads(self, is_abandoned: Callable[[str], bool]) -> None:
        """Do nothing. A killed write leaves a temporary file here, which `names` lists."""

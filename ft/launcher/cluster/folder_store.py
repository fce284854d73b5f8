"""A c10d store in a folder, without locks. It has only the methods that the launchers need.

torch's FileStore locks its file, sometimes while it holds the GIL. A node that froze with that lock
would freeze every other launcher.

Here the key `a/b` is the files `a/b@1`, `a/b@2` and so on, and the last of them has the value.
`compare_set` creates the next file, which only one writer can do. `set` replaces the last file, so
a key that is set for months stays one file. Do not `set` a key again once `compare_set` has
changed it: that `set` could be lost.

What is appended to the key `a/b` is a file for each call, in the folder `a/b`.
"""

import functools
import os
import time
import uuid
from pathlib import Path
from urllib.parse import quote

import torch.distributed as dist

from ft.base import durable
from ft.records import landmark

_POLL_S = 0.02


class FolderStore(dist.Store):
    """The methods mean the same as those of `torch.distributed.Store`.

    Args:
        folder: Where the files are kept. All nodes must see it.
        timeout_s: How long `get` waits for a key to be set.
    """

    def __init__(self, folder: Path, timeout_s: float) -> None:
        super().__init__()
        self._folder = folder
        self._timeout_s = timeout_s
        self._set_versions: dict[str, int] = {}  # of the keys whose last `set` has succeeded

    def check(self, keys: list[str]) -> bool:
        return all(self._last_version(key) > 0 for key in keys)

    def get(self, key: str) -> bytes:
        deadline = time.monotonic() + self._timeout_s
        while (version := self._last_version(key)) == 0:
            if time.monotonic() > deadline:
                raise TimeoutError(f"no node has set {key}")
            time.sleep(_POLL_S)
        return self._read(key, version)

    def set(self, key: str, value: str | bytes) -> None:
        # The launchers set their heartbeat all the time, so we list its folder only once.
        version = self._set_versions.pop(key, None) or max(self._last_version(key), 1)
        self._write(key, version, _as_bytes(value))
        self._set_versions[key] = version

    def compare_set(
        self, key: str, expected_value: str | bytes, desired_value: str | bytes
    ) -> bytes:
        version = self._last_version(key)
        if self._read(key, version) == _as_bytes(expected_value):
            desired = _as_bytes(desired_value)
            try:
                self._write(key, version + 1, desired, exclusive=True)
            except FileExistsError:
                pass  # another writer was faster
            else:
                return desired
        return self._read(key, self._last_version(key))

    def append(self, key: str, value: str | bytes) -> None:
        folder = self._folder / quote(key)
        landmark.make_folder(folder)
        durable.write(folder / uuid.uuid4().hex, _as_bytes(value), flush=False)

    def appended(self, key: str) -> bytes:
        """All that was appended to the key, in no certain order. `get` does not see this."""
        folder = self._folder / quote(key)
        files = [folder / name for name in self._list(folder) if not name.startswith(".")]
        return b"".join(map(_read_once, files))

    def _file(self, key: str, version: int) -> Path:
        # A "/" makes a subfolder, so that a read need not list the keys of all earlier rounds.
        # `quote` escapes "@", so a key cannot be mistaken for a version of another.
        return self._folder / f"{quote(key.lstrip('/'))}@{version}"

    def _last_version(self, key: str) -> int:
        """The number of the key's last file, or 0 if the key is not set."""
        names = self._list(self._file(key, 1).parent)
        version = 0
        while self._file(key, version + 1).name in names:
            version += 1
        return version

    def _list(self, folder: Path) -> frozenset[str]:
        # We list the folder instead of asking for a file. An NFS client remembers for a while that
        # a name did not exist, and would not see a new file.
        try:
            return frozenset(os.listdir(folder))  # noqa: PTH208
        except FileNotFoundError:
            # Creating the folder clears that memory too.
            landmark.make_folder(folder)
            return frozenset(os.listdir(folder))  # noqa: PTH208

    def _write(self, key: str, version: int, value: bytes, exclusive: bool = False) -> None:
        durable.write(self._file(key, version), value, exclusive=exclusive, flush=False)

    def _read(self, key: str, version: int) -> bytes:
        return self._file(key, version).read_bytes() if version > 0 else b""


@functools.lru_cache(maxsize=4096)  # two files for each node of a large job
def _read_once(file: Path) -> bytes:
    """Read a file that never changes."""
    return file.read_bytes()


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value

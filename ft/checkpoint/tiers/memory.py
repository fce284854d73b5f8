"""The memory tier: files in a node's RAM, which outlive the processes that wrote them.

Each run has a folder in `checkpoint.memory_dir`. A *slot* in it is a pair of files:
`NAME.safetensors` holds a shard, and `NAME.json` is its manifest. The manifest is removed before
the shard is overwritten, and written again afterwards. So a shard that has a manifest is complete.

Every user of the node can make a folder in /dev/shm, under any name. So a folder is used only while
it belongs to this user, and nobody else can enter it.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import shutil
import stat
import time
import uuid
from collections.abc import Collection
from pathlib import Path

import psutil
import xxhash

from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.format.manifest import Damaged, SnapshotManifest
from ft.records.place import Place, has_run
from ft.records.run_dir import RunDir

# This file holds the run folder's path, and is locked while the run is using the slots. Jobs of
# other releases on this machine read it too, so the folder's inode has a file of its own.
_OWNER = "run-dir.txt"
_OWNER_INODE = "run-inode.txt"
_PEERS_COPY = "replica"  # how such a slot's name begins
# A run folder that is not at its path may be unmounted or renamed, and come back.
ORPHAN_AFTER_S = 7 * 24 * 3600


def is_peers_copy(slot: str) -> bool:
    """Return whether the slot with this name holds a shard that another node sent."""
    return slot.startswith(_PEERS_COPY)


def _is_private(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except OSError:
        return False
    is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    return is_ours and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def _make_private(folder: Path) -> None:
    """Make the folder if it is missing. Raises PermissionError if it is not private."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(folder):
        problem = "it is not a folder of this user's alone; delete it, or set checkpoint.memory_dir"
        raise PermissionError(errno.EACCES, problem, str(folder))


def _user_of(folder: Path) -> Place | None:
    """Return where the run folder was that last used this folder in RAM."""
    try:
        path = (folder / _OWNER).read_bytes()
        inode = (folder / _OWNER_INODE).read_bytes() if (folder / _OWNER_INODE).exists() else b""
    except OSError:
        return None
    return Place(os.fsdecode(path), int(inode) if inode.isdigit() else None) if path else None


class Slot:
    """A buffer for one shard. It is allocated once, and reused for later snapshots.

    To fill it, call `reopen`, write into the buffer, and call `seal`.

    Args:
        path: The shard's file, or None for a buffer in this process's private memory.
        size: The shard's size in bytes.
    """

    def __init__(self, path: Path | None, size: int) -> None:
        self.name = path.stem if path else ""
        self._path = path
        self._size = size
        self._buffer: mmap.mmap | None = None
        self._in_file = False
        self.problem: str | None = None  # why the last shard did not reach its file

    def reopen(self) -> mmap.mmap:
        """Remove the manifest, which marks the slot as incomplete, and return the buffer."""
        if self._path:
            is_private = _is_private(self._path.parent)
            if is_private:
                self._path.with_suffix(".json").unlink(missing_ok=True)
            # If someone deleted the file, the old mapping would still work, but no restart could
            # find the snapshots in it. So make the file again.
            if not (self._in_file and is_private and self._path.exists()):
                self._in_file = self._map(self._path)
        if not self._buffer:
            # Without a file the shard cannot survive a kill, but it can still go on to storage.
            self._buffer = mmap.mmap(-1, self._size, mmap.MAP_PRIVATE)
        return self._buffer

    def _map(self, path: Path) -> bool:
        """Create the file and map it into memory. Returns whether that worked."""
        try:
            _make_private(path.parent)
            with path.open("w+b") as file:
                # Allocate the pages now, while a full tmpfs is an error that we can handle. Later,
                # writing to a page that it cannot supply would kill the process with SIGBUS.
                os.posix_fallocate(file.fileno(), 0, self._size)
                self._buffer = mmap.mmap(file.fileno(), self._size)
        except OSError as error:
            self.problem = f"{path}: {error.strerror}"
            return False
        return True

    def seal(self, manifest_json: str) -> None:
        """Write the manifest, which marks the slot as complete."""
        if self._path and self._in_file:
            partial = self._path.with_suffix(".partial")
            try:
                if not _is_private(partial.parent):
                    raise FileNotFoundError(errno.ENOENT, "its folder was removed")
                partial.write_text(manifest_json)
                partial.replace(self._path.with_suffix(".json"))
                self.problem = None
            except OSError as error:
                self.problem = f"{partial}: {error.strerror}"


class Memory:
    """One run's folder in one node's RAM."""

    def __init__(self, config: CheckpointConfig, run: RunDir) -> None:
        self._run = run
        self._root = Path(config.memory_dir).expanduser()
        self.path = self._choose_folder(run.environment()["run_id"])

    def _choose_folder(self, run_id: str) -> Path:
        """A copy of a run folder has the original's id, but must leave its snapshots alone."""
        usual = self._root / f"ftgpt-{run_id}"
        path_hash = xxhash.xxh3_64_hexdigest(os.fsencode(self._run.path.resolve()))
        of_a_copy = self._root / f"ftgpt-{run_id}-{path_hash}"
        if _is_private(of_a_copy):
            return of_a_copy
        user = _user_of(usual) if _is_private(usual) else None
        return of_a_copy if user and not user.is_now(self._run) else usual

    def _files(self, pattern: str) -> list[Path]:
        return sorted(self.path.glob(pattern)) if _is_private(self.path) else []

    def reserve(self, need: int, cleanup: contextlib.ExitStack) -> str | None:
        """Create the folder, and check that it has room for `need` bytes. Returns why not.

        The folder is marked as in use until `cleanup` is closed.
        """
        try:
            self._remove_orphans()
            _make_private(self.path)
            owner = cleanup.enter_context((self.path / _OWNER).open("w"))
            fcntl.flock(owner, fcntl.LOCK_SH)
            place = Place.of(self._run)
            (self.path / _OWNER_INODE).write_text(str(place.inode))
            owner.write(place.folder)
            owner.flush()
            room = self._room()
        except OSError as error:
            return str(error)
        if room < need:
            problem = f"they need {need / 1e6:,.1f} MB, and {self._root} has {room / 1e6:,.1f} MB"
            if orphans := " ".join(map(str, self._orphans())):
                problem += f". If their runs are gone for good, delete {orphans}"
            return problem
        return None

    def new_slot(self, size: int, *, for_peer: bool = False) -> Slot:
        name = f"{_PEERS_COPY if for_peer else 'own'}-{uuid.uuid4().hex[:12]}.safetensors"
        return Slot(self.path / name, size)

    def _room(self) -> int:
        """Return the bytes that this run could use here, including those that it uses now."""
        held = 0
        for file in self._files("*.safetensors"):
            with contextlib.suppress(FileNotFoundError):
                held += file.stat().st_size
        return held + min(shutil.disk_usage(self.path).free, psutil.virtual_memory().available)

    def manifests(self) -> tuple[dict[str, SnapshotManifest], list[str]]:
        """Return each complete slot's manifest, and a problem for each damaged one."""
        manifests = {}
        problems = []
        for file in self._files("*.json"):
            try:
                manifests[file.stem] = self._manifest(file.stem)
            except Damaged as error:
                problems.append(str(error))
        return manifests, problems

    def _manifest(self, slot: str) -> SnapshotManifest:
        file = self.path / f"{slot}.json"
        try:
            return SnapshotManifest.from_json(file.read_bytes(), file)
        except OSError as error:
            raise Damaged(f"{file} cannot be read: {error}") from error

    def read(self, slot: str) -> tuple[SnapshotManifest, mmap.mmap]:
        """Map a slot's shard into memory and verify it. Raises Damaged if that fails."""
        manifest = self._manifest(slot)
        path = self.path / f"{slot}.safetensors"
        try:
            with path.open("rb") as file:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except (OSError, ValueError) as error:  # mmap raises ValueError for an empty file
            raise Damaged(f"{path} cannot be read: {error}") from error
        manifest.files[0].verify(content, path)
        return manifest, content

    def slots(self) -> set[str]:
        """Return the names of all slots in the folder, complete or not."""
        return {file.stem for file in self._files("*") if file.name not in (_OWNER, _OWNER_INODE)}

    def drop(self, slots: Collection[str]) -> None:
        """Delete these slots. Each manifest goes first, so that none is left without its shard."""
        for slot in slots if _is_private(self.path) else ():
            for suffix in ".json", ".partial", ".safetensors":
                with contextlib.suppress(OSError):
                    (self.path / f"{slot}{suffix}").unlink()

    def remove(self) -> None:
        """Delete the run's whole folder in RAM."""
        if _is_private(self.path):
            shutil.rmtree(self.path, ignore_errors=True)

    def _remove_orphans(self) -> None:
        """Delete the snapshots of runs that are long gone, or they would stay until a reboot."""
        for folder in self._orphans():
            with contextlib.suppress(OSError):
                if time.time() - folder.stat().st_mtime > ORPHAN_AFTER_S:
                    shutil.rmtree(folder)

    def _orphans(self) -> list[Path]:
        """Return this user's folders whose run is not in progress, and not at its path."""
        orphans = []
        for folder in filter(_is_private, self._root.glob("ftgpt-*")):
            with contextlib.suppress(OSError), (folder / _OWNER).open("rb") as owner:
                user = _user_of(folder)
                if folder == self.path or not user:
                    continue  # that run is just starting
                fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises if it is in progress
                if not has_run(user.folder, folder.name.split("-")[1]):
                    orphans.append(folder)
        return orphans

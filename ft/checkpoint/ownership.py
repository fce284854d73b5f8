"""Which run folder a `checkpoint.dir` belongs to.

A run deletes the checkpoints that it no longer needs, so two run folders must never share storage.
The run's id cannot tell them apart, because a copy of a folder has the same id. So `run-id.txt` in
the storage also has the folder's `Place`.

The run folder keeps a copy of that file, as `storage.txt`. While the copy is right, a launch leaves
storage alone, so that a run can resume from RAM while its storage is down.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple, Self

from ft.base import durable
from ft.base.errors import InputError
from ft.checkpoint.tiers.storage import OWNER_FILE, Storage
from ft.records.place import Place, has_run
from ft.records.run_dir import RunDir


class Owner(NamedTuple):
    """The content of `run-id.txt`. In format 1 it has only the first line, which is the id."""

    run_id: str
    place: Place
    root: str  # a copy of the storage has this file too, but another root

    @classmethod
    def of(cls, run: RunDir, storage: Storage) -> Self:
        return cls(run.environment()["run_id"], Place.of(run), _real(storage))

    @classmethod
    def parse(cls, text: bytes) -> Self | None:
        """Return None for format 1."""
        run_id, _, rest = text.decode(errors="replace").partition("\n")
        try:
            fields = json.loads(rest)
            return cls(run_id, Place(fields["folder"], fields["inode"]), fields["root"])
        except (ValueError, TypeError, KeyError):
            return None

    def text(self) -> bytes:
        fields = {"format": 2, **self.place._asdict(), "root": self.root}
        return f"{self.run_id}\n{json.dumps(fields)}\n".encode()


def run_of(storage: Storage) -> RunDir | None:
    """Return the run that owns `storage`, if its folder is still where it was."""
    owner = Owner.parse(storage.owner() or b"")
    is_there = owner and has_run(owner.place.folder, owner.run_id)
    return RunDir(owner.place.folder) if owner and is_there else None


def take(storage: Storage, run: RunDir, *, may_be_lost: bool) -> None:
    """Make `storage` this run folder's, or refuse it.

    Args:
        storage: The launch's `checkpoint.dir`.
        run: The run.
        may_be_lost: Whether to take storage that the run has used, and that now has nothing of it.
    """
    ours = Owner.of(run, storage)
    recorded = run.storage_file.read_bytes() if run.storage_file.exists() else b""
    if recorded == ours.text() and not may_be_lost:
        return
    text = storage.owner()
    if text is not None and text.partition(b"\n")[0] != ours.run_id.encode():
        raise _another_runs(storage)
    if original := _original_that_uses(storage, text, run):
        raise InputError(
            f"{run.path} is a copy of the run folder that was last at {original}, which keeps its "
            f"checkpoints in {storage.root}. Copy those too, and point checkpoint.dir at the copy. "
            f"If no other folder of this run is left, delete {storage.root}/{OWNER_FILE}"
        )
    used_before = [_real(Storage.last_used_by(run)), getattr(Owner.parse(recorded), "root", None)]
    if text is None and ours.root in used_before and not may_be_lost:
        storage.check_identity(ours.run_id)
    try:
        storage.set_owner(ours.text(), is_first=text is None)
    except FileExistsError:
        raise _another_runs(storage) from None
    durable.write(run.storage_file, ours.text())


def _original_that_uses(storage: Storage, text: bytes | None, run: RunDir) -> str | None:
    """Return the path of another folder of this run that `storage` belongs to, if there is one."""
    root = _real(storage)
    if owner := Owner.parse(text or b""):
        is_another_folders = owner.root == root and not owner.place.is_now(run)
        return owner.place.folder if is_another_folders else None

    # The storage does not say. It may be inside a run folder, or be that of the first launch.
    environment = run.environment()
    for other in RunDir(Path(root).parent), RunDir(environment.get("folder", run.path)):
        is_other = has_run(other.path, environment["run_id"]) and not other.path.samefile(run.path)
        if is_other and _real(Storage.last_used_by(other)) == root:
            return str(other.path)
    # In format 1, a folder that is not where it was last launched may be renamed, or be a copy.
    launch = run.last_launch()
    if text is not None and launch and _real(Storage.last_used_by(run)) == root:
        last = Path(launch["working_directory"], RunDir(launch["config"]["run"]["dir"]).path)
        return None if last.resolve() == run.path.resolve() else str(last)
    return None


def _another_runs(storage: Storage) -> InputError:
    return InputError(
        f"{storage.root} is another run's (see {OWNER_FILE}); set another checkpoint.dir"
    )


def _real(storage: Storage) -> str:
    return storage.root if "://" in storage.root else os.path.realpath(storage.root)

"""Which run folder a `checkpoint.dir` belongs to.

A run deletes the checkpoints that it no longer needs, so two run folders must never share storage.
The run's id cannot tell them apart, because a copy of a folder has the same id. So `run-id.txt` in
the storage also names the folder, by its path and its inode. A rename keeps the inode, a restore
from a backup keeps the path, and a copy has neither.

The run folder keeps a copy of that file, as `storage.txt`. While the copy is right, a launch leaves
storage alone, so that a run can resume from RAM while its storage is down.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple, Self

from ft.checkpoint.tiers.storage import OWNER_FILE, Storage
from ft.errors import InputError
from ft.records import durable
from ft.records.run_dir import RunDir


class Owner(NamedTuple):
    """The content of `run-id.txt`. In format 1 it has only the first line, which is the id."""

    run_id: str
    folder: str
    inode: int | None
    root: str  # a copy of the storage has this file too, but another root

    @classmethod
    def of(cls, run: RunDir, storage: Storage) -> Self:
        folder = run.path.resolve()
        return cls(run.environment()["run_id"], str(folder), folder.stat().st_ino, _real(storage))

    def text(self) -> bytes:
        fields = {"format": 2, "folder": self.folder, "inode": self.inode, "root": self.root}
        return f"{self.run_id}\n{json.dumps(fields)}\n".encode()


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
    if text is not None:
        _refuse_another_owner(_parse(text, run), ours, storage, run)
    elif not may_be_lost and ours.root in (
        _real(Storage.last_used_by(run)),
        _parse(recorded, run).root,
    ):
        storage.check_identity(ours.run_id)
    try:
        storage.set_owner(ours.text(), is_first=text is None)
    except FileExistsError:
        raise _another_runs(storage) from None
    durable.write(run.storage_file, ours.text())


def _parse(text: bytes, run: RunDir) -> Owner:
    run_id, _, rest = text.decode(errors="replace").partition("\n")
    with contextlib.suppress(ValueError, TypeError, KeyError):
        fields = json.loads(rest)
        return Owner(run_id, fields["folder"], fields["inode"], fields["root"])
    # In format 1, the run's own records say where it was when it last used its storage.
    folder = Path(run.environment().get("folder", run.path))
    if launch := run.last_launch():
        folder = Path(launch["working_directory"], RunDir(launch["config"]["run"]["dir"]).path)
    return Owner(run_id, str(folder.resolve()), None, _real(Storage.last_used_by(run)))


def _refuse_another_owner(theirs: Owner, ours: Owner, storage: Storage, run: RunDir) -> None:
    if theirs.run_id != ours.run_id:
        raise _another_runs(storage)
    is_same_folder = theirs.folder == ours.folder or theirs.inode == ours.inode
    if theirs.root == ours.root and not is_same_folder:
        raise InputError(
            f"{run.path} is a copy of the run folder that was last at {theirs.folder}, which keeps "
            f"its checkpoints in {storage.root}. Copy those too, and point checkpoint.dir at the "
            f"copy. If no other folder of this run is left, delete {storage.root}/{OWNER_FILE}"
        )


def _another_runs(storage: Storage) -> InputError:
    return InputError(
        f"{storage.root} is another run's (see {OWNER_FILE}); set another checkpoint.dir"
    )


def _real(storage: Storage) -> str:
    return storage.root if "://" in storage.root else os.path.realpath(storage.root)

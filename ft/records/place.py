"""Tells a run folder from its copies, which have the same files and the same run id."""

import contextlib
from pathlib import Path
from typing import NamedTuple, Self

from ft.records.run_dir import RunDir


class Place(NamedTuple):
    """Where a run folder was at some launch. Earlier releases recorded no inode."""

    folder: str
    inode: int | None

    @classmethod
    def of(cls, run: RunDir) -> Self:
        folder = run.path.resolve()
        return cls(str(folder), folder.stat().st_ino)

    def is_now(self, run: RunDir) -> bool:
        """Return whether `run` is the folder that was here, and not a copy of it.

        A rename keeps the inode. The path alone counts too, because some file systems give other
        inodes at each mount. But not if the old folder lies beside it, under a new name.
        """
        now = Place.of(run)
        if now.inode == self.inode or now.folder != self.folder:
            return now.inode == self.inode
        run_id = run.environment()["run_id"]
        with contextlib.suppress(OSError):
            for sibling in Path(now.folder).parent.iterdir():
                if sibling.lstat().st_ino == self.inode and has_run(sibling, run_id):
                    return False
        return True


def has_run(folder: str | Path, run_id: str) -> bool:
    """Return whether the run with this id is in `folder`."""
    try:
        return run_id.encode() in RunDir(folder).environment_file.read_bytes()
    except OSError:
        return False

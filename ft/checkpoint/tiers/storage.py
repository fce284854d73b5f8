"""The disk tier, also called storage: checkpoints in a folder or on S3.

    step-00000100/rank-00000-gen-000001.safetensors    one shard for each rank
    step-00000100/manifest.json                        written last

A checkpoint exists once its manifest does, and consists of just the files that the manifest lists.
"""

import functools
import os
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from ft.base.errors import SERVER_IS_AWAY, InputError
from ft.base.retry import retry
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.format import shards
from ft.checkpoint.format.manifest import NAME, SHARD_NAME, Damaged, Manifest, ShardFile
from ft.checkpoint.tiers.backends import Backend, Folder, Unreachable
from ft.checkpoint.tiers.s3 import S3
from ft.records.decisions import check_old_claims
from ft.records.history import History
from ft.records.run_dir import RunDir
from ft.watchdog import heartbeat

T = TypeVar("T")

RETRY_AFTER_S = (0.1, 0.5, 2.5)  # the pauses before the second, third and fourth try of a call
# These errors are correct answers from a working storage, so another try would not help.
_NOT_RETRIED = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
OWNER_FILE = "run-id.txt"
# A shard, a manifest, or the temporary file of either. Group 1 is a shard's generation.
_OUR_FILE = re.compile(rf"\.?(?:{SHARD_NAME.pattern}|{re.escape(NAME)})(?:\.\w+\.partial)?")


@dataclass
class Entry:
    """One step's folder. If it has neither a manifest nor a problem, it was never committed."""

    step: int
    names: list[str]  # of our files in it
    manifest: Manifest | None = None
    problem: str | None = None  # why its manifest cannot be read


class Storage:
    """The checkpoints under `root`, which is a folder or an `s3://` URL.

    Failed calls are tried again: for three seconds in a folder, and half a minute on S3. A read
    then raises Unreachable. Only a file that is missing, or has the wrong bytes, is Damaged. Files
    that we did not write are never listed or deleted.

    Args:
        root: The folder or URL.
        on_progress: Called as a transfer goes on. By default it is the training thread's heartbeat.
    """

    def __init__(self, root: str, on_progress: Callable[[], None] = heartbeat.tick) -> None:
        self._backend: Backend
        if root.startswith("s3://"):
            self.root = root.rstrip("/")
            self._backend = S3(self.root, on_progress)
        else:
            self.root = os.path.abspath(os.path.expanduser(root))  # noqa: PTH100, PTH111
            self._backend = Folder(self.root, on_progress)

    @classmethod
    def of(cls, config: CheckpointConfig, run: RunDir) -> Self:
        """Return the storage that `config` names."""
        return cls(config.dir or str(run.path / "checkpoints"))

    @classmethod
    def last_used_by(cls, run: RunDir) -> Self:
        """Return the storage that a run last saved to, or else that of its first launch."""
        progress = run.progress()
        if progress.stored_step:
            folder = progress.storage
        else:
            folder = run.first_config().get("checkpoint", {}).get("dir")
        return cls.of(CheckpointConfig(dir=folder), run)

    def where(self, step: int, name: str = "") -> str:
        """Return the full path or URL of a step's folder, or of a file in it."""
        return f"{self.root}/{_path(step, name)}".rstrip("/")

    def check_writable(self) -> None:
        """Raise InputError unless a file can be written here, and deleted again.

        An outage says nothing about the setting, so it is raised as Unreachable.
        """
        probe = f".probe-{uuid.uuid4().hex}"
        try:
            self._backend.write(probe, bytearray(1))
            self._backend.delete(probe)
        except OSError as error:
            if is_outage(error):
                raise self._unreachable(error) from error
            raise InputError(f"cannot write to checkpoint.dir={self.root}: {error}") from error

    # Whose storage this is. `ft.checkpoint.ownership` decides that.

    def owner(self) -> bytes | None:
        """Return the content of `run-id.txt`, or None if there is no such file."""
        try:
            return bytes(_retrying(lambda: self._backend.read(OWNER_FILE)))
        except _NOT_RETRIED:
            return None
        except OSError as error:
            raise self._unreachable(error) from error

    def set_owner(self, text: bytes, *, is_first: bool) -> None:
        """Write `run-id.txt`. With `is_first`, raise FileExistsError if another run was faster."""
        self._backend.write(OWNER_FILE, bytearray(text), exclusive=is_first)

    def release(self) -> None:
        """Undo `set_owner`."""
        self._backend.delete(OWNER_FILE)

    def check_identity(self, run_id: str) -> None:
        """Raise Unreachable unless this is still the storage that the run has taken.

        Where a share is not mounted, its path is an empty folder or none. A checkpoint that was
        written there would be hidden as soon as the share came back.
        """
        if (owner := self.owner()) is not None:
            is_ours = owner.partition(b"\n")[0] == run_id.encode()
        else:
            is_ours = any(e.manifest and e.manifest.run_id == run_id for e in self.entries())
        if not is_ours:
            raise Unreachable(
                f"cannot reach {self.root}: this run's {OWNER_FILE} is not there. Is it mounted? "
                "If it is lost for good, set another checkpoint.dir"
            )

    # Reading

    def steps(self) -> list[int]:
        """Return the steps that have a folder, newest first."""
        matches = (re.fullmatch(r"step-(\d{8,})", name) for name in self._names(""))
        return sorted({int(match[1]) for match in matches if match}, reverse=True)

    def entries(self, steps: Iterable[int] | None = None) -> Iterator[Entry]:
        """Yield an entry for each of the `steps` that has files of ours. By default, newest first.

        Each is read when it is asked for, since an old run has thousands of milestones.
        """
        for step in self.steps() if steps is None else steps:
            entry = Entry(step, list(filter(_OUR_FILE.fullmatch, self._names(_path(step, "")))))
            if NAME in entry.names:
                try:
                    entry.manifest = self.manifest(step)
                except Damaged as error:
                    entry.problem = str(error)
            if entry.names:
                yield entry

    def _names(self, folder: str) -> list[str]:
        try:
            return _retrying(lambda: self._backend.names(folder))
        except _NOT_RETRIED:
            raise
        except OSError as error:
            raise self._unreachable(error) from error

    def survey(
        self, run: RunDir, decisions: History, steps: Iterable[int] | None = None
    ) -> Iterator[Entry]:
        """Yield those of the `entries` that are valid checkpoints under `decisions`.

        Those whose manifest is damaged or lost are included, with a `problem`, since they may
        have been valid. Raises InputError at a checkpoint that belongs to another run.
        """
        run_id = run.environment()["run_id"]
        for entry in self.entries(steps):
            manifest = entry.manifest
            where = self.where(entry.step)
            if not manifest:
                if not entry.problem and run.was_stored(entry.step):
                    entry.problem = f"{self.where(entry.step, NAME)} is missing"
                if entry.problem:
                    yield entry
            elif manifest.run_id != run_id:
                raise InputError(
                    f"{where} is another run's: it lacks the run_id that {run.environment_file} "
                    "gives. Choose another checkpoint.dir"
                )
            else:
                check_old_claims(run, decisions, manifest.decisions, where)
                if decisions.is_valid_checkpoint(entry.step, manifest.decisions, where):
                    yield entry

    def manifest(self, step: int) -> Manifest:
        """Read a step's manifest. Raises Damaged if it is missing or wrong."""
        where = self.where(step, NAME)
        manifest = Manifest.from_json(self._read(step, NAME), where)
        if manifest.step != step:
            raise Damaged(f"{where} is that of step {manifest.step}")
        return manifest

    def read(self, step: int, file: ShardFile) -> bytearray:
        """Read and verify one shard. Raises Damaged if it is missing or wrong."""
        content = self._read(step, file.name)
        file.verify(content, self.where(step, file.name))
        return content

    def _read(self, step: int, name: str) -> bytearray:
        try:
            return _retrying(lambda: self._backend.read(_path(step, name)))
        except FileNotFoundError as error:
            raise Damaged(f"{self.where(step, name)} is missing") from error
        except _NOT_RETRIED as error:
            raise Damaged(f"{self.where(step, name)} cannot be read: {error}") from error
        except Unreachable:
            raise
        except OSError as error:
            raise Unreachable(
                f"cannot reach {self.where(step, name)}: {error}. If that file is lost for good, "
                f"move {self.where(step)} away"
            ) from error

    def _unreachable(self, error: OSError) -> Unreachable:
        if isinstance(error, Unreachable):
            return Unreachable(str(error))
        return Unreachable(f"cannot reach {self.root}: {error}")

    def problem(self, manifest: Manifest) -> str | None:
        """Read every shard of a checkpoint, and return what is wrong with the first bad one."""
        try:
            for file in manifest.files:
                self.read(manifest.step, file)
        except Damaged as error:
            return str(error)
        return None

    def digest(self, step: int) -> str:
        """Return a hash of a step's tensors, which is the same for any number of ranks."""
        return self._digest(self.manifest(step))

    def _digest(self, manifest: Manifest) -> str:
        return shards.digest(self.read(manifest.step, file) for file in manifest.files)

    # Writing

    def write(self, step: int, file: ShardFile, content: shards.Buffer) -> None:
        """Write one shard. It is not part of a checkpoint until `commit`."""
        # Retry even "not found": rank 0 may just have deleted an older generation's files from
        # this step's folder, and with them the folder.
        _retrying(lambda: self._backend.write(_path(step, file.name), content), final=())

    def commit(self, manifest: Manifest) -> None:
        """Write the manifest, which turns the shards that it lists into a checkpoint.

        A milestone is never overwritten with other bytes, unless a decision has made it invalid.
        """
        step = manifest.step
        # The folder may hold an earlier save of this step: incomplete, damaged or rolled back.
        # Its shards must go, since torch.distributed.checkpoint reads every shard in a folder.
        for entry in self.entries([step]):
            old = entry.manifest
            if old and old.run_id != manifest.run_id:
                raise FileExistsError(f"{self.where(step)} belongs to another run")
            if old and old.milestone and old.decisions == manifest.decisions:
                if self._keep_milestone(entry, old, manifest):
                    return
                manifest = replace(manifest, milestone=True)
            self.delete(entry, manifest.generation, but=[file.name for file in manifest.files])
        text = bytearray(manifest.to_json().encode())

        def create_manifest() -> None:
            try:
                self._backend.write(_path(step, NAME), text, exclusive=True)
            except FileExistsError:
                # That is fine if it is ours: an earlier try succeeded, but its reply was lost.
                if self._backend.read(_path(step, NAME)) != text:
                    raise

        _retrying(create_manifest)

    def _keep_milestone(self, entry: Entry, old: Manifest, new: Manifest) -> bool:
        """Return whether the milestone `old` stays. It is replaced only if it is damaged.

        If it stays, the shards of `new` are deleted. Raises FileExistsError if their bytes differ.
        """
        is_whole = not self.problem(old)
        if _checksums(old) == _checksums(new):
            differs = False
        elif is_whole:
            differs = self._digest(old) != self._digest(new)  # the number of ranks may differ
        else:
            differs = len(old.files) == len(new.files)
        if is_whole or differs:
            self.delete(entry, new.generation, but=[NAME, *(file.name for file in old.files)])
        if differs:
            raise FileExistsError(
                "it is a milestone, and this time the step has given other bytes. The milestone "
                "is kept; move its folder away if the new bytes are to take its place"
            )
        return is_whole

    def delete(self, entry: Entry, generation: int, but: Collection[str] = ()) -> None:
        """Delete a step's files, except those in `but` and those of a later generation.

        So a generation that has been superseded cannot delete its successor's checkpoints.
        """
        if entry.manifest and entry.manifest.generation > generation:
            return
        # The manifest goes first, so that it never lists what is gone.
        for name in sorted(entry.names, key=lambda name: name != NAME):
            match = _OUR_FILE.fullmatch(name)
            if not match or name in but:
                continue
            written_by = int(match[1] or 0)  # a manifest's name has no generation
            if written_by <= generation:
                _retrying(functools.partial(self._backend.delete, _path(entry.step, name)))

    def abort_uploads(self, committed: Manifest) -> None:
        """Abort the uploads that killed or failed saves have left. S3 would keep them for ever.

        Those of a later generation stay, and so do those of this generation's next save.
        """

        def is_abandoned(path: str) -> bool:
            match = re.fullmatch(rf"step-(\d{{8,}})/{SHARD_NAME.pattern}", path)
            if not match:
                return False
            step, generation = int(match[1]), int(match[2])
            return (generation, step) <= (committed.generation, committed.step)

        self._backend.abort_uploads(is_abandoned)


def is_outage(error: OSError) -> bool:
    """Return whether storage was away. If it is full, or refuses us, the user has to act."""
    return isinstance(error, Unreachable) or error.errno in SERVER_IS_AWAY


def _checksums(manifest: Manifest) -> list[str]:
    return [file.xxh3_128 for file in manifest.files]


def _path(step: int, name: str) -> str:
    return f"step-{step:08d}/{name}"


def _retrying(action: Callable[[], T], final: tuple[type[OSError], ...] = _NOT_RETRIED) -> T:
    """Call `action`, and try again after any OSError that is not one of the `final` kinds."""

    def may_pass(error: Exception) -> bool:
        # A backend that raises Unreachable has made its own tries.
        return isinstance(error, OSError) and not isinstance(error, (*final, Unreachable))

    return retry(action, RETRY_AFTER_S, may_pass)

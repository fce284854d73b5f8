"""Saving a snapshot to storage, in two phases.

First every rank writes its shard. When all have, rank 0 *commits* the checkpoint by writing the
manifest, which lists the shards. Shards without a manifest are never restored, so a kill at any
point leaves either a complete checkpoint or none.

Under HSDP each shard is written once, and the replicas take the shards in turn.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future

from ft.base import durable
from ft.base.faults import FaultHook
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.format.manifest import Damaged, Manifest, ShardFile
from ft.checkpoint.retention import Retention
from ft.checkpoint.staging import Snapshot
from ft.checkpoint.tier import Tier
from ft.checkpoint.tiers.backends import Unreachable
from ft.checkpoint.tiers.storage import Storage, is_outage
from ft.checkpoint.waiting import wait_for_all
from ft.parallel.group import Group
from ft.records.generations import Generation
from ft.watchdog import heartbeat


def writer_of(shard: int, shards: int, ranks: int) -> int:
    """Return the rank that writes a shard to storage."""
    replicas = ranks // shards
    replica = shard % replicas
    return replica * shards + shard


class StorageWriter:
    """One rank's part in the saves to storage.

    A storage error does not stop training. It is returned as a *problem*: a message for the user.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        tier: Tier,
        damaged_steps: Collection[int],
        trusted_step: Callable[[], int | None],
        generation: Generation,
        group: Group,
        faults: FaultHook,
    ) -> None:
        self._config = config
        self._tier = tier
        self._generation = generation
        self._group = group
        self._writers = [writer_of(n, group.shards, group.size) for n in range(group.shards)]
        self._faults = faults
        self._run = generation.run
        self._run_id = self._run.environment()["run_id"]
        # Each of these records progress in the heartbeat of the thread that uses it.
        self.storage = Storage.of(config, self._run)
        self._background = Storage(self.storage.root, functools.partial(heartbeat.tick, "save"))
        self._retention = Retention(
            config, self._background, generation.history, damaged_steps, trusted_step
        )
        self._commit_job: Future[str | None] | None = None  # the newest; only rank 0 has one
        self.last_step = 0  # the last step that was passed to `commit`, which may have failed
        self.met_outage = False  # whether this rank's last save failed because storage was away
        self._is_noted = False  # whether the run's progress names this storage
        if group.rank == 0:
            self._is_noted = Storage.last_used_by(self._run).root == self.storage.root
        self._may_have_left_uploads = True  # an earlier generation may have been killed in a save

    def write_shard(self, snapshot: Snapshot) -> str | None:
        """Write this rank's shard of a staged snapshot. Returns the problem, if any."""
        assert snapshot.content and snapshot.manifest
        self.met_outage = False
        try:
            if self._group.rank in self._writers:
                with self._on_our_storage():
                    file = snapshot.manifest.files[0]
                    self._background.write(snapshot.step, file, snapshot.content)
        except OSError as error:
            self.met_outage = is_outage(error)
            return f"{self.storage.where(snapshot.step)}: {error}"
        self._faults.reach("save", snapshot.step)
        return None

    @contextlib.contextmanager
    def _on_our_storage(self) -> Iterator[None]:
        """Check before a write and after it, since a share may be unmounted at any moment."""
        if self._config.dir:
            self._background.check_identity(self._run_id)
        yield
        if self._config.dir:
            self._background.check_identity(self._run_id)

    def commit(
        self, snapshot: Snapshot, problem: str | None, milestone: bool, costs: dict[str, float]
    ) -> None:
        """Start the commit, in the background. Every rank calls this, once all shards are written.

        Args:
            snapshot: The snapshot that was written.
            problem: What `write_shard` returned on this rank.
            milestone: Whether to keep this checkpoint for good.
            costs: Timings for the `checkpoint` event.
        """
        staged = snapshot.manifest
        assert staged
        # Rank 0 needs every shard's name and checksum, and must know if any write failed.
        reports = self._group.gather((vars(staged.files[0]), problem))
        self.last_step = snapshot.step
        if self._group.rank != 0:
            return
        manifest = Manifest(
            generation=staged.generation,
            step=staged.step,
            decisions=staged.decisions,
            values=staged.values,
            files=[ShardFile(**reports[rank][0]) for rank in self._writers],
            run_id=self._run_id,
            tensors=snapshot.tensors,
            milestone=milestone,
        )
        first_problem = next((problem for _, problem in reports if problem), None)
        # This uses the thread that writes the shards, so the next save waits for a slow commit.
        self._commit_job = self._tier.thread.submit(self._commit, manifest, first_problem, costs)

    def is_committing(self) -> bool:
        return self._commit_job is not None and not self._commit_job.done()

    def raise_if_commit_crashed(self) -> None:
        """Raise on this thread any exception that ended the last commit. This does not wait."""
        if self._commit_job and self._commit_job.done():
            self._commit_job.result()

    def wait_for_commit(self) -> str | None:
        """Wait for the last commit, and return its problem, if any. Every rank must call this."""
        job = self._commit_job
        wait_for_all(self._group, job, is_watched=True)
        # Only rank 0 writes the manifest, so only it knows whether the checkpoint exists.
        return self._group.lead(lambda: job.result() if job else None)

    def is_stored(self, step: int) -> bool:
        """Return whether storage has a valid checkpoint of `step`. This reads all of its bytes."""
        try:
            manifest = self.storage.manifest(step)
            is_valid = manifest.decisions == self._generation.history.in_force(step)
            return is_valid and not self.storage.problem(manifest)
        except (Damaged, Unreachable):
            return False  # the save that follows reports an outage

    def delete_after(self, step: int) -> None:
        with contextlib.suppress(OSError):
            for entry in self.storage.entries(each for each in self.storage.steps() if each > step):
                self.storage.delete(entry, self._generation.number)

    # The rest runs on rank 0, on the disk tier's thread.

    def _commit(
        self, manifest: Manifest, problem: str | None, costs: dict[str, float]
    ) -> str | None:
        with heartbeat.background("save"):
            self._generation.check()
            if not problem:
                problem = self._write_manifest(manifest) or self._note_commit(manifest.step)
            if problem:
                self._may_have_left_uploads = True
                self._delete_uncommitted_shards(manifest)
                self._run.warn(f"step {manifest.step} was not saved: {problem}")
            else:
                self._log_and_prune(manifest, costs)
        if problem and self._tier.auto_interval:
            self._tier.auto_interval.failed()
        return problem

    def _write_manifest(self, manifest: Manifest) -> str | None:
        # A restart from this checkpoint will not log the earlier steps again, so their rows
        # should be on the disk first. But trouble with a log must not cost a checkpoint.
        for log in self._run.metrics_file, self._run.fingerprints_file:
            with contextlib.suppress(OSError):
                durable.sync(log)
        try:
            with self._on_our_storage():
                self._background.commit(manifest)
        except (OSError, Damaged) as error:
            self.met_outage = isinstance(error, OSError) and is_outage(error)
            return f"{self.storage.where(manifest.step)}: {error}"
        return None

    def _note_commit(self, step: int) -> str | None:
        """Record the commit in the run folder. Returns a problem if nobody could find it."""
        storage = self.storage.root if self._config.dir else None
        try:
            self._generation.note(lambda progress: progress.note_commit(step, storage))
            self._is_noted = True
        except OSError as error:
            if not self._is_noted:
                self.met_outage = True
                return f"cannot record it in {self._run.path}: {error}"
        return None

    def _delete_uncommitted_shards(self, manifest: Manifest) -> None:
        """Free the space that a failed save took, since the disk may be full."""
        with contextlib.suppress(OSError):
            for entry in self._background.entries([manifest.step]):
                if not entry.manifest and not entry.problem:
                    self._background.delete(entry, manifest.generation)

    def _log_and_prune(self, manifest: Manifest, costs: dict[str, float]) -> None:
        self._faults.reach("commit", manifest.step)
        location = {"dir": self.storage.root} if self._config.dir else {}
        fields = {"step": manifest.step, "tier": "disk", "milestone": manifest.milestone}
        self._run.log_event("checkpoint", **fields, **costs, **location)
        try:
            self._retention.prune(manifest)
        except OSError as error:
            self._run.warn(f"cannot delete old checkpoints in {self.storage.root}: {error}")
        if self._may_have_left_uploads:
            self._abort_uploads(manifest)

    def _abort_uploads(self, manifest: Manifest) -> None:
        try:
            self._background.abort_uploads(manifest)
            self._may_have_left_uploads = False
        except OSError as error:
            self._may_have_left_uploads = is_outage(error)  # a refusal would only come again
            self._run.warn(
                f"cannot abort unfinished uploads in {self.storage.root}: {error}. Grant the "
                "permission, or give the bucket a lifecycle rule for incomplete multipart uploads"
            )

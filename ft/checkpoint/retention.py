"""Retention: which checkpoints stay in storage, and deleting the others."""

from collections.abc import Callable, Collection, Iterator, Sequence

from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.format.manifest import Manifest
from ft.checkpoint.tiers.storage import Entry, Storage
from ft.records.history import History


def steps_to_keep(steps: Sequence[int], keep: int, rewind: int) -> set[int]:
    """Choose the newest `keep` of `steps`, and those that a rollback of `rewind` steps needs.

    `steps` are those of the usable checkpoints, newest first.
    """
    old_enough = [step for step in steps if step <= steps[0] - rewind]
    too_recent = steps[: len(steps) - len(old_enough)]
    # A rollback needs the newest one that is old enough. The oldest of the recent ones stays too.
    # Otherwise each would be deleted before it became old enough to take over.
    return {*steps[:keep], *old_enough[:1], *too_recent[-1:]}


class Retention:
    """Deletes old checkpoints after each commit. Only rank 0 uses it.

    `damaged_steps` are the stored checkpoints that the restore tried and could not read.
    `trusted_step` returns the step that a failed audit would go back to, if there are audits.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        storage: Storage,
        decisions: History,
        damaged_steps: Collection[int],
        trusted_step: Callable[[], int | None],
    ) -> None:
        self._config = config
        self._storage = storage
        self._decisions = decisions
        self._damaged_steps = set(damaged_steps)
        self._trusted_step = trusted_step
        self._old_milestones: set[int] = set()

    def prune(self, newest: Manifest) -> None:
        """Delete what is no longer needed, now that `newest` is committed."""
        self._damaged_steps.discard(newest.step)  # it has just been written again
        entries = list(self._entries(newest))
        valid = [e.manifest for e in entries if e.manifest and self._is_valid(e.manifest, newest)]
        if newest not in valid:
            return  # the listing does not show the new checkpoint, so keep all the old ones

        keep = self._steps_to_keep(valid, newest.step)
        for entry in entries:
            belongs_to_another_run = entry.manifest and entry.manifest.run_id != newest.run_id
            # A manifest that cannot be read right now may be a milestone's, or another run's.
            if entry.step in keep or entry.problem or belongs_to_another_run:
                continue
            if entry.step > newest.step:
                # Our other ranks may be writing this step, so delete only older generations' files.
                self._storage.delete(entry, newest.generation - 1)
            else:
                self._storage.delete(entry, newest.generation)

    def _is_valid(self, manifest: Manifest, newest: Manifest) -> bool:
        is_ours = manifest.run_id == newest.run_id
        return is_ours and manifest.decisions == self._decisions.in_force(manifest.step)

    def _entries(self, newest: Manifest) -> Iterator[Entry]:
        """Yield the entries, newest first, without the milestones that are too old to matter."""
        every = self._config.milestone_every
        needed_up_to = min(newest.step - self._config.rewind, self._trusted_step() or newest.step)
        to_find = self._config.keep
        for step in self._storage.steps():
            if not to_find and (step in self._old_milestones or (every and step % every == 0)):
                continue
            for entry in self._storage.entries([step]):
                manifest = entry.manifest
                if manifest and self._is_valid(manifest, newest):
                    if not to_find and manifest.milestone:
                        self._old_milestones.add(step)
                        continue
                    if to_find and step <= needed_up_to and step not in self._damaged_steps:
                        to_find -= 1
                yield entry

    def _steps_to_keep(self, valid: Sequence[Manifest], newest_step: int) -> set[int]:
        # A damaged checkpoint, or one that is ahead of the run, must not push out a good one.
        usable = [
            manifest.step
            for manifest in valid
            if manifest.step <= newest_step and manifest.step not in self._damaged_steps
        ]
        keep = steps_to_keep(usable, self._config.keep, self._config.rewind)
        trusted_step = self._trusted_step() or 0
        if trusted := [step for step in usable if step <= trusted_step]:
            keep.add(max(trusted))
        for manifest in valid:
            # The restore could not read the later ones, but their files may only have been away.
            if manifest.milestone or manifest.step > newest_step:
                keep.add(manifest.step)
        return keep

"""Choosing the step that a rollback goes back to.

The decision to go back invalidates every later checkpoint, for good. So the checkpoint that the run
will need is read and verified first. If storage cannot be reached, the run stops with nothing
decided, and the next launch comes to the same point again.
"""

from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.format.manifest import Manifest
from ft.checkpoint.restore import open_stored
from ft.checkpoint.tiers.backends import Unreachable
from ft.checkpoint.tiers.storage import Storage
from ft.checkpoint.waiting import lead_slowly
from ft.parallel.group import Group
from ft.records.generations import Generation
from ft.records.run_dir import RunDir


def rollback_target(
    config: CheckpointConfig, generation: Generation, group: Group, wanted: int
) -> int:
    """Return `wanted`, unless the checkpoints up to that step are damaged or lost.

    In that case, warn and return the step of the oldest whole one. Every rank must call this.
    """
    storage = Storage.of(config, generation.run)
    wanted = group.lead(lambda: _not_before_the_branch(generation.run, wanted))

    def list_storage() -> tuple[list[str], bool]:
        try:
            entries = storage.survey(generation.run, generation.timeline)
        except Unreachable:
            raise
        except OSError:
            return [], False  # the restore will report this, if it needs storage
        steps = [entry.step for entry in entries] + _saved_steps(generation.run)
        manifests = [entry.manifest.to_json() for entry in entries if entry.manifest]
        return manifests, any(step <= wanted for step in steps)

    texts, had_one_old_enough = lead_slowly(group, list_storage)
    if not had_one_old_enough:
        return wanted  # the run is young, so it starts again from step 0

    newest_first = [Manifest.from_json(text) for text in texts]
    old_enough = [manifest for manifest in newest_first if manifest.step <= wanted]
    too_new = [manifest for manifest in newest_first if manifest.step > wanted]
    if any(open_stored(manifest, storage, group, []) for manifest in old_enough):
        return wanted
    for manifest in reversed(too_new):
        if open_stored(manifest, storage, group, []):
            if group.rank == 0:
                generation.run.warn(
                    f"no checkpoint up to step {wanted} is whole, so the run goes back only to "
                    f"step {manifest.step}. Its bits may differ from here on"
                )
            return manifest.step
    return wanted


def _not_before_the_branch(run: RunDir, wanted: int) -> int:
    """A branch has no checkpoint before its first, and would have to start again from step 0."""
    first_step = run.environment().get("parent", {}).get("step", 0)
    if wanted >= first_step:
        return wanted
    run.warn(
        f"this branch goes back only to its first step, {first_step}, and not to step {wanted}. "
        "If it skips data, its bits will differ from its parent's"
    )
    return first_step


def _saved_steps(run: RunDir) -> list[int]:
    """The steps that reached storage and were not undone since, going by the events."""
    steps: list[int] = []
    for row in run.key_events("checkpoint", "decision"):
        if row["event"] == "decision":
            steps = [step for step in steps if step < row["step"]]
        elif row["tier"] == "disk":
            steps.append(row["step"])
    return steps

"""Choosing the step that a rollback goes back to.

The decision to go back invalidates every later checkpoint, for good. So the checkpoint that the run
will need is read and verified first. If storage cannot be reached, the run stops with nothing
decided, and the next launch comes to the same point again.
"""

from ft.base.errors import Fatal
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
    """Return `wanted`, or a branch's first step if that is later. Every rank must call this.

    Raises Fatal if only later checkpoints are whole. They may hold what the rollback is to undo.
    """
    storage = Storage.of(config, generation.run)
    wanted = group.lead(lambda: _not_before_the_branch(generation.run, wanted))

    def list_storage() -> tuple[list[str], bool]:
        try:
            entries = storage.survey(generation.run, generation.history)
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
    if config.start_over or any(open_stored(old, storage, group, []) for old in old_enough):
        return wanted
    if later := [manifest.step for manifest in newest_first if manifest.step > wanted]:
        raise Fatal(
            f"the run must go back to step {wanted}, but no checkpoint up to that step is whole; "
            f"the oldest after it is step {min(later)}. Restore one from a backup, or add "
            "checkpoint.start_over=true. After a loss spike, a lower spike.rewind may also do"
        )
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

"""Choosing the step that a rollback goes back to.

The decision to go back invalidates every later checkpoint, for good. So the checkpoint that the run
will need is read and verified first. If storage cannot be reached, the run stops with nothing
decided, and the next launch comes to the same point again.
"""

from ft.base.errors import Fatal
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.restore import Search
from ft.parallel.group import Group
from ft.records.generations import Generation
from ft.records.run_dir import RunDir


def rollback_target(
    config: CheckpointConfig, generation: Generation, group: Group, wanted: int
) -> int:
    """Return `wanted`, or a branch's first step if that is later. Every rank must call this.

    Raises Fatal if only later checkpoints are whole. They may hold what the rollback is to undo.
    """
    wanted = group.lead(lambda: _not_before_the_branch(generation.run, wanted))
    search = Search(config, generation, group)
    if config.start_over or search.first_whole([], at_most=wanted):
        return wanted

    def refuse_if_one_is_lost() -> None:
        """A young run has none that is old enough, and starts again from step 0."""
        oldest = min(search.damaged_steps, default=generation.run.progress().oldest_step)
        later = [each.step for each in search.stored if each.step > wanted and not each.problem]
        if later and 0 < oldest <= wanted:
            raise Fatal(
                f"the run must go back to step {wanted}, but no checkpoint up to that step is "
                f"whole; the oldest after it is step {min(later)}. Restore one from a backup, or "
                "add checkpoint.start_over=true. After a loss spike, a lower spike.rewind may do"
            )

    group.lead(refuse_if_one_is_lost)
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

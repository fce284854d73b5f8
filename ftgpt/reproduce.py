"""Trains a run again from step 0 in a new folder, with all its decisions, and compares the two."""

from collections.abc import Sequence

import ft
import train
from ft.entry import branch
from ftgpt import resolve, resume_checks, startup
from ftgpt.comparison import results
from ftgpt.stored_run import StoredRun

# The original may have run on a cluster, and the copy on this machine, unless overrides say more.
_OWN_LAUNCH = [
    "launch.nnodes=1",
    "launch.nproc=null",
    "launch.endpoint=null",
    "launch.time_limit=null",
    "wandb.mode=disabled",
]


def run(original: ft.RunDir, copy: ft.RunDir, overrides: Sequence[str]) -> ft.Exit:
    """Make the copy, or go on with it. The status is 1 if it does not end as the original did."""
    stored = StoredRun.read(original)
    layout = [] if stored.has_had_native_sum() else ["parallel.replicas=1"]
    overrides = [*_OWN_LAUNCH, *layout, *overrides]
    request = resolve.for_resume(stored, overrides)
    if resolve.changes_the_bits(overrides):
        raise ft.InputError(
            "these overrides change the bits, so the copy would not be the same run. "
            "Leave them out, or use `ftgpt branch`"
        )
    resume_checks.check(request.config, stored)

    if not _is_copy_of(original, copy):
        branch.create(original, copy, step=0)
    status = startup.start(resolve.for_resume(StoredRun.read(copy), overrides), train.train)
    if status != ft.Exit.FINISHED:
        return status

    return _compare(original, copy)


def _compare(original: ft.RunDir, copy: ft.RunDir) -> ft.Exit:
    theirs = results.Run(str(original.path))
    # Validation losses may be on other sequences, as `eval.sequences` is operational.
    result = results.compare(theirs, results.Run(str(copy.path)), ignored_prefixes=("val_loss",))
    print(f"A is {original.path}, and B is {copy.path}.", *result.lines, sep="\n")
    # The copy trains to the end, and the original may not have come so far.
    agrees_so_far = not theirs.is_finished and result.agree_up_to == theirs.step > 0
    is_reproduced = result.verdict is results.Verdict.EQUAL or agrees_so_far
    return ft.Exit.FINISHED if is_reproduced else ft.Exit.GAVE_UP


def _is_copy_of(original: ft.RunDir, copy: ft.RunDir) -> bool:
    if not copy.environment_file.exists():
        return False
    parent = copy.environment().get("parent", {})
    return (parent.get("run_id"), parent.get("step")) == (original.environment()["run_id"], 0)

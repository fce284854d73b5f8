"""Trains a run again from step 0 in a new folder, with all its decisions, and compares the two."""

from collections.abc import Sequence

import ft
import train
from ft import branch, harness
from ftgpt import preflight, resume

# The original may have run on a cluster, and the copy on this machine, unless overrides say more.
_OWN_LAUNCH = [
    "launch.nnodes=1",
    "launch.nproc=null",
    "launch.endpoint=null",
    "launch.time_limit=null",
    "wandb.mode=offline",
]


def run(original: ft.RunDir, copy: ft.RunDir, overrides: Sequence[str]) -> ft.Exit:
    """Make the copy, or go on with it. Raises Fatal if it does not end as the original did."""
    overrides = [*_OWN_LAUNCH, *overrides]
    cfg = resume.with_overrides(original, overrides)
    preflight.check_fixed_keys(cfg, original)
    if changes := resume.changed_decisions(original, cfg):
        raise ft.InputError(f"that would not be the same run: {changes}. Use `ftgpt branch`")

    if not _is_copy_of(original, copy):
        branch.create(original, copy, step=0)
    status = resume.start(copy, overrides, train.train)
    if status != ft.Exit.FINISHED:
        return status

    difference, compared = _compare(original, copy)
    if difference:
        raise ft.Fatal(f"{copy.path} differs from {original.path} at {difference}")
    print(f"{copy.path} matches {original.path} in {compared}")
    return status


def _is_copy_of(original: ft.RunDir, copy: ft.RunDir) -> bool:
    if not copy.environment_file.exists():
        return False
    parent = copy.environment().get("parent", {})
    return (parent.get("run_id"), parent.get("step")) == (original.environment()["run_id"], 0)


def _compare(original: ft.RunDir, copy: ft.RunDir) -> tuple[str | None, str]:
    return harness.first_difference(original.path, copy.path), "all"

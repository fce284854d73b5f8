"""`ftgpt checkpoints RUN`: list a run's stored checkpoints and verify every byte of them."""

import argparse

from ft import Exit, RunDir
from ft.checkpoint.format.manifest import Manifest
from ft.checkpoint.tiers.storage import Storage
from ft.entry.entry import status_of
from ft.records.audit_record import audited_step
from ft.records.decisions import read_history


def list_checkpoints(run: RunDir) -> int:
    """Print a row for each checkpoint, oldest first, and return the command's exit status."""
    run.environment()  # raises InputError if this is not a run's folder
    storage = Storage.last_used_by(run)
    history = read_history(run)
    print(f"{storage.root}\n{'step':>10} {'shards':>6} {'MB':>10}  state")

    audited = audited_step(run)
    status = Exit.FINISHED
    missing = _must_be_there(run)
    for listed in storage.entries(reversed(storage.steps())):
        # The survey leaves out a checkpoint that is no longer valid, and notices a lost manifest.
        surveyed = next(storage.survey(run, history, [listed.step]), None)
        entry = surveyed or listed
        missing.pop(entry.step, None)
        manifest = entry.manifest
        problem = entry.problem
        if manifest and not problem:
            problem = storage.problem(manifest)
        if problem:
            state = f"damaged: {problem}"
            status = Exit.GAVE_UP
        elif not manifest:
            state = "incomplete"
        elif not surveyed:
            state = "abandoned: made with settings that were changed since"
        else:
            state = "ok, milestone" if manifest.milestone else "ok"
            if audited is not None and entry.step > audited:
                state += ", not audited yet"
        _print_row(entry.step, manifest, state)

    for step, reason in sorted(missing.items()):
        _print_row(step, None, f"missing: {reason}")
    return Exit.GAVE_UP if missing else status


def _must_be_there(run: RunDir) -> dict[int, str]:
    """Return the steps that were saved and that the run never deletes, each with the reason."""
    # The events of earlier releases do not say which checkpoints are milestones.
    every = run.first_config().get("checkpoint", {}).get("milestone_every")
    steps: dict[int, str] = {}
    for row in run.events("checkpoint", "decision"):
        if row["event"] == "decision":
            steps = {step: reason for step, reason in steps.items() if step < row["step"]}
        elif row["tier"] == "disk" and row.get("milestone", every and row["step"] % every == 0):
            steps[row["step"]] = "it was a milestone"
    if last_step := run.progress().stored_step:
        steps.setdefault(last_step, "it was the last to be saved")
    return steps


def _print_row(step: int, manifest: Manifest | None, state: str) -> None:
    shards = megabytes = "-"
    if manifest and manifest.files:
        shards = str(len(manifest.files))
        megabytes = f"{sum(file.size for file in manifest.files) / 1e6:,.1f}"
    # Verifying the next checkpoint may take minutes, so show this row now.
    print(f"{step:>10} {shards:>6} {megabytes:>10}  {state}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Exits with 1 if a checkpoint is damaged or missing."
    )
    parser.add_argument("run", help="a run's folder")
    run = RunDir(parser.parse_args().run)
    return status_of(lambda: list_checkpoints(run))

"""What a command says about the audits of the checkpoint that it has taken."""

import sys

from ft.records.audit_record import audited_step
from ft.records.run_dir import RunDir


def print_audit_note(run: RunDir, step: int, was_named: bool) -> None:
    """Warn if `step` has not passed an audit, or say that it was taken because it has."""
    audited = audited_step(run)
    if audited is None:
        return
    if step > audited:
        note = f"warning: step {step} has not passed an audit yet, so the run may still undo it"
    elif not was_named and step != run.progress().halted_step:
        note = (
            f"step {step} is the newest checkpoint that has passed an audit. --step takes another"
        )
    else:
        return
    print(note, file=sys.stderr)

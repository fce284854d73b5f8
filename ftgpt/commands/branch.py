"""`ftgpt branch RUN NEW --step N`: make a new run folder with the whole state of one step."""

import argparse
import shlex
import sys

from ft import Exit, RunDir
from ft.entry import branch
from ft.entry.config_checks import STORAGE
from ft.entry.entry import status_of
from ft.guard.audit_record import AuditRecord
from ftgpt.stored_run import is_train_run


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Copies the weights, the optimizer's state, the data position and the "
        "decisions. Changes nothing in RUN, which may be training."
    )
    parser.add_argument("run", help="the parent's folder")
    parser.add_argument("new", help="the branch's folder, which must not exist")
    parser.add_argument(
        "--step", type=int, help="a step that is in storage, or 0; by default the newest"
    )
    parser.add_argument(
        "--checkpoint-dir", metavar="PLACE", help="the branch's checkpoint.dir; by default in NEW"
    )
    args = parser.parse_args()
    if args.checkpoint_dir is not None and not STORAGE.holds(args.checkpoint_dir):
        parser.error(f"--checkpoint-dir must be {STORAGE.wanted}")
    return status_of(lambda: make_branch(args))


def make_branch(args: argparse.Namespace) -> int:
    new = RunDir(args.new)
    parent = RunDir(args.run)
    step = branch.create(parent, new, args.step, args.checkpoint_dir)
    if _awaits_audit(parent, step):
        print(
            f"warning: step {step} has not passed an audit yet. If {args.run} finds a corruption "
            "and goes back to before that step, make the branch again",
            file=sys.stderr,
        )
    if is_train_run(new):
        how = f"ftgpt resume {shlex.quote(args.new)}"
    else:
        how = "give that folder to your program"
    print(f"{args.new} has step {step} of {args.run}. To train it: {how}")
    return Exit.FINISHED


def _awaits_audit(run: RunDir, step: int) -> bool:
    """Whether the run is audited, and has neither passed an audit after `step` nor finished."""
    if run.progress().finished_step is not None or not AuditRecord.exists(run):
        return False
    record = AuditRecord.load(run)
    return record is not None and record.trusted_step < step

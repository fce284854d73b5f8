"""`ftgpt branch RUN NEW --step N`: make a new run folder with the whole state of one step."""

import argparse
import shlex

from ft import Exit, RunDir
from ft.entry import branch
from ft.entry.config_checks import STORAGE
from ft.entry.entry import status_of
from ftgpt.audit_note import print_audit_note
from ftgpt.stored_run import is_train_run


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Copies the weights, the optimizer's state, the data position and the "
        "decisions. Changes nothing in RUN, which may be training."
    )
    parser.add_argument("run", help="the parent's folder")
    parser.add_argument("new", help="the branch's folder, which must not exist")
    parser.add_argument(
        "--step",
        type=int,
        help="a step that is in storage, or 0; by default the newest audited one",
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
    print_audit_note(parent, step, was_named=args.step is not None)
    if is_train_run(new):
        how = f"ftgpt resume {shlex.quote(args.new)}"
    else:
        how = "give that folder to your program"
    print(f"{args.new} has step {step} of {args.run}. To train it: {how}")
    return Exit.FINISHED

"""`ftgpt chaos`: train undisturbed, train again under faults, and compare the bytes.

This module reads the command line. `ftgpt/chaos_plan.py` plans a trial of ftgpt's own trainer.
`ft.testing.chaos` plans the trial of a user's command (`ftgpt chaos -- COMMAND`), and runs both.
"""

import argparse
import sys

from ft import RunDir
from ft.chaos import own_loop, trial
from ft.chaos.faults import KINDS
from ft.entry.entry import status_of
from ftgpt import chaos_plan

MAX_FAULTS = 1000


def _parse_kinds(text: str) -> list[str]:
    kinds = []
    for kind in text.split(","):
        if kind and kind not in KINDS:
            choices = ", ".join(KINDS)
            raise argparse.ArgumentTypeError(f"there is no fault {kind}; choose from {choices}")
        if kind and kind not in kinds:
            kinds.append(kind)
    return kinds


def _split_off_command(arguments: list[str]) -> tuple[list[str], list[str] | None]:
    """Return the arguments before `--`, and the command after it, or None if there is none."""
    if "--" not in arguments:
        return arguments, None
    index = arguments.index("--")
    before = arguments[:index]
    after = arguments[index + 1 :]
    # `--` may also just end the flags, as in `ftgpt chaos --seed 1 -- model=llama`.
    are_overrides = all("=" in word and own_loop.RUN_PLACEHOLDER not in word for word in after)
    if after and are_overrides:
        return [*before, *after], None
    return before, after


def main() -> int:
    parser = argparse.ArgumentParser(
        usage=(
            "%(prog)s [-h] [--seed SEED] [--faults N] [--kinds A,B] [--from RUN [--step N]] "
            "[overrides ...] [-- COMMAND]"
        ),
        description=(
            "Tests train.py, or a COMMAND whose program calls ft.run. In the command, {run} stands "
            "for the run folder, as in `ftgpt chaos -- python examples/regression.py {run}`. "
            "Exits with 1 if the runs differ, a fault does not fire or the job is stuck."
        ),
        epilog=f"The kinds are {', '.join(KINDS)}.",
    )
    parser.add_argument("--seed", type=int, default=0, help="the schedule's seed; 0 by default")
    parser.add_argument(
        "--faults", type=int, metavar="N", help=f"how many; {trial.DEFAULT_FAULTS} by default"
    )
    parser.add_argument(
        "--kinds",
        type=_parse_kinds,
        default=[],
        metavar="A,B",
        help="by default, all that can happen",
    )
    parser.add_argument(
        "--from",
        dest="parent",
        metavar="RUN",
        help="test `ftgpt resume` with the overrides, on two branches of this run",
    )
    parser.add_argument(
        "--step", type=int, metavar="N", help="the step to branch at; by default RUN's newest"
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        help=f"as for `ftgpt train`; with a COMMAND, only {', '.join(own_loop.KEYS)}",
    )
    arguments, command = _split_off_command(sys.argv[1:])
    given = parser.parse_intermixed_args(arguments)
    if given.faults is not None and not 1 <= given.faults <= MAX_FAULTS:
        parser.error(f"--faults must be from 1 to {MAX_FAULTS}")
    if given.step is not None and not given.parent:
        parser.error("--step needs --from")
    if given.parent and command is not None:
        parser.error("--from is for runs of `ftgpt train`, so it takes no COMMAND")

    def run_trial() -> int:
        if command is not None:
            planned = own_loop.plan(command, given.overrides, given.seed, given.faults, given.kinds)
            return planned.run()
        if any(own_loop.RUN_PLACEHOLDER in override for override in given.overrides):
            parser.error("put `--` before the command")
        count = given.faults or trial.DEFAULT_FAULTS
        choices = given.overrides, given.seed, count, given.kinds
        if given.parent:
            return chaos_plan.plan_branch(RunDir(given.parent), given.step, *choices).run()
        return chaos_plan.plan(*choices).run()

    return status_of(run_trial)

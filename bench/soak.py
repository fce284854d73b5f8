"""Runs `ftgpt chaos` over many seeds and settings, until enough of every fault has fired.

Each trial adds a row to a tally on disk, and the same command goes on from there. So a soak can be
interrupted at any time, or be run in pieces with `--minutes`.
"""

import argparse
import itertools
import math
import shutil
import statistics
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

from ft import Exit, Fatal, InputError
from ft.base import durable
from ft.chaos.faults import KINDS
from ft.chaos.outcome import Outcome
from ft.chaos.schedule import possible_kinds
from ft.chaos.trial import DEFAULT_PARENT_FOLDER, Trial
from ft.entry.entry import status_of
from ft.records import jsonl
from ftgpt import chaos_plan

DEFAULT_FAULTS = 2000
DEFAULT_EACH_KIND = 10
DEFAULT_TALLY = DEFAULT_PARENT_FOLDER / "soak.jsonl"
FAULTS_PER_TRIAL = 24
TALLY_FORMAT = 1
# The model is small, so that the time goes to faults. Its sizes divide unevenly among the ranks.
MODEL = [
    "model.n_layer=2",
    "model.n_head=2",
    "model.n_embd=46",
    "model.block_size=33",
    "train.global_batch=14",
    "parallel.min_unit_mb=0",
    "eval.sample_tokens=20",
]
# The seeds take these in turn.
SETTINGS = [
    [],
    ["parallel.zero=2"],
    ["elastic.batch=per_rank"],
    ["checkpoint.memory_every=3", "checkpoint.keep=2"],
    ["launch.nproc=2"],
    ["parallel.reduce=native"],
    ["parallel.sum_group=2", "launch.standby=true"],
    ["parallel.sum_group=3", "launch.nproc=2"],
]


class Tally:
    """The trials of a soak so far, with a row for each in a file.

    A trial that has failed stays in it, even if its seed passes later. Otherwise a rare failure
    would vanish when the soak is resumed.
    """

    def __init__(self, path: Path, overrides: Sequence[str]) -> None:
        self._path = path
        self._overrides = list(overrides)
        self.rows = jsonl.read(path)
        for row in self.rows:
            if row.get("format") != TALLY_FORMAT:
                raise InputError(f"{path} is not a tally of this version; name another --tally")
            if row["overrides"] != self._overrides:
                raise InputError(
                    f"{path} has the overrides {row['overrides']}; repeat them, or name another "
                    "--tally"
                )

    def add(self, seed: int, trial: Trial, passed: bool, is_extra: bool) -> None:
        row = {
            "format": TALLY_FORMAT,
            "overrides": self._overrides,
            "seed": seed,
            "passed": passed,
            "extra": is_extra,  # it had only the kinds that had fallen behind
            "repeat": trial.repeat_command,
            "possible": possible_kinds(trial.settings),
            "outcomes": [asdict(outcome) for outcome in trial.outcomes],
        }
        self._path.parent.mkdir(parents=True, exist_ok=True)
        jsonl.append(self._path, row)
        durable.sync(self._path)
        self.rows.append(row)

    def passed(self) -> list[jsonl.Row]:
        return [row for row in self.rows if row["passed"]]

    def outcomes(self) -> list[Outcome]:
        return [Outcome(**outcome) for row in self.passed() for outcome in row["outcomes"]]

    def next_seed(self, first: int) -> int:
        """The first seed from `first` on that has not passed."""
        used = {row["seed"] for row in self.passed()}
        return next(seed for seed in itertools.count(first) if seed not in used)

    def rare_kinds(self, least: int) -> list[str]:
        """The kinds that can happen, and have fired fewer than `least` times."""
        possible = {kind for row in self.rows for kind in row["possible"]}
        fired = [outcome.kind for outcome in self.outcomes()]
        return [kind for kind in KINDS if kind in possible and fired.count(kind) < least]


def soak(
    overrides: Sequence[str],
    tally_file: Path,
    first_seed: int,
    total: int,
    each_kind: int,
    minutes: float = math.inf,
) -> int:
    """Run trials until `total` faults have fired, and `each_kind` of every possible kind."""
    tally = Tally(tally_file, overrides)
    deadline = time.monotonic() + 60 * minutes
    while True:
        seed = tally.next_seed(first_seed)
        rare = tally.rare_kinds(each_kind)
        is_extra = len(tally.outcomes()) >= total
        if is_extra and not rare:
            return _conclude(tally)
        if time.monotonic() >= deadline:
            _print_summary(tally)
            print("The time is up; the same command carries on")
            return Exit.STOPPED

        if is_extra:
            # A trial has at most one stretch of bad data, so the kinds that need one fall behind.
            if sum(row["extra"] for row in tally.passed()) >= 4 * each_kind:
                raise Fatal(f"{', '.join(rare)} will not fire {each_kind} times with this model")
            trial = chaos_plan.plan([*MODEL, *overrides], seed, len(rare), rare)
        else:
            settings = SETTINGS[seed % len(SETTINGS)]
            trial = chaos_plan.plan([*MODEL, *settings, *overrides], seed, FAULTS_PER_TRIAL)
        status = _run(trial)
        tally.add(seed, trial, status == Exit.FINISHED, is_extra)
        if status != Exit.FINISHED:
            return status
        print(f"{len(tally.outcomes())} faults so far, in {tally_file}\n", flush=True)


def _run(trial: Trial) -> Exit:
    """Run a trial. Keep its folder only if there is something in it to look into."""
    status = trial.run()
    if status == Exit.FINISHED and not any(outcome.unexplained for outcome in trial.outcomes):
        shutil.rmtree(trial.folder)
    return status


def _conclude(tally: Tally) -> Exit:
    _print_summary(tally)
    if len(tally.passed()) < len(tally.rows):
        print("FAILED: some trials have failed. After a fix, begin again with a new --tally")
        return Exit.GAVE_UP
    print("PASSED")
    return Exit.FINISHED


def _print_summary(tally: Tally) -> None:
    outcomes = tally.outcomes()
    print(f"{'fault':20}{'fired':>6}{'noticed':>9}{'recovered':>11}  (median seconds)")
    for kind in KINDS:
        of_kind = [outcome for outcome in outcomes if outcome.kind == kind]
        noticed = _median(outcome.noticed_s for outcome in of_kind)
        recovered = _median(outcome.recovered_s for outcome in of_kind)
        print(f"{kind:20}{len(of_kind):6}{noticed:>9}{recovered:>11}")
    unexplained = [outcome for outcome in outcomes if outcome.unexplained]
    print(
        f"{len(outcomes)} faults over {len(tally.passed())} seeds have passed; "
        f"{len(unexplained)} came with more failures than they explain"
    )
    for row in tally.rows:
        if not row["passed"]:
            print(f"This trial has failed: {row['repeat']}")


def _median(seconds: Iterable[float | None]) -> str:
    known = [value for value in seconds if value is not None]
    return f"{statistics.median(known):.1f}" if known else "-"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="the seed of the first trial")
    parser.add_argument(
        "--faults", type=int, default=DEFAULT_FAULTS, help="the least number of faults in all"
    )
    parser.add_argument(
        "--each", type=int, default=DEFAULT_EACH_KIND, help="the least number of every kind"
    )
    parser.add_argument("--tally", type=Path, default=DEFAULT_TALLY, help="the file of the tally")
    parser.add_argument(
        "--minutes",
        type=float,
        default=math.inf,
        help="begin no trial after this long; 0 only prints the tally",
    )
    parser.add_argument("overrides", nargs="*", help="as for `ftgpt train`")
    given = parser.parse_intermixed_args()
    if given.faults < 1:
        parser.error("--faults must be 1 or more")
    return status_of(
        lambda: soak(
            given.overrides, given.tally, given.seed, given.faults, given.each, given.minutes
        )
    )


if __name__ == "__main__":
    sys.exit(main())

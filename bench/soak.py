"""Runs `ftgpt chaos` over many seeds and settings, until enough of every fault has fired.

A seed decides its trial's settings and schedule, so a soak can be run in parts. Give each part
`--faults N --each 0`, and start it at the `--seed` that the part before it has printed.
"""

import argparse
import shutil
import statistics
import sys
from collections.abc import Iterable, Sequence

from ft import Exit, Fatal
from ft.testing.chaos.faults import KINDS
from ft.testing.chaos.outcome import Outcome
from ft.testing.chaos.schedule import possible_kinds
from ft.testing.chaos.trial import Trial
from ftgpt import chaos_plan, command_line

DEFAULT_FAULTS = 419  # the unexpected interruptions that the Llama 3 paper reports
DEFAULT_EACH_KIND = 10
FAULTS_PER_TRIAL = 24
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
]


def soak(overrides: Sequence[str], first_seed: int, total: int, each_kind: int) -> int:
    """Run trials until `total` faults have fired, and `each_kind` of every possible kind."""
    outcomes: list[Outcome] = []
    possible: set[str] = set()
    seed = first_seed
    extra_trials = 0
    while True:
        fired = [outcome.kind for outcome in outcomes]
        rare = [kind for kind in KINDS if kind in possible and fired.count(kind) < each_kind]
        if len(outcomes) < total:
            settings = SETTINGS[seed % len(SETTINGS)]
            trial = chaos_plan.plan([*MODEL, *settings, *overrides], seed, FAULTS_PER_TRIAL)
            possible.update(possible_kinds(trial.settings))
        elif rare:
            # A trial has at most one stretch of bad data, so the kinds that need one fall behind.
            extra_trials += 1
            if extra_trials > 4 * each_kind:
                raise Fatal(f"{', '.join(rare)} will not fire {each_kind} times with this model")
            trial = chaos_plan.plan([*MODEL, *overrides], seed, len(rare), rare)
        else:
            break

        status = _run(trial)
        if status != Exit.FINISHED:
            return status
        outcomes += trial.outcomes
        seed += 1
        print(f"{len(outcomes)} faults so far. The next part starts at --seed {seed}\n", flush=True)

    _print_summary(outcomes, seeds=seed - first_seed)
    return Exit.FINISHED


def _run(trial: Trial) -> Exit:
    """Run a trial. Keep its folder only if there is something in it to look into."""
    status = trial.run()
    if status == Exit.FINISHED and not any(outcome.unexplained for outcome in trial.outcomes):
        shutil.rmtree(trial.folder)
    return status


def _print_summary(outcomes: Sequence[Outcome], seeds: int) -> None:
    print(f"{'fault':16}{'fired':>6}{'noticed':>9}{'recovered':>11}  (median seconds)")
    for kind in KINDS:
        of_kind = [outcome for outcome in outcomes if outcome.kind == kind]
        noticed = _median(outcome.noticed_s for outcome in of_kind)
        recovered = _median(outcome.recovered_s for outcome in of_kind)
        print(f"{kind:16}{len(of_kind):6}{noticed:>9}{recovered:>11}")
    unexplained = [outcome for outcome in outcomes if outcome.unexplained]
    print(
        f"PASSED: {len(outcomes)} faults over {seeds} seeds; "
        f"{len(unexplained)} came with more failures than they explain"
    )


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
    parser.add_argument("overrides", nargs="*", help="as for `ftgpt train`")
    given = parser.parse_intermixed_args()
    if given.faults < 1:
        parser.error("--faults must be 1 or more")
    return command_line.status_of(
        lambda: soak(given.overrides, given.seed, given.faults, given.each)
    )


if __name__ == "__main__":
    sys.exit(main())

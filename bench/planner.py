"""The planner's forecast against a real run: `python -m bench.planner MTBF [overrides]`.

A worker of the real run is killed at random times. The forecast comes from a short run before it,
so the planner has seen nothing of the run that tests it. The exit status is 1 if the simulated and
the measured goodput are more than 5 points apart.
"""

import argparse
import sys
import time
from collections.abc import Sequence

from bench.runs import Runs, temporary_runs
from bench.workspace import ENDLESS, interruptible
from ft import RunDir
from ft.planner import goodput
from ft.planner.scenario import measure
from ft.report.ledger import Ledger, Use

# Several kills may come before a step is made, and the launcher must not give up for that.
SETTINGS = [*ENDLESS, "wandb.mode=disabled", "launch.max_restarts=99"]
SHORT_RUN_KILLS = 4
SIMULATED_FAILURES = 5000
TOLERANCE = 0.05


def run_under_kills(runs: Runs, name: str, mtbf_s: float, gaps_s: Sequence[float]) -> RunDir:
    """Train, kill a worker after each of the gaps, and stop once the last kill is repaired."""
    with runs.start(name, *SETTINGS, f"checkpoint.mtbf={mtbf_s}") as job:
        job.wait_for("checkpoint", tier="disk")
        due = time.time()
        for number, gap_s in enumerate(gaps_s):
            due += gap_s
            time.sleep(max(due - time.time(), 0))
            start = job.wait_for("start", number + 1)  # until then there is no worker to kill
            job.signal_worker(number % len(start["workers"]))
        job.wait_for("restore", generation=len(gaps_s) + 1)
        job.process.terminate()
        job.wait()
    return job.run


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.planner", description=__doc__)
    parser.add_argument("mtbf", type=float, help="the mean seconds between kills")
    parser.add_argument("overrides", nargs="*", help="train.py's")
    parser.add_argument("--kills", type=int, default=30, help="in the real run")
    given = parser.parse_intermixed_args()
    mtbf_s = given.mtbf

    gaps_s = [failure.gap_s for failure in goodput.draw_failures(mtbf_s, given.kills, seed=1)]
    with temporary_runs(given.overrides) as runs:
        short_run = run_under_kills(runs, "short", mtbf_s, [mtbf_s] * SHORT_RUN_KILLS)
        scenario = measure(short_run, mtbf_s, restart_s=None)
        ledger = Ledger.of(run_under_kills(runs, "real", mtbf_s, gaps_s))

    strategy = "memory" if "memory" in scenario.tiers else "async"
    tiers = scenario.strategies()[strategy]
    intervals = goodput.best_intervals(scenario, tiers)
    failures = goodput.draw_failures(mtbf_s, SIMULATED_FAILURES, seed=0)
    by_formula = goodput.by_formula(scenario, tiers, intervals)
    simulated = goodput.by_simulation(scenario, tiers, intervals, failures)
    wall_s = ledger.wall_s - ledger.seconds[Use.START_UP]  # a forecast has no first start
    measured = ledger.seconds[Use.USEFUL] / wall_s

    print(f"{strategy}, by formula: {by_formula:.1%}")
    print(f"{strategy}, simulated:  {simulated:.1%}")
    print(f"measured: {measured:.1%} of {wall_s:.0f} s")
    return 1 if abs(simulated - measured) > TOLERANCE else 0


if __name__ == "__main__":
    sys.exit(interruptible(main))

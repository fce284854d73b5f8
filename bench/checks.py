"""What a run's checks cost, beyond its audits: `python -m bench.checks [overrides]`.

Two whole runs differ by more than this through noise alone, so it is measured in two parts:

- One run of 1,000 steps, as in `make train`, times the calls that record and compare each step,
  and that follow the loop's changes to its parameters.
- Short runs with and without the rehearsal take turns. It costs what their first steps differ by.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import data
import ft
import train
from bench import inside
from bench.figures import header, machine, row
from bench.workspace import Steps, Workspace, workspace
from configs import Config
from ft.guard.first_times import FirstTimes
from ft.optim.stock import StockOptimizers
from ft.parallel.gradients import Gradients
from ft.parallel.sharding import GatheredWeights
from ft.session.rank import Rank
from ft.session.sharded_model import ShardedModel

STEPS = 1000
FIRST_STEPS = 6
SHORT_RUNS = 7  # of each kind
TIMED = {
    FirstTimes: ["of", "record"],
    Gradients: ["follow_freezing"],
    ShardedModel: ["check_not_replaced"],
    StockOptimizers: ["have_new_layout"],
    GatheredWeights: ["_free_unless_kept"],
}

_seconds: list[float] = []


def _timed(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def timed(*arguments: Any) -> Any:
        began = time.perf_counter()
        result = method(*arguments)
        _seconds.append(time.perf_counter() - began)
        return result

    return timed


@functools.cache
def _time_the_checks() -> None:
    for kind, names in TIMED.items():
        for name in names:
            setattr(kind, name, _timed(getattr(kind, name)))


def measure(_rank: Rank, session: ft.Session, cfg: Config, corpus: data.Corpus) -> ft.Exit:
    _time_the_checks()
    outcome = train.train(session, cfg, corpus)
    inside.report(session, "checks", sum(_seconds))
    return outcome


def _first_steps_s(place: Workspace, rehearses: bool) -> float:
    with place.ftgpt(f"audit.rehearse={rehearses}") as job:
        Steps(job).wait(FIRST_STEPS)
        rows = job.run.steps()
    return float(rows[FIRST_STEPS]["time"] - rows[1]["time"])


def main() -> int:
    as_in_make_train = f"train.steps={STEPS}", f"eval.every={Config().eval.every}"
    with workspace("train.device=cpu", *as_in_make_train, *sys.argv[1:]) as place:
        with place.ftgpt(inside.IN_RANKS, module="bench.checks") as job:
            assert job.wait() == 0, job.output()
        steps = len(job.run.steps())
        total_s = job.run.events("finish")[0]["time"] - job.run.events("launch")[0]["began"]
        in_steps_s = job.run.events("measured")[-1]["value"]
        added = [
            _first_steps_s(place, True) - _first_steps_s(place, False) for _ in range(SHORT_RUNS)
        ]
    rehearsal_s = statistics.median(added)
    spread = f"{1e3 * min(added):.0f} to {1e3 * max(added):.0f}"

    print(
        f"{machine('cpu')}\n\n{header('The run', 'The rehearsal', 'In each step', 'Their share')}"
    )
    print(
        row(
            f"{total_s:.1f} s",
            f"{1e3 * rehearsal_s:.0f} ms ({spread})",
            f"{1e3 * in_steps_s / steps:.2f} ms",
            f"{(rehearsal_s + in_steps_s) / total_s:.2%}",
        )
    )
    return 0


if __name__ == "__main__":
    sys.exit(inside.main_of_both(main, measure))

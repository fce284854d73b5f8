"""What a failure costs ftgpt and the baselines."""

import collections
import contextlib
import itertools
import random
import signal
import statistics
import time
from collections.abc import Iterator, Sequence

import psutil

from bench.baselines.recipe import HANG_SIGNAL
from bench.figures import Comparison
from bench.workspace import StartJob, Steps, Workspace
from ft.checkpoint.interval import young
from ft.harness import Job
from ft.records import jsonl

MTBF_S = 20.0  # the time between faults
TIMEOUT_S = 5.0  # for the baselines. It is the shortest timeout that ftgpt's watchdog will use.
UNDISTURBED_S = 60.0  # the length of the run without faults
SETTLED_STEPS = 20  # after so many steps, a job is past the costs of starting
FAULTS = [signal.SIGKILL] * 4 + [HANG_SIGNAL]
# Two sets of figures come from one run: up to its fourth fault, and up to its fifth.
FAULT_COUNTS = {"kills": 4, "a fifth hangs": 5}
UNITS = {"Goodput": "%", "Goodput without drift": "%", "Useful work": "tokens/s"}
TORCHRUN = "torchrun with DCP"


def recovery_times(job: Job, ranks: int, kills: int = 3, standbys: bool = False) -> list[float]:
    """Kill workers of `job`, and return the seconds from each kill to the next finished step.

    With `standbys`, each kill waits until a new set of them is ready.
    """
    steps = Steps(job)
    recovered_at = 0.0
    seconds = []
    for number in range(kills):
        steps.wait(SETTLED_STEPS, after=recovered_at)
        if standbys:
            _wait_for_standbys(job, number + 1)
        killed_at = _signal_rank(job, number % ranks, signal.SIGKILL)
        # Look for a step after the restart, since the old workers may still log one.
        recovered_at = steps.wait(after=_wait_for_restart(job, killed_at))["time"]
        seconds.append(recovered_at - killed_at)
    return seconds


def _wait_for_standbys(job: Job, count: int) -> None:
    def are_ready() -> bool:
        if trouble := [row for row in job.events("warning") if "standby" in row["message"]]:
            raise RuntimeError(trouble[0]["message"])
        return len(job.events("standby")) >= count

    job.wait_until(are_ready, "the standbys", every_s=0.25)


def _wait_for_restart(job: Job, after: float) -> float:
    """Return the time at which new workers started."""

    def restarts() -> list[float]:
        # ftgpt logs a `start` for its group, and each of a baseline's ranks logs a `worker`.
        rows = job.events("start") or job.events("worker", rank=0)
        return [row["time"] for row in rows if row["time"] > after]

    job.wait_until(lambda: bool(restarts()), "a restart", every_s=0.25)
    return restarts()[0]


def recovery(workspace: Workspace, rounds: int) -> Iterator[Comparison]:
    ours: list[float] = []
    theirs: list[float] = []
    for _ in range(rounds):
        with workspace.ftgpt() as job:
            ours += recovery_times(job, workspace.ranks)
        with workspace.torchrun(save_every=SETTLED_STEPS // 2) as job:
            theirs += recovery_times(job, workspace.ranks)
    yield Comparison("SIGKILL to the next step", ours, TORCHRUN, theirs, "s", inverse=True)


def standby(workspace: Workspace, rounds: int, kills: int = 3) -> Comparison:
    """Compare restarts with and without standbys. Both find the disk's compile cache warm."""
    warm: list[float] = []
    cold: list[float] = []
    for _ in range(rounds):
        with workspace.ftgpt("launch.standby=false") as job:
            cold += recovery_times(job, workspace.ranks, kills)
        with workspace.ftgpt("launch.standby=true") as job:
            warm += recovery_times(job, workspace.ranks, kills, standbys=True)
    measure = "SIGKILL to the next step, compiled"
    return Comparison(measure, warm, "no standbys", cold, "s", inverse=True)


def goodput(workspace: Workspace, rounds: int, save_s: float) -> Iterator[Comparison]:
    """Compare runs under faults with undisturbed ones, for ftgpt, torchrun and torchft.

    `save_s` is the time that one `dcp.async_save` adds to a run. It sets how often torchrun saves.
    """
    every = _best_save_interval(workspace, save_s)
    baselines: dict[str, StartJob] = {
        f"{TORCHRUN}, every {every} steps": lambda: workspace.torchrun(
            save_every=every, timeout_s=TIMEOUT_S
        ),
        "torchft": lambda: workspace.torchft(timeout_s=TIMEOUT_S),
    }
    starters = {"ftgpt": lambda: workspace.ftgpt(f"checkpoint.mtbf={MTBF_S}"), **baselines}

    figures: dict[tuple[str, str, str], list[float]] = collections.defaultdict(list)
    our_losses: dict[int, float] = {}
    for seed, (name, start) in itertools.product(range(rounds), starters.items()):
        undisturbed = _run_under_faults(start, UNDISTURBED_S, [], workspace.ranks, seed)
        disturbed = _run_under_faults(start, len(FAULTS) * MTBF_S, FAULTS, workspace.ranks, seed)
        if name == "ftgpt":
            _check_losses(our_losses, [*undisturbed, *disturbed])
        for faults, count in FAULT_COUNTS.items():
            for measure, value in _goodput_figures(undisturbed, disturbed, count * MTBF_S).items():
                figures[faults, measure, name].append(value)

    for faults, measure, name in itertools.product(FAULT_COUNTS, UNITS, baselines):
        ours = figures[faults, measure, "ftgpt"]
        theirs = figures[faults, measure, name]
        yield Comparison(f"{measure}, {faults}", ours, name, theirs, UNITS[measure])


def _best_save_interval(workspace: Workspace, save_s: float) -> int:
    """Young's interval for torchrun, in steps."""
    with workspace.torchrun() as job:
        began = Steps(job).wait(SETTLED_STEPS)["time"]
        ended = Steps(job).wait(2 * SETTLED_STEPS)["time"]
    step_s = (ended - began) / SETTLED_STEPS
    return max(round(young(save_s, MTBF_S) / step_s), 1)


def _check_losses(known: dict[int, float], rows: Sequence[jsonl.Row]) -> None:
    """Check that each step has the loss that it had before, and add new steps to `known`."""
    for row in rows:
        if known.setdefault(row["step"], row["loss"]) != row["loss"]:
            raise RuntimeError(f"two of ftgpt's runs differ at step {row['step']}")


def _goodput_figures(
    undisturbed: Sequence[jsonl.Row], disturbed: Sequence[jsonl.Row], seconds: float
) -> dict[str, float]:
    """A value for each measure in UNITS, over the first `seconds` of the disturbed run."""
    rate = useful_rate(disturbed, seconds)
    percent = 100 * rate / useful_rate(undisturbed, UNDISTURBED_S)
    # Above 1 if the machine itself was slower during the disturbed run.
    drift = ordinary_step(disturbed, seconds) / ordinary_step(undisturbed, UNDISTURBED_S)
    return {"Goodput": percent, "Goodput without drift": percent * drift, "Useful work": rate}


def useful_rate(rows: Sequence[jsonl.Row], seconds: float) -> float:
    """New tokens a second, from the first step to the first step after `seconds` that is new.

    A step that is repeated after a restart is not new.
    """
    first = rows[0]
    furthest = max(row["tokens"] for row in rows if row["time"] <= first["time"] + seconds)
    last = next(row for row in rows if row["tokens"] > furthest)
    return (last["tokens"] - first["tokens"]) / (last["time"] - first["time"])


def ordinary_step(rows: Sequence[jsonl.Row], seconds: float) -> float:
    """The mean seconds of the steps that no fault delayed. It shows how fast the machine was."""
    times = [row["time"] for row in rows if row["time"] <= rows[0]["time"] + seconds]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    limit = 2 * statistics.median(gaps)
    return statistics.fmean(gap for gap in gaps if gap < limit)


def _run_under_faults(
    start: StartJob, seconds: float, faults: Sequence[int], ranks: int, seed: int
) -> list[jsonl.Row]:
    """Run a job for `seconds`, send the signals `faults` to random ranks, and return its metrics.

    Each fault has a period of MTBF_S to itself, and comes at a random time in its first half.
    """
    rng = random.Random(seed)
    with start() as job:
        steps = Steps(job)
        began = steps.wait()["time"]
        for number, fault in enumerate(faults):
            _sleep_until(began + MTBF_S * (number + rng.uniform(0.1, 0.5)))
            _signal_rank(job, rng.randrange(ranks), fault)
        _sleep_until(began + seconds)
        steps.wait(beyond=max(row["tokens"] for row in steps.read()))  # `useful_rate` ends there
        return steps.read()


def _sleep_until(moment: float) -> None:
    time.sleep(max(moment - time.time(), 0))


def _signal_rank(job: Job, rank: int, number: int) -> float:
    """Signal a rank as soon as it has a live worker, and return the time of the signal.

    A worker is in the log only once it has set its signal handlers.
    """

    def live_worker() -> psutil.Process | None:
        ours = [row["workers"][rank] for row in job.events("start")]
        pid = (ours or job.events("worker", rank=rank))[-1]["pid"]
        descendants = psutil.Process(job.process.pid).children(recursive=True)
        return next((process for process in descendants if process.pid == pid), None)

    while True:
        job.wait_until(lambda: live_worker() is not None, f"rank {rank}", every_s=0.25)
        with contextlib.suppress(psutil.NoSuchProcess):  # it may have died just now
            if worker := live_worker():
                now = time.time()
                worker.send_signal(number)
                return now

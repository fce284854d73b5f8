"""An old run against a young one: `python -m bench.aged [overrides]`.

Both are real runs. After their first step they get made-up logs, a claim for each restart, and
their checkpoint under each milestone's step. Then they are branched and resumed, and go on while a
rank is killed several times.
"""

import dataclasses
import statistics
import sys
from pathlib import Path

import psutil

from bench import age
from bench.figures import header, machine, row
from bench.runs import Runs, temporary_runs, wait_for_success
from bench.workspace import interruptible
from ft import RunDir
from ft.checkpoint.format.manifest import NAME
from ft.checkpoint.tiers.storage import Storage
from ft.records.claims import Claim

AGES = {"Young": (100, 1), "Old": (1_000_000, 1000)}  # steps and restarts
MILESTONE_EVERY = 100
KILLS = 7
STEPS_BETWEEN_KILLS = 8
SETTINGS = ["train.device=cpu", "checkpoint.memory_every=1", "eval.every=0", "wandb.mode=disabled"]
SETTINGS += [
    "eval.sample_tokens=0",
    "audit.every=0",
    f"checkpoint.milestone_every={MILESTONE_EVERY}",
]


def make_old(run: RunDir, steps: int, restarts: int) -> None:
    age.write_logs(run, steps, restarts)
    for generation in range(run.claims.latest() + 1, restarts + 2):
        run.claims.create(generation, Claim(0, f"{generation:032x}", {}))
    storage = Storage.last_used_by(run)
    manifest = storage.manifest(1)
    for step in range(MILESTONE_EVERY, steps + 1, MILESTONE_EVERY):
        folder = Path(storage.where(step))
        folder.mkdir()
        for file in manifest.files:
            (folder / file.name).hardlink_to(storage.where(1, file.name))
        milestone = dataclasses.replace(manifest, step=step, milestone=True)
        (folder / NAME).write_text(milestone.to_json())


def measure(runs: Runs, name: str, steps: int, restarts: int) -> str:
    run = runs.complete(name, *SETTINGS, "train.steps=1")
    make_old(run, steps, restarts)
    commands = [["branch", str(run.path), f"{run.path}-branch"]]
    commands.append(["resume", str(run.path), f"train.steps={steps + 1}"])
    costs = [f"{s:.1f} s, {mb:.0f} MB" for s, _, mb in (age.measure(*each) for each in commands)]
    kill_steps = [steps + STEPS_BETWEEN_KILLS * number for number in range(1, KILLS + 1)]
    kills = ", ".join(f"{{kind: kill, rank: 1, step: {step}}}" for step in kill_steps)
    last_step = kill_steps[-1] + STEPS_BETWEEN_KILLS
    with runs.start(name, *SETTINGS, f"train.steps={last_step}", f"inject=[{kills}]") as job:
        metrics = job.run.follow(job.run.metrics_file)
        job.wait_for("inject", KILLS)
        launcher_mb = psutil.Process(job.process.pid).memory_info().rss / 1e6
        wait_for_success(job)
        rows = metrics.read()
        seconds = [
            next(new["time"] for new in rows if new["generation"] > kill["generation"])
            - kill["time"]
            for kill in job.events("inject")
        ]
    recovery = f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
    rank_mb = max(new["peak_memory_mb"] for new in rows)
    return row(
        name,
        f"{steps:,}",
        f"{restarts:,}",
        *costs,
        recovery,
        f"{rank_mb:.0f} MB",
        f"{launcher_mb:.0f} MB",
    )


def main() -> int:
    columns = ["Run", "Steps", "Restarts", "`branch`", "`resume`", "From SIGKILL to a step"]
    columns += ["Rank 0's peak", "The launcher"]
    print(f"{machine('cpu')}\n\n{header(*columns)}")
    with temporary_runs(sys.argv[1:]) as runs:
        for name, (steps, restarts) in AGES.items():
            print(measure(runs, name, steps, restarts), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(interruptible(main))

"""What the tools cost on an old run: `python -m bench.age [--steps N] [--restarts N]`.

It writes a run folder with made-up logs, in which every step also saves to RAM, so there are as
many events as steps. Then it times `ftgpt report` and `ftgpt status`, each in a new process.
The exit status is 1 if the report takes more than 10 s or 500 MB.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ft.records.jsonl import Row
from ft.records.run_dir import RunDir

REPORT_LIMIT_S = 10
REPORT_LIMIT_MB = 500
NODES = 16
RANKS = 8 * NODES
TOKENS_A_STEP = 1 << 19
STEPS_LOST = 3  # at each failure


def write_run(folder: Path, steps: int, restarts: int, sources: int = 0) -> RunDir:
    """Write the folder of a run that is about to make its last step."""
    run = RunDir(folder)
    folder.mkdir(parents=True)
    run.create({"seed": 0, "train": {"steps": steps + 1}}, {})
    write_logs(run, steps, restarts, sources)
    return run


def write_logs(run: RunDir, steps: int, restarts: int, sources: int = 0) -> None:
    with run.metrics_file.open("w") as metrics, run.events_file.open("w") as events:
        for row in _rows(steps, restarts, sources):
            print(json.dumps(row), file=events if "event" in row else metrics)


def _rows(steps: int, restarts: int, sources: int) -> Iterator[Row]:
    rng = random.Random(0)
    workers = [{"rank": rank, "pid": rank, "node": f"node-{rank // 8:02}"} for rank in range(RANKS)]
    group_ends = [*sorted(rng.sample(range(STEPS_LOST + 1, steps), restarts)), steps]
    now = time.time() - 5 * steps - 60 * restarts
    yield {"time": now, "event": "launch", "began": now - 5}
    restored = 0
    for generation, group_end in enumerate(group_ends, start=1):
        stamp = {"generation": generation}
        yield {"time": now + 1, "event": "start", **stamp, "world_size": RANKS, "workers": workers}
        now += 40
        name = "restore" if restored else "initialise"
        yield {"time": now, "event": name, "step": restored, "source": "memory", **stamp}
        for step in range(restored + 1, group_end + 1):
            now += rng.uniform(4, 5)
            yield {"time": now, **_metrics(step, steps + 1, sources, rng), **stamp}
            costs = {"cost_s": rng.random() / 50, "flush_s": rng.random(), **stamp}
            for tier in ("memory", "disk") if step % 500 == 0 else ("memory",):
                yield {"time": now + 0.1, "event": "checkpoint", "step": step, "tier": tier} | costs
        if group_end < steps:
            now += 10
            yield {"time": now, "event": "failure", **rng.choice(workers), "cause": "died"}
        restored = group_end - STEPS_LOST


def _metrics(step: int, last_step: int, sources: int, rng: random.Random) -> Row:
    trend = 2 + 3 * (1 + 50 * step / last_step) ** -0.7
    row = {
        "step": step,
        "loss": trend + rng.gauss(0, 0.03),
        "grad_norm": rng.lognormvariate(-1, 0.2),
        "tokens": step * TOKENS_A_STEP,
        "tokens_per_s": TOKENS_A_STEP / rng.uniform(4, 5),
        "mfu": rng.uniform(0.38, 0.42),
        "last_step": last_step,
        "world_size": RANKS,
        "stall_s": rng.random() / 50,
        "peak_memory_mb": 61234.5,
        "lr": 3e-4 * (1 + math.cos(math.pi * step / last_step)) / 2,
    }
    row |= {f"tokens/source-{n}": step * TOKENS_A_STEP // (n + 2) for n in range(sources)}
    if step % 250 == 0:
        row |= {"val_loss": trend + 0.1, "eval_s": 2.0}
        row |= {f"val_loss/source-{n}": trend + n / 5 for n in range(sources)}
    return row


def measure(*arguments: str) -> tuple[float, float, float]:
    """Run `ftgpt`, and return its wall seconds, its CPU seconds and its peak memory in MB."""
    command = [sys.executable, "-c", "from ftgpt.cli import main; raise SystemExit(main())"]
    began = time.perf_counter()
    process = subprocess.Popen([*command, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"ftgpt {arguments[0]} failed")
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.age", description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--restarts", type=int, default=1000)
    parser.add_argument("--sources", type=int, default=0, help="of a mixture")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write the run here")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        folder = given.keep or Path(temporary, "run")
        run = write_run(folder, given.steps, given.restarts, given.sources)
        logs_mb = (run.metrics_file.stat().st_size + run.events_file.stat().st_size) / 1e6
        print(f"{given.steps:,} steps, {given.restarts:,} restarts, {logs_mb:,.0f} MB of logs")
        results = {command: measure(command, str(folder)) for command in ("report", "status")}
    for command, (wall_s, cpu_s, peak_mb) in results.items():
        print(f"ftgpt {command}: {wall_s:.2f} s, {cpu_s:.2f} s of CPU, {peak_mb:.0f} MB")
    wall_s, _, peak_mb = results["report"]
    return 1 if wall_s > REPORT_LIMIT_S or peak_mb > REPORT_LIMIT_MB else 0


if __name__ == "__main__":
    sys.exit(main())

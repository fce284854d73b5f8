"""What a snapshot costs a run, against `dcp.async_save`, and how long a restore takes.

A round has three stretches of real training steps: one with a snapshot, one with `async_save`, and
one with no save. A stretch ends only when its save is complete, so that no work in the background
spills into the next one. The stall of both sides is rank 0's, which also coordinates each save.
"""

import dataclasses
import itertools
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import data
import ft
from bench import inside
from bench.figures import Comparison, header, median, number, row
from bench.workspace import Measured, Workspace
from configs import Config
from ft.checkpoint.restore import find_checkpoint
from ft.guard.detector import Detector
from ft.parallel.sharding import local_rows
from ft.session.rank import Rank
from train import Trainer

NONE = "no save"
OURS = "snapshot"
THEIRS = "dcp.async_save"

STRETCH = 3  # steps. The save starts after the first, so that the others can overlap it.
ROUND = 3 * STRETCH  # steps. A snapshot is due after the first step of each round.
WARM_UP = 2  # rounds, after which the slots that take the snapshots are allocated
RESTORES = 3  # from each tier


def measure(workspace: Workspace, rounds: int) -> Measured:
    # Round n begins at step n * ROUND. The run ends with one more snapshot, which is then restored.
    last_step = (WARM_UP + rounds + 1) * ROUND
    saves = ["checkpoint.every=0", f"checkpoint.memory_every={ROUND}"]
    return workspace.measure("bench.stall", f"train.steps={last_step}", *saves)


def added(measured: Measured, kind: str) -> list[float]:
    """What each save added to the wall time of its stretch, in milliseconds."""
    return [a - b for a, b in zip(measured[kind], measured[NONE], strict=True)]


def comparison(measured: Measured, model_name: str) -> Comparison:
    ours = measured[f"blocked by {OURS}"]
    theirs = measured[f"blocked by {THEIRS}"]
    return Comparison(f"Stall, {model_name}", ours, f"`{THEIRS}`", theirs, "ms", inverse=True)


def growth(by_model: dict[str, Measured]) -> Iterator[str]:
    """A table of how the costs grow with the size of a rank's shard."""
    columns = {
        "Stall": f"blocked by {OURS}",
        "With the copying thread's time": "cost",
        "Restore from RAM": "restore from memory",
        "From the disk's cache": "restore from disk",
    }
    yield header("Model", "Shard", *columns)
    for name, measured in by_model.items():
        (shard_mb,) = measured["shard"]
        cells = []
        for what in columns.values():
            per_mb = statistics.median(measured[what]) / shard_mb
            cells.append(f"{median(measured[what], 'ms')} ({number(per_mb)} per MB)")
        yield row(name, f"{number(shard_mb)} MB", *cells)


# The rest runs inside the ranks.


def _measure(rank: Rank, session: ft.Session, cfg: Config, corpus: data.Corpus) -> ft.Exit:
    trainer = Trainer(session, cfg, corpus)
    stretches = _Stretches(rank, trainer)
    rounds = range(1, cfg.train.steps // ROUND)

    stretches.train(ROUND - 1)
    for round_number in rounds:
        others = [NONE, THEIRS] if round_number % 2 else [THEIRS, NONE]
        for kind in OURS, *others:
            stretches.run(kind, is_timed=round_number > WARM_UP)
    stretches.train(None)
    inside.wait_for_saves(rank)

    if session.group.rank == 0:
        _log_snapshot_costs(session.run, rounds[WARM_UP:])
    weights = sum(local_rows(p).nbytes for p in trainer.model.parameters())
    inside.report(session, "shard", 3 * weights / 1e6)  # with AdamW's two moments

    with session.finishing():
        pass  # this puts the last step on the disk
    # Measure before `finish`, because the launcher may end the ranks at any time after it.
    _time_restores(rank, trainer, cfg.checkpoint)
    _time_restores(rank, trainer, dataclasses.replace(cfg.checkpoint, memory_every=0))
    return session.finish()


class _Stretches:
    """Takes the run's steps, a few at a time."""

    def __init__(self, rank: Rank, trainer: Trainer) -> None:
        self._rank = rank
        self._trainer = trainer
        self._steps = trainer.session.steps(trainer.last_step)
        self._dcp_folder = rank.run.path / "dcp"
        self._dcp_group = dist.new_group(backend="gloo")  # its collectives run on another thread

    def train(self, steps: int | None) -> None:
        """Take so many steps, or all that remain."""
        for step in itertools.islice(self._steps, steps):
            inside.train_step(self._trainer, step)

    def run(self, kind: str, is_timed: bool) -> None:
        """Take one stretch. The session itself starts the snapshot, in a round's first stretch."""
        session = self._trainer.session
        session.group.lead(lambda: shutil.rmtree(self._dcp_folder, ignore_errors=True))
        began = time.perf_counter()
        self.train(1)
        if kind == THEIRS:
            saving, blocked_s = self._async_save()
            self.train(STRETCH - 1)
            saving.result()
            if is_timed and session.group.rank == 0:
                _log_ms(session.run, f"blocked by {THEIRS}", blocked_s)
        else:
            self.train(STRETCH - 1)
        inside.wait_for_saves(self._rank)
        if is_timed:
            inside.report(session, kind, 1e3 * (time.perf_counter() - began))

    def _async_save(self) -> tuple[Any, float]:
        """Start a save. Returns its future, and the seconds for which it held training up."""
        began = time.perf_counter()
        state = {name: part.state_dict() for name, part in self._trainer.state.items()}
        saving = dcp.async_save(
            state, checkpoint_id=self._dcp_folder, process_group=self._dcp_group
        )
        return saving, time.perf_counter() - began


def _log_snapshot_costs(run: ft.RunDir, rounds: range) -> None:
    """Take each round's stall and cost from what the session has logged."""
    metrics = run.steps()
    costs = {event["step"]: event["cost_s"] for event in run.events("checkpoint")}
    for round_number in rounds:
        first = round_number * ROUND
        # A step is logged before its save starts, so the next step's row has that time.
        stall_s = sum(metrics[step + 1]["stall_s"] for step in range(first, first + STRETCH))
        _log_ms(run, f"blocked by {OURS}", stall_s)
        _log_ms(run, "cost", costs[first])


def _log_ms(run: ft.RunDir, what: str, seconds: float) -> None:
    run.log_event("measured", what=what, value=1e3 * seconds)


def _time_restores(rank: Rank, trainer: Trainer, tiers: ft.CheckpointConfig) -> None:
    """Find the newest checkpoint and load it. It is of the present step, so nothing changes."""
    parts = {**trainer.state, "stream": trainer.stream, "detector": Detector(trainer.cfg.spike)}
    for _ in range(RESTORES):
        began = time.perf_counter()
        found = find_checkpoint(tiers, rank.generation, rank.group)
        found.load(parts, rank.group)
        milliseconds = 1e3 * (time.perf_counter() - began)
        inside.report(trainer.session, f"restore from {found.source}", milliseconds)


if __name__ == "__main__":
    sys.exit(inside.main(_measure))

"""What a snapshot adds to a run's wall time, against `dcp.async_save`. Takes train.py's overrides.

Stretches of real training steps take turns: with no saves, with a snapshot, with `async_save`. A
stretch ends only when its saves are complete, so work in the background counts in full wherever
it takes a core from training.
"""

import functools
import itertools
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import data
import ft
from configs import Config, command_line
from ft import device
from train import Trainer

SECONDS = 120  # of measuring, in whole rounds
MIN_ROUNDS = 9
STRETCH = 2  # steps; the save starts before the first, so that both can overlap it


def measure(cfg: Config, corpus: data.Corpus, folder: Path) -> int:
    group, run = ft.Group.join(cfg.train.device), ft.RunDir(folder)
    cfg.checkpoint = replace(cfg.checkpoint, every=0, memory_every=STRETCH + 1, dir=None)
    generation, faults = ft.Generation.begin(run, group), ft.Injector([], run, group)
    trainer = Trainer(cfg, corpus, generation, group, faults, ft.Checkpoint())
    ours = trainer.checkpoints
    background, count = (
        dist.new_group(backend="gloo"),
        cfg.train.global_batch // cfg.train.micro_batch,
    )
    pending: list[Future[Any]] = []
    blocked = 0.0

    def blocking(action: Callable[[], Any]) -> Any:
        nonlocal blocked
        began = time.perf_counter()
        result = action()
        blocked += time.perf_counter() - began
        return result

    def step(before_update: Callable[[], list[bool]]) -> list[bool]:
        for number in trainer.gradients.micro_batches(count):
            trainer.gradients.add(trainer.loss(trainer.stream.batch(number, cfg.train.micro_batch)))
        _, votes = group.exchange(trainer.gradients.losses, count, *blocking(before_update))
        trainer.optimizer.step(1e-4, trainer.optimizer.grad_norm())
        return votes

    def async_save() -> None:
        state = {name: part.state_dict() for name, part in trainer.state.items()}
        future = dcp.async_save(state, checkpoint_id=folder / "dcp", process_group=background)
        assert isinstance(future, Future)
        pending.append(future)

    def stretch(kind: str, first: int) -> float:
        """One step and a save, then STRETCH steps. The checkpointer sees only its own stretches."""
        began = time.perf_counter()
        for number in range(first, first + STRETCH + 1):
            if kind == "snapshot":
                votes = step(functools.partial(ours.fence, number))
                blocking(functools.partial(ours.save, number, votes))
            else:
                step(list)
                if kind == "dcp.async_save" and number == first:
                    blocking(async_save)
        while pending:
            pending.pop().result()
        return max(group.gather(time.perf_counter() - began))

    kinds = ["no save", "snapshot", "dcp.async_save"]
    times: dict[str, list[tuple[float, float]]] = {kind: [] for kind in kinds}
    began = time.monotonic()
    for round_ in itertools.count(1):
        for kind in kinds[round_ % 3 :] + kinds[: round_ % 3]:
            blocked = 0.0
            seconds = stretch(kind, round_ * (STRETCH + 1))
            if round_ > 2:  # by then both slots are allocated
                times[kind].append((seconds, max(group.gather(blocked))))
            group.lead(lambda: shutil.rmtree(folder / "dcp", ignore_errors=True))
        if round_ >= MIN_ROUNDS + 2 and any(group.gather(time.monotonic() - began > SECONDS)):
            break
    ours.finish(round_ * (STRETCH + 1) + STRETCH)
    if len(run.events("checkpoint")) <= round_ and group.rank == 0:
        raise ft.Fatal("not every snapshot was completed within its stretch")
    group.lead(lambda: (folder / "times.json").write_text(json.dumps(times)))
    return 0


def report(times: dict[str, list[list[float]]]) -> None:
    plain = [seconds for seconds, _ in times.pop("no save")]
    print(
        f"{len(plain)} rounds; a step takes {statistics.median(plain) / (STRETCH + 1) * 1e3:.0f} ms"
    )
    print(f"{'ms for each save':16} {'added':>9} {'quartiles':>19} {'blocked':>9}")
    for kind, rows in times.items():
        added = [1e3 * (seconds - base) for (seconds, _), base in zip(rows, plain, strict=True)]
        low, median, high = statistics.quantiles(added)
        blocked = 1e3 * statistics.median(row[1] for row in rows)
        print(f"{kind:16} {median:9.1f} {f'{low:.1f} to {high:.1f}':>19} {blocked:9.1f}")


def bench(cfg: Config) -> int:
    corpus, ranks = data.prepare(cfg.data), device.ranks(cfg.train.device, cfg.launch.nproc)
    with tempfile.TemporaryDirectory(dir=".") as folder, (run := ft.RunDir(folder)).lock():
        run.create(asdict(cfg), {})
        once, patient = replace(cfg.launch, max_restarts=0), ft.WatchdogConfig(timeout=3600)
        ft.launch(once, ranks, run, measure, cfg, corpus, run.path, watchdog=patient)
        report(json.loads((run.path / "times.json").read_text()))
    return 0


if __name__ == "__main__":
    sys.exit(command_line.run(bench))

"""What one rank of 8, 128 and 1,024 does, in a simulation: `python -m bench.scale`.

A real session runs as rank 0, with one micro-batch for each rank. `mirror.py` stands in for the
other ranks. The exit status is 1 if a cost grows faster than the number of ranks, or if a restart's
bookkeeping passes 10 MB.
"""

import collections
import contextlib
import functools
import itertools
import math
import sys
import tempfile
import time
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import ft
from bench import mirror
from bench.figures import header, machine, row
from ft.entry import entry
from ft.entry.run_spec import RunSpec

SIZES = (8, 128, 1024)
LAYOUTS: dict[str, int | str] = {"FSDP": 1, "HSDP": "per_node"}
PHASES = ("step", "save", "audit", "restart")
MOST_BOOKKEEPING = 10e6
_PLAIN_STEP, _SAVED_STEP, _AUDITED_STEP = 7, 8, 9
_BLOCKS, _TENSORS_IN_A_BLOCK = 16, 10

Costs = collections.Counter[str]  # as `mirror` counts them, and the CPU's `microseconds`


class Block(nn.Module):
    """Small, so that its arithmetic hides nothing, but with a row for each of the most ranks."""

    def __init__(self) -> None:
        super().__init__()
        shape = max(SIZES), 4
        self.weights = nn.ParameterList(torch.empty(shape) for _ in range(_TENSORS_IN_A_BLOCK))

    def forward(self, total: Tensor) -> Tensor:
        return total + sum(weight.square().mean() for weight in self.weights)


class _Killed(BaseException):
    pass


def _train(session: ft.Session, counts: Costs, marks: dict[int, Costs]) -> ft.Exit:
    """Note the counts at the start of each step. A restarted session ends at its first."""
    with torch.device("meta"):
        model = nn.Sequential(*(Block() for _ in range(_BLOCKS)))
    session.shard(model, list(model), init=lambda _, tensor: tensor.fill_(1))
    optimizer = ft.Optimizer(model, ft.OptimConfig(), list(model))
    session.restore({"model": model, "optim": optimizer})
    is_restart = session.step > 0
    for step in session.steps(100):
        marks[0 if is_restart else step.number] = _now(counts)
        if is_restart or step.number > _AUDITED_STEP:
            raise _Killed
        for _ in step.micro_batches(session.group.size):
            step.backward(model(torch.zeros(())))
        step.synchronize()
        optimizer.step(1e-3, step.grad_norm)
        step.log()
        session.checkpoint()
    raise AssertionError("the loop ends by raising _Killed")


def _now(counts: Costs) -> Costs:
    return counts + collections.Counter(microseconds=time.process_time_ns() // 1000)


def measure(size: int, replicas: int | str) -> dict[str, Costs]:
    """Return the costs of each of the `PHASES`. A save's and an audit's are beyond a step's."""
    marks: dict[int, Costs] = {}
    with tempfile.TemporaryDirectory() as folder, mirror.as_rank_0_of(size) as counts:
        every = _SAVED_STEP // 2
        spec = RunSpec(
            train=functools.partial(_train, counts=counts, marks=marks),
            run_dir=folder,
            seed=0,
            device="cpu",
            threads=1,
            profile=None,
            parallel=ft.ParallelConfig(replicas=replicas, min_unit_mb=0, sum_group=8),
            launch=ft.LaunchConfig(),
            watchdog=ft.WatchdogConfig(),
            spike=ft.SpikeConfig(enabled=False),
            audit=ft.AuditConfig(every=_AUDITED_STEP, rehearse=False),
            checkpoint=ft.CheckpointConfig(every, every, memory_dir=f"{folder}/ram", blocking=True),
            wandb=ft.WandbConfig(mode="disabled"),
            inject=[],
        )
        spec.device_type = "cpu"
        run = ft.RunDir(folder)
        run.create(spec.config(), {})
        for _ in range(2):
            before_restart = _now(counts)
            with contextlib.suppress(_Killed):
                entry.work(spec, deadline=math.inf)
        assert [event["source"] for event in run.events("restore")] == ["memory"]
        assert run.events("audit")

    step, saved, audited = (marks[n + 1] - marks[n] for n in range(_PLAIN_STEP, _AUDITED_STEP + 1))
    costs = step, saved - step, audited - step, marks[0] - before_restart
    return dict(zip(PHASES, costs, strict=True))


def problems(by_size: dict[int, dict[str, Costs]], names: list[str]) -> Iterator[str]:
    """Yield each of the named costs that grows faster than the number of ranks."""
    fewer, more = sorted(by_size)[-2:]
    for phase, name in itertools.product(PHASES, names):
        before, after = by_size[fewer][phase][name], by_size[more][phase][name]
        if after > 1.1 * before * more / fewer:  # numbers gain a digit in the messages
            yield f"the {name} of a {phase} grow from {before:,} to {after:,}"
    if by_size[more]["restart"]["bookkeeping"] > MOST_BOOKKEEPING:
        yield f"a restart's bookkeeping is over {MOST_BOOKKEEPING / 1e6:g} MB"


def main() -> int:
    units = {"microseconds": 1000, "collectives": 1, "tensors": 1000, "bookkeeping": 1000}
    columns = "Host's time, ms", "Collectives", "Tensors, kB", "Bookkeeping, kB"
    print(f"{machine('cpu')}\nEach cell is for {' / '.join(map(str, SIZES))} ranks.\n")
    print(header("Layout", "Phase", *columns))
    found: list[str] = []
    measure(SIZES[0], 1)  # the first session also imports
    for layout, replicas in LAYOUTS.items():
        by_size = {size: measure(size, replicas) for size in SIZES}
        found += problems(by_size, list(units))
        for phase in PHASES:
            cells = (
                " / ".join(f"{by_size[size][phase][name] / unit:,.0f}" for size in SIZES)
                for name, unit in units.items()
            )
            print(row(layout, phase, *cells), flush=True)
    for problem in found:
        print(problem)
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())

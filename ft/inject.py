"""Faults that a rank inflicts on itself at an exact point: `inject=[{kind: kill, step: 20}]`."""

import itertools
import math
import os
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from ft import durable
from ft.rundir import RunDir
from ft.sharding import local_rows

KINDS = ("kill", "exception", "hang", "freeze", "spin", "slow", "nan")
PHASES = (
    "forward",  # before the step's first micro-batch
    "backward",  # after it, with the gradients half summed
    "update",  # after the optimizer's step, before it is logged
    "snapshot",  # the copy is in its slot, and has no label yet
    "send",  # before a shard goes to its peer
    "save",  # a shard is written, and the manifest is not
    "commit",  # the manifest is written, and older checkpoints are still there (rank 0)
    "restore",  # a checkpoint is chosen, and not yet loaded
)


@dataclass
class Fault:
    kind: str
    step: int  # it fires at the first chance from this step on
    rank: int = 0
    phase: str = "forward"
    seconds: float = 0.1  # that a `slow` loses each time
    steps: int | None = None  # that a `slow` lasts; by default, until the next restart


class Injector:
    def __init__(self, faults: Sequence[Fault], run: RunDir, rank: int) -> None:
        self._run = run
        # Numbered, so that listing a fault twice fires it twice.
        named = {
            f"{f.kind}-rank{f.rank}-step{f.step}-{f.phase}-{faults[:i].count(f)}": f
            for i, f in enumerate(faults)
        }
        self._pending = {name: fault for name, fault in named.items() if fault.rank == rank}
        self._slow: list[tuple[Fault, float]] = []  # with the step at which each ends

    def reach(self, phase: str, step: int, model: nn.Module | None = None) -> None:
        """Mark a point at which faults can fire."""
        for name, fault in list(self._pending.items()):
            if fault.phase == phase and fault.step <= step:
                del self._pending[name]  # each phase has one thread, so no other deletes this
                if not self._record(name, fault, step):
                    continue
                if fault.kind == "slow":
                    self._slow.append((fault, step + (fault.steps or math.inf)))
                _inflict(fault, model)
        for fault, end in self._slow:
            if fault.phase == phase and step < end:
                time.sleep(fault.seconds)

    def _record(self, name: str, fault: Fault, step: int) -> bool:
        """Claim the fault's one firing. Otherwise the restart would meet it again, for ever."""
        marker = self._run.path / "injected" / name
        marker.parent.mkdir(exist_ok=True)
        try:
            durable.write(marker, b"", exclusive=True)
        except FileExistsError:
            return False
        fields = {"kind": fault.kind, "rank": fault.rank, "step": step, "phase": fault.phase}
        self._run.log_event("inject", **fields, pid=os.getpid())
        return True


def _inflict(fault: Fault, model: nn.Module | None) -> None:
    match fault.kind:
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "exception":
            raise RuntimeError("injected exception")
        case "hang":
            threading.Event().wait()
        case "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "spin":
            sum(itertools.repeat(0))  # in C, so it never lets go of the GIL
        case "nan":
            assert model is not None

            def poison(parameter: nn.Parameter) -> None:
                assert parameter.grad is not None
                local_rows(parameter.grad).fill_(float("nan"))
                hook.remove()

            largest = max(model.parameters(), key=lambda parameter: parameter.size(0))
            hook = largest.register_post_accumulate_grad_hook(poison)

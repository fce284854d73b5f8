"""Makes a rank cause the faults of `ft.base.faults` in itself, at an exact point."""

import contextlib
import itertools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ft.base import durable
from ft.base.faults import BAD_BATCHES, Fault, never_saving
from ft.parallel.group import Group
from ft.parallel.model_checks import leaves_of
from ft.parallel.sharding import local_rows
from ft.parallel.tensor_hash import as_integers
from ft.records.run_dir import RunDir
from ft.session.step_gate import StepGate
from ft.watchdog import heartbeat

_GATE_POLL_S = 0.02


class Injector:
    """Fires this rank's faults, and makes the rank wait at the step gate if a test has set one.

    Every rank must create it at the same point, because the constructor runs a collective.

    Args:
        faults: The faults of all ranks.
        run: The run folder, which records the faults that have fired.
        group: The group of ranks.
    """

    def __init__(self, faults: Sequence[Fault], run: RunDir, group: Group) -> None:
        self.is_saving: Callable[[], bool] = never_saving  # the checkpointer replaces this
        self.is_gated = True  # false in a dry run, whose steps a test must not count
        self._run = run
        self._group = group
        self._configured = list(faults)
        self._pending: dict[str, Fault] = {}  # by the name of the fault's marker file
        self._queued_count = 0  # how many faults, of any rank, `_queue_new_faults` has seen
        self._lasting: list[tuple[Fault, float]] = []  # each with the step at which it ends
        self._hooks = contextlib.ExitStack()  # those that last until the next step begins
        self._gate = self._read_gate()

    def bad_positions(self, batch: int) -> list[list[int]]:
        """Return the [start, end) positions in the data that `bad_batch` faults turn into noise.

        Unlike the other faults, bad data does not fire only once. It is there at every reading,
        as real bad data would be.

        Args:
            batch: The number of samples in a step.
        """
        ranges = []
        for fault in self._configured:
            if fault.kind == "bad_batch":
                start = (fault.step - 1) * batch
                ranges.append([start, start + (fault.steps or BAD_BATCHES) * batch])
        return ranges

    def reach(self, phase: str, step: int, model: nn.Module | None = None) -> None:
        """Fire the faults that are due at this point. All ranks must reach `forward` together.

        Args:
            phase: The point that the caller has reached; see `PHASES`.
            step: The step that the caller is working on.
            model: The model, which `nan` and `bitflip` faults need at `forward`.
        """
        if phase == "forward":
            self._hooks.close()
            self._lasting = [(fault, end) for fault, end in self._lasting if step < end]
            if self._gate and self.is_gated:
                self.wait_at_gate(step)
        for name, fault in list(self._pending.items()):
            if fault.phase == phase and fault.step <= step:
                # No lock is needed: only one thread reaches each phase, so only it deletes this.
                del self._pending[name]
                if not self._mark_as_fired(name, fault, step):
                    continue
                if fault.kind in ("slow", "sdc"):
                    self._lasting.append((fault, step + (fault.steps or math.inf)))
                _fire(fault, model, self._hooks)
        for fault in self._active("slow", step):
            if fault.phase == phase:
                time.sleep(fault.seconds)

    @contextlib.contextmanager
    def in_backward(self, step: int, loss: Tensor) -> Iterator[None]:
        """Put this around the backward pass of `loss`. An `sdc` fault corrupts its gradient."""
        with contextlib.ExitStack() as hooks:
            if self._active("sdc", step):
                for leaf in leaves_of(loss):
                    hooks.enter_context(leaf.register_hook(_flip_lowest_bits))
            yield

    def _active(self, kind: str, step: int) -> list[Fault]:
        return [fault for fault, end in self._lasting if fault.kind == kind and step < end]

    def wait_at_gate(self, step: int) -> None:
        """Wait until the step gate allows `step`, or a launcher orders a stop or a regroup.

        Ranks act on such an order only at the end of a step, so they must be let through.
        """
        reported_serial = None
        while True:
            gate = self._read_gate()
            if gate is None or step <= gate.until:
                break
            # All ranks must leave the gate together, so each needs to know every rank's order.
            states = self._group.gather((heartbeat.current.order, self.is_saving()))
            if any(order for order, _ in states):
                break
            # `held` promises the test that no save is running, so that it can damage files.
            is_idle = not any(saving for _, saving in states)
            if self._group.rank == 0 and is_idle and reported_serial != gate.serial:
                self._run.log_event("held", step=step, serial=gate.serial)
                reported_serial = gate.serial
            heartbeat.tick()
            time.sleep(_GATE_POLL_S)
        if reported_serial:
            self._run.log_event("released", step=step)
        self._gate = gate

    def _read_gate(self) -> StepGate | None:
        """Read the step gate, and queue any new faults in it."""

        def read_fields() -> dict[str, Any] | None:
            gate = StepGate.read(self._run)
            return asdict(gate) if gate else None

        # Only rank 0 reads the file, so that all ranks act on the same version of it.
        fields = self._group.lead(read_fields)
        gate = StepGate(**fields) if fields else None
        from_gate = [Fault(**fault) for fault in gate.faults] if gate else []
        self._queue_new_faults(self._configured + from_gate)
        return gate

    def _queue_new_faults(self, faults: list[Fault]) -> None:
        for index in range(self._queued_count, len(faults)):
            fault = faults[index]
            if fault.rank == self._group.rank:
                # Equal faults get different names, so a fault that is listed twice fires twice.
                repeat = faults[:index].count(fault)
                name = f"{fault.kind}-rank{fault.rank}-step{fault.step}-{fault.phase}-{repeat}"
                self._pending[name] = fault
        self._queued_count = len(faults)

    def _mark_as_fired(self, name: str, fault: Fault, step: int) -> bool:
        """Create the fault's marker file, and log the fault. Return False if it has fired before.

        Without the marker, every restart would fire the fault again.
        """
        marker = self._run.path / "injected" / name
        marker.parent.mkdir(exist_ok=True)
        try:
            durable.write(marker, b"", exclusive=True)
        except FileExistsError:
            return False
        fields = {"kind": fault.kind, "rank": fault.rank, "step": step, "phase": fault.phase}
        self._run.log_event("inject", **fields, pid=os.getpid())
        return True


def _fire(fault: Fault, model: nn.Module | None, hooks: contextlib.ExitStack) -> None:
    match fault.kind:
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "exception":
            raise RuntimeError("injected exception")
        case "oom":
            torch.empty(2**60, dtype=torch.uint8)  # more than any address space
        case "hang":
            threading.Event().wait()
        case "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "spin":
            sum(itertools.repeat(0))  # this loop runs in C, so it never releases the GIL
        case "bitflip":
            assert model is not None
            _make_a_weight_huge(model)
        case "nan":
            assert model is not None
            hooks.enter_context(_make_a_gradient_nan(model))


def _make_a_weight_huge(model: nn.Module) -> None:
    """Flip a high exponent bit of one float32 weight of this rank."""
    # Use the last layer: no normalisation comes after it to hide the error, and every token
    # passes through it.
    shards = [local_rows(parameter) for parameter in model.parameters()]
    weights = next(shard for shard in reversed(shards) if shard.any()).view(-1)
    largest = weights.abs().argmax()
    # Bit 30 turns 0.05 into 1.7e37. In a number of 2 or more it is already set, but bit 29 is not.
    bit = 30 if weights[largest].abs() < 2 else 29
    weights.view(torch.int32)[largest] |= 1 << bit


def _flip_lowest_bits(gradient: Tensor) -> Tensor:
    generator = torch.Generator(gradient.device)  # the training's own generator must not advance
    generator.seed()
    bits = as_integers(gradient)
    return (bits ^ torch.empty_like(bits).random_(2, generator=generator)).view(gradient.dtype)


def _make_a_gradient_nan(model: nn.Module) -> RemovableHandle:
    """Fill this rank's part of one gradient with NaN, in each backward pass from now on."""

    def fill_with_nan(parameter: nn.Parameter) -> None:
        assert parameter.grad is not None
        local_rows(parameter.grad).fill_(float("nan"))

    # The parameter with the most rows is the most likely to have some rows on this rank.
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    tallest = max(trained, key=lambda parameter: parameter.size(0))
    return tallest.register_post_accumulate_grad_hook(fill_with_nan)

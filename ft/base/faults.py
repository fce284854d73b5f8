"""The faults that a test can ask for: `inject=[{kind: kill, step: 20}]`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

WITHOUT_PHASE = ("nan", "bitflip", "sdc", "bad_batch")
KINDS = ("kill", "exception", "oom", "hang", "freeze", "spin", "slow", *WITHOUT_PHASE)
BAD_BATCHES = 5  # the default length of a `bad_batch` fault, in steps
PHASES = (
    "forward",  # before the step's first micro-batch
    "backward",  # after the first micro-batch, when only some gradients are summed
    "update",  # after the optimizer's step, before the step is logged
    "snapshot",  # the state is copied into RAM, but the snapshot's manifest is not written
    "send",  # before a shard is sent to the peer node
    "save",  # a shard is in storage, but the manifest is not
    "commit",  # the manifest is in storage, but old checkpoints are not deleted (rank 0 only)
    "restore",  # a checkpoint is chosen, but not loaded
    "triage",  # a step was run again after a spike, but is not yet compared with its first run
    "rollback",  # the decision to skip data is written, but the state is not restored
    "audit",  # an audit has failed, but the decision to go back is not written
)


@dataclass
class Fault:
    """One fault to inject. It fires once in a run, however often the run restarts.

    Args:
        kind: What happens. `kill` is SIGKILL, and `freeze` is SIGSTOP. `exception` raises, and
            `oom` asks for more memory than there is. `hang` sleeps for ever, and `spin` loops for
            ever while it holds the GIL. `slow` sleeps in each step. `nan` makes a gradient NaN,
            and `bitflip` makes a weight huge. `sdc` flips random lowest bits of each gradient that
            the rank computes. `bad_batch` replaces the training data with noise.
        step: The fault fires the first time that `phase` is reached at this step or a later one.
        rank: The rank in which it fires.
        phase: The point at which it fires; see `PHASES`.
        seconds: How long a `slow` fault sleeps each time.
        steps: How many steps a `slow`, `sdc` or `bad_batch` fault lasts. By default `slow` and
            `sdc` last until the rank restarts, and `bad_batch` lasts five steps.
    """

    kind: str
    step: int
    rank: int = 0
    phase: str = "forward"
    seconds: float = 0.1
    steps: int | None = None


class FaultHook(Protocol):
    """What saving and the guards tell the injector, so that a fault fires at an exact point."""

    is_saving: Callable[[], bool]  # the checkpointer sets this

    def reach(self, phase: str, step: int) -> None:
        """Fire the faults that are due at this one of `PHASES`."""


def never_saving() -> bool:
    """The value of `FaultHook.is_saving` while there is no checkpointer."""
    return False

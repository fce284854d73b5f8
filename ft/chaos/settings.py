"""The settings of the job in a chaos trial, and what they provide for faults to act on."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, Self

from ft.parallel import device

MAX_NODES = 3
# These replace `auto`, under which a short run would hardly ever save.
DEFAULT_MEMORY_EVERY = 1
DEFAULT_DISK_EVERY = 4
_STUCK_MARGIN_S = 60


class Need(Flag):
    """Something that a kind of fault needs from the job."""

    NOTHING = 0
    RAM = auto()  # snapshots in RAM are on
    DISK = auto()  # the job saves to storage before its last step
    OLDER_CHECKPOINT = auto()  # storage keeps a second checkpoint to fall back on
    SPIKE_GUARD = auto()
    AUDITS = auto()
    FIXED_BATCH = auto()
    BAD_DATA = auto()  # the trial can put noise into the training data
    LAUNCHER_PROCESS = auto()  # the trial can signal the launcher, and read its exit status
    ELASTIC = auto()  # the number of nodes may change
    TWO_RANKS = auto()
    TWO_NODES = auto()
    PEERS = auto()  # the nodes send one another their shards
    ROOM_FOR_NODE = auto()
    LOSABLE_NODE = auto()  # the trial can go on after a node is lost

    def in_words(self) -> str:
        """Complete the sentence "This fault needs ..."."""
        return " and ".join(_NEEDS_IN_WORDS[need] for need in self)


_NEEDS_IN_WORDS = {
    Need.RAM: "checkpoint.memory_every above 0",
    Need.DISK: "checkpoint.every above 0",
    Need.OLDER_CHECKPOINT: "checkpoint.keep above 1",
    Need.SPIKE_GUARD: "spike.enabled",
    Need.AUDITS: "audit.every above 0",
    Need.FIXED_BATCH: "elastic.batch=fixed",
    Need.BAD_DATA: "bad data, which a trial can put only into the data of train.py",
    Need.LAUNCHER_PROCESS: "a command that is the program itself, and not a wrapper around it",
    Need.ELASTIC: "a number of nodes that may change",
    Need.TWO_RANKS: "two ranks",
    Need.TWO_NODES: "two nodes",
    Need.PEERS: "two nodes, and parallel.replicas=1",
    Need.ROOM_FOR_NODE: "a number of nodes that may change",
    Need.LOSABLE_NODE: "a node to spare",
}


@dataclass(frozen=True)
class TrialSettings:
    """How the job runs while faults are injected.

    Args:
        min_nodes: The fewest nodes that the job trains on.
        max_nodes: The most nodes that it trains on.
        nproc: Ranks on each node.
        memory_every: Steps between snapshots in RAM; 0 for none.
        disk_every: Steps between saves to storage; 0 for none before the last step.
        keep: How many checkpoints storage keeps.
        spike_guard: Whether the job detects loss spikes and rolls back.
        audit_every: Steps between audits; 0 for none.
        fixed_batch: Whether a step has the same batch on any number of ranks.
        replicas: The value of `parallel.replicas`.
        own_loop: Whether the job is a user's loop, whose data and model the trial does not know.
        wrapped: Whether the command is a wrapper, such as a shell script, around the launcher.
        first_step: The step that the job has at the start. It is above 0 for a branch.
        has_even_positions: Whether every step so far has taken the same number of data positions.
            Otherwise the trial cannot tell where to put bad data.
        device: The value of `train.device`.
        memory_dir: The folder in which the trial makes a RAM folder for each node.
        stuck_after_s: The job counts as stuck if it logs nothing for this long.
    """

    min_nodes: int
    max_nodes: int
    nproc: int
    memory_every: int
    disk_every: int
    keep: int
    spike_guard: bool
    audit_every: int = 0
    fixed_batch: bool = True
    replicas: int | str = 1
    own_loop: bool = False
    wrapped: bool = False
    first_step: int = 0
    has_even_positions: bool = True
    device: str = "cpu"
    memory_dir: str = "/dev/shm"
    stuck_after_s: float = _STUCK_MARGIN_S

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], *, min_nodes: int, max_nodes: int, nproc: int
    ) -> Self:
        """Take all but the job's size from a run's config, as `config.yaml` stores it."""
        checkpoint = config["checkpoint"]
        timeouts = [config["watchdog"]["first_timeout"], config["watchdog"]["timeout"]]
        # The watchdog must get its chance to end a hang before the trial gives up.
        longest_timeout = max(float(timeout) for timeout in timeouts if timeout != "auto")
        return cls(
            min_nodes=min_nodes,
            max_nodes=max_nodes,
            nproc=nproc,
            memory_every=_interval(checkpoint["memory_every"], DEFAULT_MEMORY_EVERY),
            disk_every=_interval(checkpoint["every"], DEFAULT_DISK_EVERY),
            keep=checkpoint["keep"],
            spike_guard=config["spike"]["enabled"],
            audit_every=config["audit"]["every"],
            replicas=config["parallel"]["replicas"],
            device=config["train"]["device"],
            memory_dir=checkpoint["memory_dir"],
            stuck_after_s=longest_timeout + _STUCK_MARGIN_S,
        )

    @property
    def first_nodes(self) -> int:
        """How many nodes the job starts with."""
        return min(2, self.max_nodes)

    @property
    def min_ranks(self) -> int:
        return self.min_nodes * self.nproc

    def provides(self, nodes: int) -> Need:
        """Return the needs that the job meets while it has this many nodes."""
        is_met = {
            Need.RAM: self.memory_every > 0,
            Need.DISK: self.disk_every > 0,
            Need.OLDER_CHECKPOINT: self.keep > 1,
            Need.SPIKE_GUARD: self.spike_guard,
            Need.AUDITS: self.audit_every > 0,
            Need.FIXED_BATCH: self.fixed_batch,
            Need.BAD_DATA: not self.own_loop and self.has_even_positions,
            Need.LAUNCHER_PROCESS: not self.wrapped,
            Need.ELASTIC: self.min_nodes < self.max_nodes,
            Need.TWO_RANKS: nodes * self.nproc > 1,
            Need.TWO_NODES: nodes > 1,
            Need.PEERS: nodes > 1 and self.replicas == 1,
            Need.ROOM_FOR_NODE: nodes < self.max_nodes,
            # If the job can have only one node, the trial starts a replacement for it.
            Need.LOSABLE_NODE: nodes > 1 or self.max_nodes == 1,
        }
        provided = Need.NOTHING
        for need, met in is_met.items():
            if met:
                provided |= need
        return provided

    def lacks(self, needs: Need) -> Need:
        """Return those of `needs` that the job does not meet, at the size that meets the most."""
        sizes = range(self.min_nodes, self.max_nodes + 1)
        return min((needs & ~self.provides(nodes) for nodes in sizes), key=len)


def nodes_that_fit(device_type: str, nproc: int) -> int:
    """Return how many nodes of `nproc` ranks a trial can run here. No two nodes share a GPU."""
    return len(device.split_into_nodes(device_type, nproc, MAX_NODES))


def _interval(configured: int | str, default: int) -> int:
    return configured if isinstance(configured, int) else default

"""The pool of slots, the buffers that a rank stages its snapshots in, and the RAM that it needs."""

import contextlib
from collections.abc import Collection, Sequence

from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.restore import Checkpoint
from ft.checkpoint.tiers import peer
from ft.checkpoint.tiers.memory import Memory, Slot
from ft.parallel.group import Group
from ft.records.run_dir import RunDir


def slot_count(nodes: Sequence[int]) -> int:
    """Return how many slots each rank needs, given the node of each rank.

    One holds the last snapshot that all ranks completed, one is being filled, and one is being
    written to storage or sent.

    With several nodes, a fourth holds the last snapshot that was sent. If a node dies, its shards
    survive only as replicas of that step. The other nodes then need their own shards of that step,
    and cannot count on their replicas, which may have been on the dead node.
    """
    return 4 if len(set(nodes)) > 1 else 3


def ram_needed(shard_sizes: Sequence[int], nodes: Sequence[int], node: int) -> int:
    """Return the bytes that `node` needs for its own ranks' slots and the replicas it receives."""
    own_slots = slot_count(nodes)
    total = 0
    for size, sending_node, partner in zip(shard_sizes, nodes, peer.partners(nodes), strict=True):
        if sending_node == node:
            total += size * own_slots
        elif nodes[partner] == node:
            total += size * peer.REPLICA_SLOTS
    return total


class SlotPool:
    """One rank's slots. All ranks must create theirs together.

    The slots are files in `checkpoint.memory_dir`, which outlive this process. If the RAM tiers
    are off, or any node lacks the room, each rank has just one slot in its private memory. That
    is enough to write to storage from.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        run: RunDir,
        group: Group,
        shard_sizes: Sequence[int],
        resumed: Checkpoint,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._group = group
        self._resumed = resumed
        self.memory = Memory(config, run)

        problem = None
        if group.leads_node:
            # Earlier generations' slots go, except for the snapshot that we resumed from.
            self.memory.drop(self.memory.slots() - resumed.slots)
            if config.memory_every:
                need = ram_needed(shard_sizes, group.nodes, group.nodes[group.rank])
                problem = self.memory.reserve(need, cleanup)
                if problem:
                    run.warn(
                        f"no snapshots in memory, only checkpoints on disk: {problem}. "
                        "For faster recoveries, set a checkpoint.memory_dir that has room"
                    )
        # All nodes use RAM or none does, since a snapshot without one node's shards is useless.
        problems = group.gather(problem)
        self.in_shared_memory = bool(config.memory_every) and not any(problems)

        size = shard_sizes[group.rank]
        if self.in_shared_memory:
            self._slots = [self.memory.new_slot(size) for _ in range(slot_count(group.nodes))]
        else:
            self._slots = [Slot(None, size)]
        self._unprepared = iter(self._slots)

    def first_free(self, in_use: Collection[Slot]) -> Slot | None:
        return next((slot for slot in self._slots if slot not in in_use), None)

    def next_to_prepare(self) -> Slot | None:
        """Return each slot once, in the order in which `first_free` first gives them out."""
        return next(self._unprepared, None)

    def drop_resumed_snapshot(self) -> None:
        """Delete the snapshot that we resumed from. Call this once a newer one is complete."""
        if self._group.leads_node:
            self.memory.drop(self._resumed.slots)
            self._resumed.slots = set()

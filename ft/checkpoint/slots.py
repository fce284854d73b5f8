"""The pool of slots, the buffers that a rank stages its snapshots in, and the RAM that it needs."""

import contextlib
from collections.abc import Collection, Sequence

from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.tiers import peer
from ft.checkpoint.tiers.memory import Memory, Slot
from ft.parallel.group import Group
from ft.records.run_dir import RunDir


def slot_count(group: Group) -> int:
    """Return how many slots each rank needs.

    One holds the last snapshot that all ranks completed, one is being filled, and one is being
    written to storage or sent.

    With peers, a fourth holds the last snapshot that was sent. If a node dies, its shards survive
    only as the peer's copies of that step. The other nodes then need their own shards of that step,
    and cannot count on their peers, which may have been on the dead node.
    """
    return 4 if peer.are_needed(group) else 3


def ram_needed(shard_sizes: Sequence[int], group: Group) -> int:
    """Return the bytes that this rank's node needs for its own slots, and for its peers' copies."""
    nodes, node = group.nodes, group.nodes[group.rank]
    own_slots = slot_count(group)
    peer_slots = peer.SLOTS if peer.are_needed(group) else 0
    total = 0
    for size, sending_node, partner in zip(shard_sizes, nodes, peer.partners(nodes), strict=True):
        if sending_node == node:
            total += size * own_slots
        elif nodes[partner] == node:
            total += size * peer_slots
    return total


class SlotPool:
    """One rank's slots. All ranks must create theirs together.

    The slots are files in `checkpoint.memory_dir`, which outlive this process. If the RAM tiers
    are off, or any node lacks the room, each rank has just one slot in its private memory. That
    is enough to write to storage from.

    `inherited` names the slots of the snapshot that the run goes on from. Any others are deleted.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        run: RunDir,
        group: Group,
        shard_sizes: Sequence[int],
        inherited: set[str],
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._group = group
        self.inherited = inherited
        self.memory = Memory(config, run)

        problem = None
        if group.leads_node:
            self.memory.drop(self.memory.slots() - inherited)
            if config.memory_every:
                need = ram_needed(shard_sizes, group)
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
            self._slots = [self.memory.new_slot(size) for _ in range(slot_count(group))]
        else:
            self._slots = [Slot(None, size)]
        self._unprepared = iter(list(self._slots))

    def take(self, in_use: Collection[Slot]) -> Slot | None:
        """Return the free slot that was filled longest ago, so that older snapshots last."""
        slot = next((slot for slot in self._slots if slot not in in_use), None)
        if slot:
            self._slots.remove(slot)
            self._slots.append(slot)
        return slot

    def next_to_prepare(self) -> Slot | None:
        """Return each slot once, in the order in which `take` first gives them out."""
        return next(self._unprepared, None)

    def drop_inherited(self) -> None:
        """Delete the snapshot that we went on from. Call this once a newer one is complete."""
        if self._group.leads_node:
            self.memory.drop(self.inherited)
        self.inherited = set()

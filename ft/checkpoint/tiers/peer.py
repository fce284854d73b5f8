"""The peer tier: each rank sends its shard over the network, into the RAM of the next node.

The nodes form a ring, so a shard outlives the loss of any one node.
"""

import mmap
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ft.checkpoint.tiers.memory import Memory, Slot
from ft.parallel.group import TIMEOUT, Group

SLOTS = 2  # the copy that is arriving, and the last one that all ranks completed
_SHARD_TAG, _LENGTH_TAG, _MANIFEST_TAG = range(3)  # the three messages of one transfer


def are_needed(group: Group) -> bool:
    """Return whether there are several nodes, and some shard is on only one of them."""
    nodes, shards = group.nodes, group.shards
    return len(set(nodes)) > 1 and any(len(set(nodes[n::shards])) == 1 for n in range(shards))


def partners(nodes: Sequence[int]) -> list[int]:
    """Given the node of each rank, return for each rank the rank that receives its shard."""
    ranks_by_node: dict[int, list[int]] = {}
    for rank, node in enumerate(nodes):
        ranks_by_node.setdefault(node, []).append(rank)
    ring = list(ranks_by_node.values())
    partner = [0] * len(nodes)
    for senders, receivers in zip(ring, ring[1:] + ring[:1], strict=True):
        for index, rank in enumerate(senders):
            partner[rank] = receivers[index % len(receivers)]  # nodes may differ in size
    return partner


class Peers:
    """One rank's end of the ring. All ranks must create theirs together."""

    def __init__(self, group: Group, memory: Memory, shard_sizes: Sequence[int]) -> None:
        partner = partners(group.nodes)
        self._partner = partner[group.rank]
        # The slots for each rank that sends to us. The next copy goes into the first of them.
        self._slots = {
            sender: [memory.new_slot(shard_sizes[sender], for_peer=True) for _ in range(SLOTS)]
            for sender in range(group.size)
            if partner[sender] == group.rank
        }
        # Transfers run on a background thread, and need their own process group. Using the
        # training group from two threads would deadlock it.
        self._channel = dist.new_group(backend="gloo", timeout=TIMEOUT)

    def swap(self, shard: mmap.mmap, manifest_json: str) -> str | None:
        """Send our shard, and store the shards that are sent to us. Returns the problem, if any."""
        manifest = _as_tensor(bytearray(manifest_json.encode()))
        messages = {
            _SHARD_TAG: _as_tensor(shard),
            _LENGTH_TAG: torch.tensor([len(manifest)]),
            _MANIFEST_TAG: manifest,
        }
        # Every rank starts its sends before it waits to receive, so the ring cannot deadlock.
        sends = [
            dist.isend(message, self._partner, self._channel, tag)
            for tag, message in messages.items()
        ]
        for sender, slots in self._slots.items():
            self._receive(sender, slots[0])
        for send in sends:
            assert send is not None
            send.wait()
        problems = [slots[0].problem for slots in self._slots.values() if slots[0].problem]
        return problems[0] if problems else None

    def _receive(self, sender: int, slot: Slot) -> None:
        dist.recv(_as_tensor(slot.reopen()), sender, self._channel, _SHARD_TAG)
        length = torch.tensor([0])
        dist.recv(length, sender, self._channel, _LENGTH_TAG)
        manifest = bytearray(int(length))
        dist.recv(_as_tensor(manifest), sender, self._channel, _MANIFEST_TAG)
        slot.seal(manifest.decode())

    def rotate(self) -> None:
        """Let the next `swap` overwrite the older copies. Call it once all have the new ones."""
        for slots in self._slots.values():
            slots.reverse()

    def newest_copies(self) -> list[Slot]:
        """Return the slots of the last copies that all ranks have completed."""
        return [slots[-1] for slots in self._slots.values()]

    def close(self) -> None:
        dist.destroy_process_group(self._channel)


def _as_tensor(buffer: mmap.mmap | bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)

"""A rendezvous for torchelastic whose outcome is known already, so that it completes at once."""

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)


class FixedRendezvous(RendezvousHandler):
    """Makes this node number `rank` of `nodes`.

    Args:
        store: Where torchelastic agrees with the other nodes on their workers' ranks.
        rank: This node's place in the group.
        nodes: The number of nodes in the group.
        first_addr: The address of the node in place 0.
    """

    def __init__(self, store: dist.Store, rank: int, nodes: int, first_addr: str) -> None:
        self._info = RendezvousInfo(store, rank, nodes, RendezvousStoreInfo(first_addr, 0))

    @classmethod
    def alone(cls) -> "FixedRendezvous":
        return cls(dist.HashStore(), 0, 1, "unused")

    def next_rendezvous(self) -> RendezvousInfo:
        return self._info

    def num_nodes_waiting(self) -> int:
        return 0

    def get_backend(self) -> str:
        return "fixed"

    def get_run_id(self) -> str:
        return "ftgpt"

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True

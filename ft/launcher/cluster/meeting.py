"""Decides which of the nodes that have come to a round are its members.

Nothing here has a side effect, and each node uses only its own clock. Several nodes may decide at
once, and differently. All follow the decision that is written first.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ft.launcher.node import Node

ARRIVAL_TIMEOUT_S = 2.0  # for the next of the invited nodes, before the last call begins


@dataclass
class Meeting:
    """What one node knows about a round that has no members yet.

    Args:
        invited: The nodes that the last restart plan has chosen. They have the snapshots.
        invited_only: Whether no other node may take part.
        min_nodes: The fewest nodes in a group.
        max_nodes: The most.
        last_call_s: How long to wait for more nodes, once there are enough.
    """

    invited: Sequence[Node]
    invited_only: bool
    min_nodes: int
    max_nodes: int
    last_call_s: float
    _count: int = 0  # of the nodes that had come at the last look
    _closes_at: float = math.inf

    def members(self, arrived: Collection[Node], now: float) -> list[Node] | None:
        """Return the members in the order of their ranks, or None if it is too early to say."""
        most = len(self.invited) if self.invited_only else self.max_nodes
        if len(arrived) < min(self.min_nodes, most):
            self._closes_at = math.inf
        elif self.invited_only and len(arrived) > self._count:
            self._closes_at = now + ARRIVAL_TIMEOUT_S + self.last_call_s
        else:
            self._closes_at = min(self._closes_at, now + self.last_call_s)
        self._count = len(arrived)
        if len(arrived) < most and now < self._closes_at:
            return None

        invited = set(self.invited)
        chosen = sorted(arrived, key=lambda node: (node not in invited, _order(node)))[:most]
        return sorted(chosen, key=_order)


def _order(node: Node) -> tuple[str, str, str]:
    """The same at each restart, so that a rank finds its last shard in its own node's RAM."""
    return node.addr, node.name, node.id

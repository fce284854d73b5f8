"""Finds the node that causes hangs in which all ranks look alike, by leaving nodes out in turn.

A node that was not in a group cannot have caused its hang. If the hangs stop, the nodes that are
left out stay out for an hour. If the hangs come back with them, the search goes on among those
alone. Nothing here has a side effect.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

# The first two hangs may be work that has become slower, which a longer timeout lets through.
HANGS_BEFORE_SEARCH = 3
LEAVE_OUT_S = 3600.0
_FORGET_AFTER_S = 2 * LEAVE_OUT_S
_LARGEST_SHARE = 0.25  # of the nodes, that is left out at a time


@dataclass
class HangSearch:
    """What is known so far. Each restart plan hands it on to the next. Nodes are given by id."""

    hangs: int = 0  # with no culprit
    last_hang: float = 0.0  # in the job's own time
    suspects: list[str] = field(default_factory=list)  # they were in the group of each such hang
    left_out: list[str] = field(default_factory=list)

    def is_left_out(self, node_id: str, now: float) -> bool:
        return node_id in self.left_out and now < self.last_hang + LEAVE_OUT_S

    def after_hang(self, members: Sequence[str], can_spare: int, now: float) -> "HangSearch":
        """The search after one more hang with no culprit.

        Args:
            members: The nodes of the group that hung.
            can_spare: How many nodes the job has beyond its minimum.
            now: The job's own time, in seconds.
        """
        suspects = [node for node in self.suspects if node in members]
        if not suspects or now > self.last_hang + _FORGET_AFTER_S:
            return HangSearch(1, now, list(members))
        count = math.ceil(_LARGEST_SHARE * len({*members, *self.left_out}))
        returned = [node for node in self.left_out if node in members]
        if returned and now >= self.last_hang + LEAVE_OUT_S:
            suspects = returned
            count = math.ceil(len(returned) / 2)
        count = min(count, can_spare, len(suspects))

        search = HangSearch(self.hangs + 1, now, suspects)
        if search.hangs >= HANGS_BEFORE_SEARCH and count > 0:
            # We avoid neighbours, because each node has the copy of its neighbour's snapshot.
            search.left_out = suspects[:: len(suspects) // count][:count]
        return search

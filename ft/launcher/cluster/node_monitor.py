"""Watches the other nodes while the ranks train."""

import math
from collections.abc import Callable, Sequence

from ft.launcher.cluster.failure_budget import FailureBudget
from ft.launcher.cluster.rounds import Round
from ft.launcher.cluster.world import World
from ft.launcher.node import Node

# This many missed pings in a row end the group. We count pings and not seconds, so that a machine
# that was paused does not blame its neighbour when it wakes up.
MISSED_PINGS = 3
_POLL_END_EVERY_S = 0.2
_PING_EVERY_S = 0.5
# A store in a folder is read seldom, because a shared file system pays for each call. A launcher
# that has written something wakes the others over the network, so nothing is noticed later.
_QUIET_POLL_END_EVERY_S = 2.0  # a member that no wake reaches must still report in time
_QUIET_HEARTBEAT_EVERY_S = 2.0
_QUIET_KEEP_MEMBERS_EVERY_S = 4.0
_QUIET_POLL_WAITING_EVERY_S = 10.0
_AWAKE_S = 3.0  # for this long after a wake, since a new file may take a moment to show


class StorePoll:
    """Tells when to look at the store again.

    Args:
        world: This node's surroundings.
        quiet_every_s: The time between two looks at a store in a folder.
        wakes: Whether to look sooner if another launcher wakes this one.
    """

    def __init__(
        self, world: World, quiet_every_s: float = _QUIET_POLL_END_EVERY_S, wakes: bool = True
    ) -> None:
        self._world = world
        self._quiet_every_s = quiet_every_s if world.store_is_in_folder else 0
        self._wakes = wakes
        self._last_look = -math.inf

    def is_due(self) -> bool:
        now = self._world.now()
        is_awake = self._wakes and self._last_look < self._world.pings.woken_at + _AWAKE_S
        if not is_awake and now - self._last_look < self._quiet_every_s:
            return False
        self._last_look = now
        return True


class NodeMonitor:
    """Sets `group_ended` or `wants_regroup` when the current group should not go on.

    Args:
        world: This node's surroundings.
        round_: The round of the current group.
        members: Its nodes, in the order of their ranks.
        me: This node.
        node_range: The smallest and the largest number of nodes in a group.
        failures: This node's recent failures.
    """

    def __init__(
        self,
        world: World,
        round_: Round,
        members: Sequence[Node],
        me: Node,
        node_range: tuple[int, int],
        failures: FailureBudget,
    ) -> None:
        self.group_ended = False  # another node has said so, or our neighbour does not answer
        self.wants_regroup = False  # to take in a waiting node, or to leave this one out
        self._round = round_
        self._members = list(members)
        self._me = me
        self._min_nodes, self._max_nodes = node_range
        self._failures = failures
        self._pings = world.pings
        self._missed_pings = 0
        self._was_unfit = False
        self._end_poll = StorePoll(world)
        self._waiting_poll = StorePoll(world, _QUIET_POLL_WAITING_EVERY_S)
        self._heartbeat_poll = StorePoll(world, _QUIET_HEARTBEAT_EVERY_S, wakes=False)
        self._members_poll = StorePoll(world, _QUIET_KEEP_MEMBERS_EVERY_S, wakes=False)

    def checks(self) -> list[tuple[Callable[[], None], float]]:
        """Return the functions to call while the group trains, each with its period in seconds."""
        return [
            (self._poll_end, _POLL_END_EVERY_S),
            (self._ping_neighbour, _PING_EVERY_S),
            (self._send_heartbeat_and_check_members, _PING_EVERY_S),
        ]

    def _poll_end(self) -> None:
        # After a missed ping we may be cut off, and then no wake would reach us.
        if (self._missed_pings or self._end_poll.is_due()) and self._round.has_ended():
            self.group_ended = True

    def _ping_neighbour(self) -> None:
        """Each node pings the one before it, over the network that the ranks use."""
        neighbour = self._members[self._members.index(self._me) - 1]
        if neighbour == self._me or self._pings.ping(neighbour):
            self._missed_pings = 0
        else:
            self._missed_pings += 1
        if self._missed_pings >= MISSED_PINGS:
            self.group_ended = True

    def _send_heartbeat_and_check_members(self) -> None:
        if self._heartbeat_poll.is_due():
            self._round.send_heartbeat()
        is_first = self._me == self._members[0]
        if is_first and self._members_poll.is_due():
            self._round.keep_members()

        is_unfit = self._failures.is_unfit()
        has_changed = is_unfit != self._was_unfit
        self._was_unfit = is_unfit
        # The first member looks for nodes to add. An unfit one looks for a node to replace it.
        looks = is_unfit or (is_first and len(self._members) < self._max_nodes)
        if looks and not self.wants_regroup and (has_changed or self._waiting_poll.is_due()):
            is_not_needed = is_unfit and len(self._members) > self._min_nodes
            if is_not_needed or any(self._pings.ping_all(self._fit_waiting_nodes()).values()):
                self.wants_regroup = True

    def _fit_waiting_nodes(self) -> list[Node]:
        waiting = self._round.waiting_nodes()
        return [node for node in waiting if not waiting[node] and not self._round.is_left_out(node)]

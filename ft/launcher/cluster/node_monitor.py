"""Watches the other nodes while the ranks train. torchelastic looks only for nodes that join."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence

from ft.launcher.cluster.failure_budget import FailureBudget
from ft.launcher.cluster.pings import Pings
from ft.launcher.cluster.rounds import Round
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
        round_: The round whose keys are read.
        pings: Knows when another launcher has last woken this one.
        quiet_every_s: The time between two looks at a folder, if nobody wakes this launcher.
    """

    def __init__(
        self,
        round_: Round,
        pings: Pings | None,
        quiet_every_s: float = _QUIET_POLL_END_EVERY_S,
    ) -> None:
        self._pings = pings
        self._quiet_every_s = quiet_every_s if round_.is_in_folder else 0
        self._last_look = -math.inf

    def is_due(self) -> bool:
        now = time.monotonic()
        is_awake = self._pings and self._last_look < self._pings.woken_at + _AWAKE_S
        if not is_awake and now - self._last_look < self._quiet_every_s:
            return False
        self._last_look = now
        return True


class NodeMonitor:
    """Sets `group_ended` or `wants_regroup` when the current group should not go on.

    Each check has a thread of its own, so that a slow store or a silent node delays neither the
    other checks nor the watchdog.

    Args:
        round_: The round of the current group.
        members: Its nodes, in the order of their ranks.
        me: This node.
        node_range: The smallest and the largest number of nodes in a group.
        failures: This node's recent failures.
        pings: This node's, by which other launchers wake it.
    """

    def __init__(
        self,
        round_: Round,
        members: Sequence[Node],
        me: Node,
        node_range: tuple[int, int],
        failures: FailureBudget,
        pings: Pings,
    ) -> None:
        self.group_ended = False  # another node has said so, or our neighbour does not answer
        self.wants_regroup = False  # to take in a waiting node, or to leave this one out
        self._round = round_
        self._members = list(members)
        self._me = me
        self._min_nodes, self._max_nodes = node_range
        self._failures = failures
        self._pings = pings
        self._missed_pings = 0
        self._was_unfit = False
        self._end_poll = StorePoll(round_, pings)
        self._waiting_poll = StorePoll(round_, pings, _QUIET_POLL_WAITING_EVERY_S)
        self._heartbeat_poll = StorePoll(round_, None, _QUIET_HEARTBEAT_EVERY_S)
        self._members_poll = StorePoll(round_, None, _QUIET_KEEP_MEMBERS_EVERY_S)
        self._closed = threading.Event()
        self._repeat(self._poll_end, _POLL_END_EVERY_S)
        self._repeat(self._ping_neighbour, _PING_EVERY_S)
        self._repeat(self._send_heartbeat_and_check_members, _PING_EVERY_S)

    def close(self) -> None:
        self._closed.set()

    def _repeat(self, check: Callable[[], None], every_s: float) -> None:
        def loop() -> None:
            while not self._closed.wait(every_s):
                with contextlib.suppress(OSError):  # training goes on while the store is down
                    check()

        threading.Thread(target=loop, daemon=True).start()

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
        search = self._round.plan_before.search
        return [
            node
            for node, unfit in self._round.waiting_nodes().items()
            if not unfit and not search.is_left_out(node.id, self._round.job_time())
        ]

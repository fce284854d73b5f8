"""The keys that the launchers write to their store in each round.

A round is one of torchelastic's rendezvous, the group that it forms, and the restart plan that ends
it. Each round has a new rendezvous. A reused one would first wait for the dead nodes to time out,
and then for a last call, even though all surviving nodes are already there.

    N/arrived     the invited nodes that have come to round N
    N/complete    whether all of them came in time, so that they need no rendezvous
    N/store/      the keys of round N's rendezvous
    N/members     the nodes of round N; an empty list if it was given up before it formed
    N/waiting-I   a node that is not a member, and would like to join
    N/ended       some node has seen the group end, and asks all members to report
    N/seen        the members that have seen that, so that their reports are on the way
    N/reports     what each member saw
    N/plan        the cause of the end, and who is invited to round N + 1
    heartbeat     keeps changing while some member is alive. A node that cannot reach the members
                  learns from it whether they are dead, or only cut off from it.

Each node adds its part to `arrived`, `seen` and `reports`. Apart from these, the heartbeat and
the rendezvous's keys, each key is written once: the first value stays.
"""

import time
import uuid
from dataclasses import asdict
from typing import Any, NamedTuple

import torch.distributed as dist

from ft.launcher.attribution import NodeReport, RestartPlan
from ft.launcher.cluster.store import Store
from ft.launcher.node import Node


class GroupHeartbeat(NamedTuple):
    """The value of the key `heartbeat`."""

    round_number: int
    nonce: str  # differs from one heartbeat to the next


class Round:
    """Reads and writes the keys of one round.

    Args:
        store: The launchers' store.
        number: The round's number. The first is 0.
        plan_before: The plan that led to this round.
        invited_only: Whether only the nodes that this plan invited may take part.
    """

    def __init__(
        self, store: Store, number: int, plan_before: RestartPlan, invited_only: bool
    ) -> None:
        self.number = number
        self.plan_before = plan_before
        self.invited_only = invited_only
        self.began = time.monotonic()  # when this launcher came to the round
        self.is_in_folder = store.is_in_folder
        self._store = store
        self._members: list[Node] | None = None
        self._own_request = ""  # the key of this node's last request to join

    def rendezvous_store(self) -> dist.Store:
        """A new connection for the round's rendezvous, whose calls may block it for a long time."""
        return self._store.connect(f"{self.number}/store")

    def arrive(self, node: Node) -> None:
        self._store.add(f"{self.number}/arrived", node.id)

    def count_missing(self) -> int:
        """How many of the invited nodes have not arrived yet."""
        arrived = set(self._store.read_added(f"{self.number}/arrived"))
        return sum(node.id not in arrived for node in self.plan_before.invited)

    def decide_complete(self, is_complete: bool) -> None:
        self._write_once("complete", is_complete)

    def is_complete(self) -> bool | None:
        """What the first call of `decide_complete` said, on any node. None until then."""
        return self._read("complete")

    def members(self) -> list[Node] | None:
        """The nodes in the order of their ranks; [] if the round was given up; None until then."""
        stored = self._read("members")
        if stored is not None:
            self._members = [Node(*node) for node in stored]
        elif self._members is not None:
            # The store was restarted, and is empty. Without this key a second group could form.
            self.write_members(self._members)
        return self._members

    def keep_members(self) -> None:
        """Write the members again if the store has lost them."""
        if not self._has("members"):
            self.members()

    def write_members(self, members: list[Node]) -> None:
        self._write_once("members", members)

    def give_up(self) -> None:
        """Send all nodes on to the next round, unless this one has formed."""
        self.write_members([])

    def add_waiting_node(self, node: Node, unfit: bool) -> None:
        index = 0
        while not self._write_once(f"waiting-{index}", [node, unfit]):
            index += 1
        self._own_request = f"waiting-{index}"

    def has_own_request(self) -> bool:
        """Whether the store still has what `add_waiting_node` wrote last."""
        return self._has(self._own_request)

    def waiting_nodes(self) -> dict[Node, bool]:
        """Each node that would like to join, and whether it last said that it is unfit."""
        waiting = {}
        index = 0
        while entry := self._read(f"waiting-{index}"):
            node, unfit = entry
            waiting[Node(*node)] = unfit
            index += 1
        return waiting

    def announce_end(self) -> bool:
        """Returns whether this node is the first to do so."""
        return self._write_once("ended", True)

    def has_ended(self) -> bool:
        return self._has("ended")

    def promise_report(self, member: Node) -> None:
        self._store.add(f"{self.number}/seen", member.id)

    def promised_reports(self) -> set[str]:
        """The ids of the members that have promised one."""
        return set(self._store.read_added(f"{self.number}/seen"))

    def write_report(self, member: Node, report: NodeReport) -> None:
        self._store.add(f"{self.number}/reports", [member.id, asdict(report)])

    def reports(self) -> dict[str, NodeReport]:
        """The reports so far, by the members' ids."""
        stored = self._store.read_added(f"{self.number}/reports")
        return {node_id: NodeReport(**report) for node_id, report in stored}

    def propose_plan(self, plan: RestartPlan) -> bool:
        """Returns whether this was the first plan. All nodes follow the first."""
        return self._write_once("plan", asdict(plan))

    def plan(self) -> RestartPlan | None:
        stored = self._read("plan")
        return RestartPlan(**stored) if stored else None

    def send_heartbeat(self) -> None:
        self._store.overwrite("heartbeat", GroupHeartbeat(self.number, uuid.uuid4().hex))

    def last_heartbeat(self) -> GroupHeartbeat:
        """The last heartbeat from any node. It may come from another round."""
        stored = self._store.read("heartbeat")
        return GroupHeartbeat(*stored) if stored else GroupHeartbeat(0, "")

    def _has(self, name: str) -> bool:
        return self._store.has(f"{self.number}/{name}")

    def _read(self, name: str) -> Any:
        return self._store.read(f"{self.number}/{name}")

    def _write_once(self, name: str, value: Any) -> bool:
        return self._store.write_once(f"{self.number}/{name}", value)

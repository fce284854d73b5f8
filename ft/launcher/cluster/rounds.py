"""The keys that the launchers write to their store in each round.

In a round the nodes meet, train as one group, and agree on the restart plan that ends it.

    N/arrived     the nodes that have come to round N, and those that have left again
    N/chosen      those of them that are to be the members
    N/port        where the first of those serves the workers' store
    N/members     the nodes of round N; an empty list if it was given up before it formed
    N/waiting-I   a node that is not a member, and would like to join
    N/ended       some node has seen the group end, and asks all members to report
    N/seen        the members that have seen that, so that their reports are on the way
    N/reports     what each member saw
    N/plan        the cause of the end, and who is invited to round N + 1
    heartbeat     keeps changing while some member is alive. A node that cannot reach the members
                  learns from it whether they are dead, or only cut off from it.

Each node adds its part to `arrived`, `seen` and `reports`. Apart from these and the heartbeat,
each key is written once: the first value stays.
"""

from dataclasses import asdict
from typing import Any, NamedTuple

from ft.launcher.attribution import NodeReport, RestartPlan
from ft.launcher.cluster.world import World
from ft.launcher.node import Node


class GroupHeartbeat(NamedTuple):
    """The value of the key `heartbeat`."""

    round_number: int
    nonce: str  # differs from one heartbeat to the next


class Round:
    """Reads and writes the keys of one round.

    Args:
        world: Has the launchers' store, and this node's clock.
        number: The round's number. The first is 0.
        plan_before: The plan that led to this round.
        invited_only: Whether only the nodes that this plan invited may take part.
    """

    def __init__(
        self, world: World, number: int, plan_before: RestartPlan, invited_only: bool = False
    ) -> None:
        self.number = number
        self.plan_before = plan_before
        self.invited_only = invited_only
        self.began = world.now()  # when this launcher came to the round
        self._now = world.now
        self._store = world.store
        self._members: list[Node] | None = None
        self._own_request = ""  # the key of this node's last request to join

    def job_time(self) -> float:
        """About how many seconds the job has run. Nodes whose clocks differ still agree on it."""
        return self.plan_before.job_time + self._now() - self.began

    def is_left_out(self, node: Node) -> bool:
        """Whether the node must stay out for now, as it may be the cause of hangs."""
        return self.plan_before.search.is_left_out(node.id, self.job_time())

    def arrive(self, node: Node) -> None:
        self._store.add(f"{self.number}/arrived", [node, True])

    def depart(self, node: Node) -> None:
        self._store.add(f"{self.number}/arrived", [node, False])

    def arrived(self) -> set[Node]:
        entries = self._store.read_added(f"{self.number}/arrived")
        departed = {Node(*node) for node, came in entries if not came}
        return {Node(*node) for node, _ in entries} - departed

    def choose(self, nodes: list[Node]) -> None:
        self._write_once("chosen", nodes)

    def chosen(self) -> list[Node]:
        """What the first call of `choose` said, on any node. It is empty until then."""
        return [Node(*node) for node in self._read("chosen") or []]

    def open(self, members: list[Node], port: int) -> None:
        """Let the chosen nodes start their workers, unless the round has been given up."""
        self._write_once("port", port)
        self.write_members(members)

    def port(self) -> int | None:
        return self._read("port")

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
        self._store.overwrite("heartbeat", GroupHeartbeat(self.number, repr(self._now())))

    def last_heartbeat(self) -> GroupHeartbeat:
        """The last heartbeat from any node. It may come from another round."""
        stored = self._store.read("heartbeat")
        return GroupHeartbeat(*stored) if stored else GroupHeartbeat(0, "")

    def _has(self, name: str) -> bool:
        return self._read(name) is not None

    def _read(self, name: str) -> Any:
        return self._store.read(f"{self.number}/{name}")

    def _write_once(self, name: str, value: Any) -> bool:
        return self._store.write_once(f"{self.number}/{name}", value)

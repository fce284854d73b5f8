"""What the restart loop needs to know about the other nodes.

There are two implementations: `local.single_node.SingleNode` and `cluster.cluster.Cluster`.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ft.base.errors import Exit
from ft.launcher.attribution import NodeReport, RestartPlan
from ft.launcher.node import Node

# Waits for a moment, and returns whether this node has been asked to leave. Raises `LaunchEnded` if
# the run has finished, or if the time to stop is up.
Wait = Callable[[], bool]


class FormedGroup(NamedTuple):
    """A group that has just formed."""

    members: list[Node]  # in the order of their ranks
    env: dict[str, str]  # the variables that tell the workers where their c10d store is


class LaunchEnded(Exception):
    """Ends the restart loop. `plan` has the exit status, and the message for the user.

    We do not end through torchelastic's exit barrier, because it would wait for dead nodes.
    """

    def __init__(self, plan: RestartPlan) -> None:
        self.plan = plan

    @classmethod
    def finished(cls) -> "LaunchEnded":
        return cls(RestartPlan(status=Exit.FINISHED))

    @classmethod
    def stopped(cls, message: str = "") -> "LaunchEnded":
        return cls(RestartPlan(status=Exit.STOPPED, message=message))


class Coordinator(Protocol):
    """Forms groups with the other launchers, and agrees with them on why each group ended."""

    me: Node
    save_only: bool  # the current group only saves the newest snapshot to storage, and then stops
    poll_s: float  # how often the launcher should look at the group while it trains

    def is_spare(self) -> bool:
        """Whether this node waits outside a group that is full."""

    def form_group(self, wait: Wait) -> FormedGroup:
        """Wait until this node is a member of a new group."""

    def ended_elsewhere(self) -> bool:
        """Whether another node has seen the group end, or has stopped answering."""

    def wants_regroup(self) -> bool:
        """Whether a better group is possible: with a node that waits, or without this one."""

    def evict(self) -> None:
        """Ask that this node is left out of later groups, if the other nodes are enough."""

    def attribute_failure(self, make_report: Callable[[], NodeReport], wait: Wait) -> RestartPlan:
        """Combine this node's report with the others', log the cause, and return the plan."""

    def close(self) -> None: ...

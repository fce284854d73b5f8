"""The `Coordinator` of a job on one node. It sends nothing, and waits for nobody."""

import socket
from collections.abc import Callable

from ft.launcher.attribution import NodeReport, RestartPlan, RoundSummary, plan_restart
from ft.launcher.config import LaunchConfig
from ft.launcher.coordinator import FormedGroup, Wait
from ft.launcher.node import Node
from ft.parallel.group import STORE_FILE
from ft.records.run_dir import RunDir


class SingleNode:
    """Forms each group from this node alone. `Coordinator` describes the methods."""

    poll_s = 0.25  # seldom, because each look takes a core away from the ranks

    def __init__(self, config: LaunchConfig, run: RunDir, nproc: int) -> None:
        name = config.node or socket.gethostname()
        self.me = Node(id="", name=name, addr="", port=0, nproc=nproc)
        self.save_only = False
        self._run = run

    def is_spare(self) -> bool:
        return False

    def form_group(self, wait: Wait) -> FormedGroup:
        # The workers meet in a file. A TCP store looks each client up in DNS, even on loopback.
        store_file = self._run.path.resolve() / "store"
        store_file.unlink(missing_ok=True)
        return FormedGroup([self.me], {STORE_FILE: str(store_file)})

    def ended_elsewhere(self) -> bool:
        return False

    def wants_regroup(self) -> bool:
        return False

    def evict(self) -> None:
        pass  # the only node cannot be left out

    def attribute_failure(self, make_report: Callable[[], NodeReport], wait: Wait) -> RestartPlan:
        summary = RoundSummary([self.me], {self.me.id: make_report()}, save_only=self.save_only)
        plan = plan_restart(summary, min_nodes=1, max_nodes=1)
        for event in plan.events:
            self._run.log_event(**event)
        self.save_only = plan.save_only
        return plan

    def close(self) -> None:
        pass

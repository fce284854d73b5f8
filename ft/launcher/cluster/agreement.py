"""Collects the members' reports after a group has ended, and agrees on one restart plan.

There is no leader, because it might be the node that died. Several nodes may each compute a plan,
and all nodes follow the one that was written first.
"""

import time
from collections.abc import Mapping, Sequence

from ft.launcher.attribution import NodeReport, RestartPlan, RoundSummary, plan_restart
from ft.launcher.cluster.rounds import Round
from ft.launcher.config import LaunchConfig
from ft.launcher.coordinator import Wait
from ft.launcher.node import Node
from ft.records.run_dir import RunDir

REPORT_TIMEOUT_S = 4.0  # a member that has not reported by then counts as lost
# To spare the store, only the first few members read the reports. Other nodes do so only if there
# is still no plan a little after the timeout.
_PLANNERS = 3
_WAIT_FOR_PLANNERS_S = 1.0


def agree_on_plan(
    round_: Round,
    members: Sequence[Node],
    me: Node,
    config: LaunchConfig,
    run: RunDir,
    wait: Wait,
    ended_at: float,
) -> RestartPlan:
    """Wait for the round's plan, and propose one if it is our turn.

    The node whose plan is the first logs its events, so that they are logged only once.

    Args:
        round_: The round that has ended.
        members: Its nodes, in the order of their ranks.
        me: This node. It need not be a member.
        config: Gives the number of nodes that the next group may have.
        run: Where the events are logged.
        wait: Called between two looks at the store.
        ended_at: When this node announced the end, by `time.monotonic`.
    """
    reports: dict[str, NodeReport] = {}
    while (plan := round_.plan()) is None:
        overdue_s = time.monotonic() - ended_at - REPORT_TIMEOUT_S
        if me in members[:_PLANNERS] or overdue_s > _WAIT_FOR_PLANNERS_S:
            for index, node in enumerate(members):
                if node.id not in reports and (report := round_.report(index)):
                    reports[node.id] = report
            if overdue_s > 0 or _has_enough_reports(round_, members, reports):
                before = round_.plan_before
                waiting = round_.waiting_nodes()
                summary = RoundSummary(
                    members, reports, waiting, before.save_only, before.search, time.time()
                )
                proposal = plan_restart(summary, *config.node_range())
                if round_.propose_plan(proposal):
                    for event in proposal.events:
                        run.log_event(**event)
                continue  # there is a plan now, ours or another node's
        wait()
    return plan


def _has_enough_reports(
    round_: Round, members: Sequence[Node], reports: Mapping[str, NodeReport]
) -> bool:
    """Whether a majority has reported, and no other member shows a sign of life.

    A minority must wait for the timeout, because it may be the side that is cut off.
    """
    if 2 * len(reports) <= len(members):
        return False
    for index, node in enumerate(members):
        if node.id in reports:
            continue
        is_reached = any(report.reaches.get(node.id) for report in reports.values())
        if is_reached or round_.has_promised_report(index):
            return False
    return True

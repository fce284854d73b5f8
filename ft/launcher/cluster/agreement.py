"""Collects the members' reports after a group has ended, and agrees on one restart plan.

There is no leader, because it might be the node that died. Several nodes may each compute a plan,
and all nodes follow the one that was written first.
"""

import time
from collections.abc import Mapping, Sequence

from ft.launcher.attribution import NodeReport, RestartPlan, RoundSummary, plan_restart
from ft.launcher.cluster.pings import Pings
from ft.launcher.cluster.rounds import Round
from ft.launcher.config import LaunchConfig
from ft.launcher.coordinator import Wait
from ft.launcher.node import Node
from ft.records.run_dir import RunDir

REPORT_TIMEOUT_S = 4.0  # a member that has not reported by then counts as lost
# But in a large job, or on a slow store, we wait for as long as reports keep coming this often.
_NEXT_REPORT_TIMEOUT_S = 2.0
_SLOW_REPORT_TIMEOUT_S = 60.0  # for a member that has promised one, and answers pings
# To spare the store, only the `_planners` read the reports. Other nodes do so only if there is
# still no plan a little after the timeout.
_WAIT_FOR_PLANNERS_S = 1.0


def agree_on_plan(
    round_: Round,
    members: Sequence[Node],
    me: Node,
    config: LaunchConfig,
    run: RunDir,
    wait: Wait,
    ended_at: float,
    pings: Pings,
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
        pings: Asks the members that have not reported.
    """
    deadline = ended_at + REPORT_TIMEOUT_S
    is_planner = me in _planners(members)
    reads_from = ended_at if is_planner else deadline + _WAIT_FOR_PLANNERS_S
    reporters: set[str] = set()  # at our last look
    while (plan := round_.plan()) is None:
        if time.monotonic() >= reads_from:
            found = round_.reports()
            reports = {node.id: found[node.id] for node in members if node.id in found}
            if reports.keys() - reporters - {me.id}:
                deadline = max(deadline, time.monotonic() + _NEXT_REPORT_TIMEOUT_S)
            reporters = set(reports)
            may_be_slow = deadline < time.monotonic() < ended_at + _SLOW_REPORT_TIMEOUT_S
            if may_be_slow and _is_still_reporting(round_, members, reports, pings):
                deadline = time.monotonic() + _NEXT_REPORT_TIMEOUT_S
            if time.monotonic() > deadline or _has_enough_reports(round_, members, reports):
                _propose_plan(round_, members, reports, config, run, pings)
                continue  # there is a plan now, ours or another node's
        wait()
    return plan


def _planners(members: Sequence[Node]) -> set[Node]:
    """Three members that are far apart, so that the loss of one rack leaves some of them."""
    return {members[0], members[len(members) // 2], members[-1]}


def _has_enough_reports(
    round_: Round, members: Sequence[Node], reports: Mapping[str, NodeReport]
) -> bool:
    """Whether a majority has reported, and no other member shows a sign of life.

    A minority must wait for the timeout, because it may be the side that is cut off.
    """
    if 2 * len(reports) <= len(members):
        return False
    missing = {node.id for node in members} - reports.keys()
    return not (missing & _reached(reports) or (missing and missing & round_.promised_reports()))


def _is_still_reporting(
    round_: Round, members: Sequence[Node], reports: Mapping[str, NodeReport], pings: Pings
) -> bool:
    """Whether a member has promised a report, and still answers. A slow folder may delay it."""
    promised = round_.promised_reports() - reports.keys()
    awaited = [node for node in members if node.id in promised]
    answering = {node_id for node_id, answers in pings.ping_all(awaited).items() if answers}
    return bool(answering - pings.lacking_folder(awaited))


def _reached(reports: Mapping[str, NodeReport]) -> set[str]:
    """The ids of the nodes that have answered some member's ping."""
    answers = (report.reaches.items() for report in reports.values())
    return {node_id for of_report in answers for node_id, answered in of_report if answered}


def _propose_plan(
    round_: Round,
    members: Sequence[Node],
    reports: Mapping[str, NodeReport],
    config: LaunchConfig,
    run: RunDir,
    pings: Pings,
) -> None:
    before = round_.plan_before
    summary = RoundSummary(
        members, reports, round_.waiting_nodes(), before.save_only, before.search, round_.job_time()
    )
    # A node that has lost the run folder cannot say so in a store that is in that folder.
    unheard = _reached(reports) - reports.keys()
    summary.without_folder = pings.lacking_folder([n for n in members if n.id in unheard])
    proposal = plan_restart(summary, *config.node_range())
    if round_.propose_plan(proposal):
        for event in proposal.events:
            run.log_event(**event)

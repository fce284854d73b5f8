"""Collects the members' reports after a group has ended, and agrees on one restart plan.

There is no leader, because it might be the node that died. Several nodes may each compute a plan,
and all nodes follow the one that was written first.
"""

from collections.abc import Mapping, Sequence

from ft.launcher.attribution import NodeReport, RestartPlan, RoundSummary, plan_restart
from ft.launcher.cluster.rounds import Round
from ft.launcher.cluster.world import World
from ft.launcher.config import LaunchConfig
from ft.launcher.node import Node

REPORT_TIMEOUT_S = 4.0  # a member that has not reported by then counts as lost
# But in a large job, or on a slow store, we wait for as long as reports keep coming this often.
_NEXT_REPORT_TIMEOUT_S = 2.0
_SLOW_REPORT_TIMEOUT_S = 60.0  # for a member that has promised one, and answers pings
# To spare the store, only the `_planners` read the reports. Other nodes do so only if there is
# still no plan a little after the timeout.
_WAIT_FOR_PLANNERS_S = 1.0


class Agreement:
    """One node's wait for the plan of a round that has just ended.

    Args:
        world: This node's surroundings.
        round_: The round.
        members: Its nodes, in the order of their ranks.
        me: This node. It need not be a member.
        config: Gives the number of nodes that the next group may have.
    """

    def __init__(
        self, world: World, round_: Round, members: Sequence[Node], me: Node, config: LaunchConfig
    ) -> None:
        self._world = world
        self._round = round_
        self._members = members
        self._me = me
        self._node_range = config.node_range()
        self._ended_at = world.now()
        self._deadline = self._ended_at + REPORT_TIMEOUT_S
        is_planner = me in _planners(members)
        self._reads_from = self._ended_at if is_planner else self._deadline + _WAIT_FOR_PLANNERS_S
        self._reporters: set[str] = set()  # at our last look

    def look_for_plan(self) -> RestartPlan | None:
        """Return the round's plan, if it has one. Propose one first, if it is time for that."""
        plan = self._round.plan()
        if plan or self._world.now() < self._reads_from:
            return plan
        found = self._round.reports()
        reports = {node.id: found[node.id] for node in self._members if node.id in found}
        if self._is_overdue(reports) or self._has_enough(reports):
            self._propose_plan(reports)
            return self._round.plan()  # ours, or that of a faster node
        return None

    def _is_overdue(self, reports: Mapping[str, NodeReport]) -> bool:
        """Whether to give up on the members that have not reported."""
        now = self._world.now()
        has_new_reports = bool(reports.keys() - self._reporters - {self._me.id})
        self._reporters = set(reports)
        may_be_slow = self._deadline < now < self._ended_at + _SLOW_REPORT_TIMEOUT_S
        if has_new_reports or (may_be_slow and self._is_still_reporting(reports)):
            self._deadline = max(self._deadline, self._world.now() + _NEXT_REPORT_TIMEOUT_S)
        return now > self._deadline

    def _is_still_reporting(self, reports: Mapping[str, NodeReport]) -> bool:
        """Whether a member has promised a report, and still answers. A slow folder may delay it."""
        pings = self._world.pings
        promised = self._round.promised_reports() - reports.keys()
        awaited = [node for node in self._members if node.id in promised]
        answering = {node_id for node_id, answers in pings.ping_all(awaited).items() if answers}
        return bool(answering - pings.lacking_folder(awaited))

    def _has_enough(self, reports: Mapping[str, NodeReport]) -> bool:
        """Whether a majority has reported, and no other member shows a sign of life.

        A minority must wait for the timeout, because it may be the side that is cut off.
        """
        if 2 * len(reports) <= len(self._members):
            return False
        missing = {node.id for node in self._members} - reports.keys()
        if not missing:
            return True
        return not (missing & _reached(reports) or missing & self._round.promised_reports())

    def _propose_plan(self, reports: Mapping[str, NodeReport]) -> None:
        """The node whose plan is the first logs its events, so that they are logged only once."""
        round_ = self._round
        # A node that has lost the run folder cannot say so in a store that is in that folder.
        unheard = _reached(reports) - reports.keys()
        summary = RoundSummary(
            self._members,
            reports,
            waiting=round_.waiting_nodes(),
            save_only=round_.plan_before.save_only,
            search=round_.plan_before.search,
            now=round_.job_time(),
            without_folder=self._world.pings.lacking_folder(
                [node for node in self._members if node.id in unheard]
            ),
        )
        proposal = plan_restart(summary, *self._node_range)
        if round_.propose_plan(proposal):
            for event in proposal.events:
                self._world.log_event(**event)


def _planners(members: Sequence[Node]) -> set[Node]:
    """Three members that are far apart, so that the loss of one rack leaves some of them."""
    return {members[0], members[len(members) // 2], members[-1]}


def _reached(reports: Mapping[str, NodeReport]) -> set[str]:
    """The ids of the nodes that have answered some member's ping."""
    answers = (report.reaches.items() for report in reports.values())
    return {node_id for of_report in answers for node_id, answered in of_report if answered}

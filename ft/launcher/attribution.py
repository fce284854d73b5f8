"""Decides who caused the end of a group, and which nodes form the next one.

A group ends when a rank dies or hangs, when a node is asked to stop, or when a node wants to join.
Each launcher that is still alive then makes a `NodeReport`, and `plan_restart` turns all the
reports into one `RestartPlan`. Nothing here has a side effect.
"""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from ft.base.errors import Exit
from ft.launcher.hang_search import HangSearch
from ft.launcher.node import Node


class Symptom(IntEnum):
    """What is wrong with a rank. The lower the number, the more likely that it is the cause."""

    FAILED = 0  # it died, or raised an error of its own
    FROZEN = 1  # its process is stopped, as by SIGSTOP
    UNRESPONSIVE = 2  # it runs but does not answer, because some thread keeps the GIL
    STUCK_SAVE = 3  # one of its background saves has stalled
    NOT_WAITING = 4  # it is in no collective, so it is not waiting for another rank
    WAITING = 5  # it waits in a collective, or got an error from one


class Suspect(NamedTuple):
    """A rank that may be at fault. Of all suspects, the one with the lowest key is blamed."""

    key: list[int]  # a `Symptom`, and then how far the rank had got
    event: dict[str, Any]  # what to log if it is blamed


@dataclass
class NodeReport:
    """What one launcher saw when the group ended."""

    suspects: list[Suspect] = field(default_factory=list)  # the most likely one first
    stalled: bool = False  # some rank on this node has passed its timeout
    status: int | None = None  # the `Exit` with which its ranks halted, or refused to go on
    refusal: str | None = None  # why they refused
    miscalculated: bool = False  # an audit has named one of its ranks
    lost_gpu: bool = False  # this node cannot start its ranks again, so it exits
    leaving: bool = False  # this node has been asked to stop
    failures_left: int = 1  # at 0 the node is unfit: it is left out if the others are enough
    out_of_restarts: bool = False
    outage: bool = False  # the run folder could not be used, which is no node's fault
    reaches: dict[str, bool] = field(default_factory=dict)  # which nodes answer its pings, by id
    small_packets_only: list[str] = field(default_factory=list)  # those that answer only these

    def __post_init__(self) -> None:
        self.suspects = [Suspect(*suspect) for suspect in self.suspects]  # JSON has made lists


@dataclass
class RestartPlan:
    """What all launchers do after a group has ended."""

    invited: list[Node] = field(default_factory=list)  # the nodes of the next group
    save_only: bool = False  # that group only saves the newest snapshot to storage, and then stops
    status: int | None = None  # if set, there is no next group, and the launchers exit with this
    message: str = ""  # for the user, when they exit
    failed: bool = False  # the ranks did not halt by themselves
    outage: bool = False  # some node could not use the run folder, so this costs no restart
    events: list[dict[str, Any]] = field(default_factory=list)  # to log; the main cause is first
    blamed: list[str] = field(default_factory=list)  # the ids of the nodes at fault
    search: HangSearch = field(default_factory=HangSearch)  # for a node that nobody could blame
    job_time: float = 0.0  # when the plan was made; see `Round.job_time`
    is_search_turn: bool = False  # this plan leaves out other nodes for that search

    @property
    def costs_a_restart(self) -> bool:
        """An outage has its own limit. So has a search, since each turn clears some nodes."""
        return self.failed and not self.outage and not self.is_search_turn

    def __post_init__(self) -> None:
        self.invited = [Node(*node) for node in self.invited]  # JSON has turned them into lists
        if isinstance(self.search, dict):
            self.search = HangSearch(**self.search)


@dataclass
class RoundSummary:
    """Everything that is known about a group that has ended."""

    members: Sequence[Node]  # in the order of their ranks
    reports: Mapping[str, NodeReport]  # by node id; a member that was lost has none
    waiting: Mapping[Node, bool] = field(default_factory=dict)  # to join; and whether each is unfit
    save_only: bool = False  # the group was formed only to save
    search: HangSearch = field(default_factory=HangSearch)  # as the plan before has left it
    now: float = 0.0  # the job's own time, in seconds
    without_folder: set[str] = field(default_factory=set)  # ids; that is why they have no report


def plan_restart(summary: RoundSummary, min_nodes: int, max_nodes: int) -> RestartPlan:
    """Name the cause, and decide whether the job goes on, and on which nodes."""
    reports = list(summary.reports.values())
    outage = any(report.outage for report in reports) or bool(summary.without_folder)
    for report in reports:
        if report.refusal and not outage:
            return RestartPlan(status=report.status, message=report.refusal)
    # A rank halts only after all ranks have saved, so it is enough that one node reports a halt.
    halt_status = next((report.status for report in reports if report.status is not None), None)
    plan = RestartPlan(failed=halt_status is None, outage=outage, search=summary.search)
    plan.job_time = summary.now

    connected = _connected_nodes(summary)
    survivors = [
        node for node in summary.members if node in connected and node.id in summary.reports
    ]
    _blame_missing_nodes(summary, survivors, plan)
    has_no_culprit = _blame_suspect(summary.reports, plan)
    for node_id, report in summary.reports.items():
        if report.miscalculated and node_id not in plan.blamed:
            plan.blamed.append(node_id)
    survivors = [node for node in survivors if not summary.reports[node.id].lost_gpu]

    fit, unfit = _candidates(summary, survivors, connected, plan.blamed)
    blames_a_member = any(node.id in plan.blamed for node in summary.members)
    if has_no_culprit and not blames_a_member and not outage:
        _go_on_searching(summary, len(fit) - min_nodes, plan)
    left_out = [node for node in fit if plan.search.is_left_out(node.id, summary.now)]
    fit = [node for node in fit if node not in left_out]
    unfit = left_out + unfit
    size = max(min_nodes, min(max_nodes, len(fit)))  # unfit nodes only make up the minimum
    plan.invited = (fit + unfit)[:size]

    some_node_leaves = any(report.leaving for report in reports)
    job_stops = some_node_leaves and len(fit) + len(unfit) < min_nodes
    if summary.save_only or (job_stops and halt_status == Exit.STOPPED):
        plan.status = Exit.STOPPED
        plan.invited = []
    elif job_stops:  # but the newest state is not in storage yet
        plan.save_only = True
        plan.invited = survivors
    elif plan.costs_a_restart and any(report.out_of_restarts for report in reports):
        plan.status = Exit.GAVE_UP
        plan.invited = []
    elif plan.failed and some_node_leaves:
        # A node that leaves may have the only copy of some shards, so it joins one more group.
        newcomers = [node for node in plan.invited if node not in survivors]
        plan.invited = (survivors + newcomers)[:max_nodes]
    return plan


def _go_on_searching(summary: RoundSummary, can_spare: int, plan: RestartPlan) -> None:
    """Count a hang that has no culprit, and tell the user if nodes are now left out for it."""
    member_ids = [node.id for node in summary.members]
    plan.search = summary.search.after_hang(member_ids, can_spare, summary.now)
    if names := [node.name for node in summary.members if node.id in plan.search.left_out]:
        plan.is_search_turn = True
        message = (
            f"the ranks have got stuck {plan.search.hangs} times, and none stands out as the "
            f"cause. Trying without {', '.join(names)}. If the hangs stop, that lasts an hour"
        )
        plan.events.append({"event": "warning", "message": message})


def _candidates(
    summary: RoundSummary, survivors: Sequence[Node], connected: set[Node], blamed: Sequence[str]
) -> tuple[list[Node], list[Node]]:
    """The nodes that could be in the next group: the fit ones, and the unfit ones.

    In each list the members come before the waiting nodes, because they have the snapshots.
    """
    is_unfit = {}
    for node in survivors:
        report = summary.reports[node.id]
        if not report.leaving:
            is_unfit[node] = report.failures_left - blamed.count(node.id) <= 0
    for node in summary.waiting:
        if node in connected:
            is_unfit[node] = summary.waiting[node]
    fit = [node for node in is_unfit if not is_unfit[node]]
    unfit = [node for node in is_unfit if is_unfit[node]]
    return fit, unfit


def _connected_nodes(summary: RoundSummary) -> set[Node]:
    """The largest set of nodes that can work together: all are alive, and reach one another.

    Pings go between members, and from members to waiting nodes.
    """
    nodes = {node.id: node for node in summary.members if node.id in summary.reports}
    nodes |= {node.id: node for node in summary.waiting}
    neighbours = collections.defaultdict(set)
    failed_pings = []
    for source, report in summary.reports.items():
        for target, answered in report.reaches.items():
            if target not in nodes:
                continue
            if answered:
                neighbours[source].add(target)
                neighbours[target].add(source)
            else:
                failed_pings.append((source, target))

    components: list[set[str]] = []
    for node_id in nodes:
        if node_id in summary.reports and not any(node_id in found for found in components):
            components.append(_component(node_id, neighbours))
    largest = max(components, key=len, default=set())

    # gloo connects every pair of ranks directly, so a path through a third node does not help. Drop
    # the node with the most failed pings until none is left. In a tie drop the one that did not
    # answer, as it may have been frozen for a moment, or else the newest.
    while failed_inside := [ping for ping in failed_pings if largest.issuperset(ping)]:
        counts = collections.Counter(node_id for ping in failed_inside for node_id in ping)
        silences = collections.Counter(target for _, target in failed_inside)
        largest.remove(max(reversed(nodes), key=lambda node: (counts[node], silences[node])))
    return {nodes[node_id] for node_id in largest}


def _component(start: str, neighbours: Mapping[str, set[str]]) -> set[str]:
    """All nodes to which there is a path from `start`."""
    found = {start}
    frontier = [start]
    while frontier:
        new = neighbours[frontier.pop()] - found
        found |= new
        frontier += new
    return found


def _blame_missing_nodes(
    summary: RoundSummary, survivors: Sequence[Node], plan: RestartPlan
) -> None:
    """Blame each member that was lost or cut off, and each waiting node that missed a ping."""
    first_rank = 0
    for node in summary.members:
        if node not in survivors and node.id not in summary.without_folder:
            how = "cut off" if node.id in summary.reports else "lost"
            cause = f"was {how} with node {node.name}"
            if any(node.id in report.small_packets_only for report in summary.reports.values()):
                cause += ": small packets get through, but large ones do not"
            plan.blamed.append(node.id)
            plan.events.append(
                {"event": "failure", "rank": first_rank, "node": node.name, "cause": cause}
            )
        first_rank += node.nproc
    trusted = [summary.reports[node.id] for node in survivors]
    for node in summary.waiting:
        if any(report.reaches.get(node.id) is False for report in trusted):
            plan.blamed.append(node.id)


def _blame_suspect(reports: Mapping[str, NodeReport], plan: RestartPlan) -> bool:
    """Blame the most likely of the nodes' suspects, unless something else explains its symptom.

    Returns whether the ranks were stuck, and nothing shows on which node the cause is.
    """
    suspects = _prime_suspects(reports)
    if not suspects:
        return False
    node_id = min(suspects, key=lambda node_id: suspects[node_id].key)
    key, event = suspects[node_id]
    symptom = key[0]

    if symptom != Symptom.FAILED and (plan.events or not plan.failed):
        return False  # the ranks were waiting for a node that is gone, or were about to halt
    nothing_stalled = not any(report.stalled for report in reports.values())
    if symptom > Symptom.FROZEN and event["event"] == "hang" and nothing_stalled:
        return False  # no rank hung: the group ended only because of a few missed pings
    plan.events.insert(0, event)

    is_tie = sum(other.key == key for other in suspects.values()) > 1
    if symptom == Symptom.WAITING or (symptom == Symptom.NOT_WAITING and is_tie):
        return len(reports) > 1

    # An error that every node raises comes from the code or the data, and not from this node.
    same_cause = [other for other in suspects.values() if other.event["cause"] == event["cause"]]
    raised_by_all = bool(event.get("raised")) and len(same_cause) == len(reports) > 1
    is_excused = raised_by_all or plan.outage
    if not is_excused and node_id not in plan.blamed:
        plan.blamed.append(node_id)
    return False


def _prime_suspects(reports: Mapping[str, NodeReport]) -> dict[str, Suspect]:
    """The most likely suspect of each node, by the node's id.

    One silent rank stands out. Several count as waiting, since a rank that waits for its GPU can
    hold the GIL. They still come before the ranks that are known to wait.
    """
    symptoms = [suspect.key[0] for report in reports.values() for suspect in report.suspects]
    several_are_silent = symptoms.count(Symptom.UNRESPONSIVE) > 1

    def judged(suspect: Suspect) -> Suspect:
        if several_are_silent and suspect.key[0] == Symptom.UNRESPONSIVE:
            return Suspect([Symptom.WAITING, -1, *suspect.key[1:]], suspect.event)
        return suspect

    return {
        node_id: min(map(judged, report.suspects), key=lambda suspect: suspect.key)
        for node_id, report in reports.items()
        if report.suspects
    }

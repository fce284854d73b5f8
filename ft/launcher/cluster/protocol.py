"""What a launcher does next, given its state, the time, and what it sees of the other launchers.

All launchers follow the same sequence of rounds in their store; `rounds` lists the keys. In each
round, a launcher is either a member of the group, or waits outside it for a later round:

    look_for_group, until it returns one  ->  the ranks train, and `monitor` watches the other nodes
    ->  end_group, hand_in_report  ->  look_for_plan, until it returns one  ->  the next round

No method waits, sleeps or starts a thread, and each acts only through the `World`. A method may
raise OSError while the store is out of reach. The caller then tries again.
"""

import math
import random
from enum import Enum, auto
from typing import Any

from ft.base.errors import Exit
from ft.launcher.attribution import NodeReport, RestartPlan
from ft.launcher.cluster.agreement import Agreement
from ft.launcher.cluster.failure_budget import FailureBudget
from ft.launcher.cluster.meeting import Meeting
from ft.launcher.cluster.node_monitor import NodeMonitor, StorePoll
from ft.launcher.cluster.pings import Answer, neighbours
from ft.launcher.cluster.rounds import Round
from ft.launcher.cluster.world import World
from ft.launcher.config import LaunchConfig
from ft.launcher.coordinator import FormedGroup, LaunchEnded
from ft.launcher.node import Node
from ft.records.generations import Superseded

# A group counts as dead if it has sent no heartbeat for this long, and answers no ping.
HEARTBEAT_TIMEOUT_S = 6.0
JOIN_TIMEOUT_S = 10.0  # the time that a round gets to form, beyond its last call
_OPEN_TIMEOUT_S = 5.0  # for the first of the chosen nodes to open the round
_COUNT_ARRIVALS_EVERY_S = 0.25  # the last node to come counts at once
_QUIET_S = 60.0  # a node that waits quietly reads all of the round again after this long
_PINGS_PER_WAITING_NODE = 3  # about this many members ping each waiting node when a group ends
# One group can be superseded once, by the late claim of a rank that was frozen. More takeovers
# than this in an hour mean that there is a second group.
MOST_TAKEOVERS = 2


class Waiting(Enum):
    """Why a launcher is in no group yet."""

    FOR_NODES = auto()  # the round has no members yet
    ROUND_GIVEN_UP = auto()  # it got none in time, so the next round is open to all nodes
    OUTSIDE = auto()  # a group runs without this node
    QUIETLY = auto()  # the same, and that group is well, so there is nothing to do


class Protocol:
    """One launcher's side of the protocol.

    Attributes:
        round: The latest round that this launcher knows of.
        waiting_reason: The last reason that it logged for waiting, or "" if it has joined since.
        members: The nodes of the last group of which it was a member.
        save_only: Whether that group only saves the newest snapshot, and then stops.
        monitor: Watches the other nodes of that group.
        failures: How often this node may still fail before it is left out.
    """

    def __init__(self, me: Node, config: LaunchConfig, world: World) -> None:
        self.me = me
        self.waiting_reason = ""
        self.members: list[Node] = []
        self.save_only = False
        self.monitor: NodeMonitor | None = None
        self.failures = FailureBudget(config.max_node_failures, world.now)
        self._config = config
        self._world = world
        self._min_nodes, self._max_nodes = config.node_range()
        self._takeovers = FailureBudget(MOST_TAKEOVERS, world.now)
        self._has_caught_up = False  # we have read through the rounds from before we started
        self._heartbeat_nonce = ""  # the last that we saw
        self._heartbeat_seen_at = world.now()
        self._may_be_quiet_at = -math.inf
        self._go_to_round(0, RestartPlan())

    # Going from round to round

    def _go_to_round(
        self, number: int, plan_before: RestartPlan, invited_only: bool = False
    ) -> None:
        self.round = Round(self._world, number, plan_before, invited_only)
        self._gives_up_at = self.round.began + self._config.last_call + JOIN_TIMEOUT_S
        self._meeting: Meeting | None = None  # set once we have come to this round
        self._next_count = -math.inf
        self._quiet: _QuietWait | None = None
        self._agreement: Agreement | None = None  # set once this round's group has ended

    def _catch_up(self) -> None:
        """Go on to the latest round.

        A round that ended the job ends this launcher too, unless it was over before we started.
        """
        if not self._has_caught_up and self.round.number == 0:
            self._skip_old_rounds()
        while True:
            number = self.round.number
            plan_before = self.round.plan_before
            if plan := self.round.plan():
                self._follow(plan)
                if plan.status is not None and self._has_caught_up:
                    raise LaunchEnded(plan)
            elif self.round.members() == []:  # it was given up, so the next is open to all nodes
                next_plan = RestartPlan() if plan_before.save_only else plan_before
                self._go_to_round(number + 1, next_plan)
                if plan_before.save_only and self._has_caught_up:
                    raise LaunchEnded.stopped("the nodes could not meet for a last save")
            elif (live_round := self.round.last_heartbeat().round_number) > number:
                # The store was restarted, and has lost the rounds in between.
                self._go_to_round(live_round, RestartPlan())
            else:
                self._has_caught_up = True
                return

    def _skip_old_rounds(self) -> None:
        """Begin with the last round that has a plan, since a long job has had thousands."""
        for number in reversed(range(self.round.last_heartbeat().round_number)):
            if Round(self._world, number, RestartPlan()).plan():
                self._go_to_round(number, RestartPlan())
                return

    def _follow(self, plan: RestartPlan) -> None:
        """Go on to the round that follows from the current round's plan."""
        if self.me.id in plan.blamed:
            self.failures.spend()
        # The rounds from before we started may be of any age.
        if self._has_caught_up and any(map(_is_takeover, plan.events)):
            self._takeovers.spend()
        invited_only = plan.save_only or len(plan.invited) >= self._min_nodes
        self._go_to_round(self.round.number + 1, plan, invited_only)

    # Forming a group

    def look_for_group(self, leaving: bool) -> FormedGroup | Waiting:
        """Do the next thing on the way into a group. Raises `LaunchEnded` if the job has ended.

        Args:
            leaving: Whether this node has been asked to stop.
        """
        if self._stays_quiet():
            return Waiting.QUIETLY
        self._catch_up()
        members = self.round.members()
        if members is None:
            if self._world.now() > self._gives_up_at:
                self.round.give_up()  # the first of the chosen nodes has died, or too few have come
                return Waiting.ROUND_GIVEN_UP
            self._help_to_form(leaving)
            members = self.round.members()
        if not members:
            return Waiting.FOR_NODES
        if self.me in members and (port := self.round.port()):
            return self._become_member(members, port)
        self._wait_outside(members)
        return Waiting.QUIETLY if self._quiet else Waiting.OUTSIDE

    def is_invited(self) -> bool:
        """Whether the last plan counts on this node, which may have the only copy of a snapshot."""
        return self.me in self.round.plan_before.invited

    def depart(self) -> None:
        """Tell the nodes that wait for more not to count on this one."""
        if self._meeting:
            self.round.depart(self.me)

    def _help_to_form(self, leaving: bool) -> None:
        plan_before = self.round.plan_before
        if self.is_invited():
            self.round.send_heartbeat()
        if leaving and len(plan_before.invited) < self._min_nodes and not plan_before.save_only:
            # We cannot wait for more nodes. Those that are here form a group only to save.
            self.round.propose_plan(RestartPlan(plan_before.invited, save_only=True))
            self._announce_end()  # in case this round has formed just now
        elif self._meeting or self._may_join():
            self._meet()

    def _may_join(self) -> bool:
        invited = self.round.plan_before.invited
        if self.round.invited_only:
            return self.is_invited()
        if self.is_invited():
            if len(invited) < self._min_nodes:
                self._log_waiting("too few")
            return True
        # A node that is cut off from the invited ones stays out, unless they are dead.
        return not invited or any(self._ping(invited)) or self._heartbeat_has_stopped()

    def _meet(self) -> None:
        """Come to the current round, choose its members when it is time, and open it."""
        round_ = self.round
        if not self._meeting:
            round_.arrive(self.me)
            invited = round_.plan_before.invited
            sizes = self._config.node_range()
            self._meeting = Meeting(invited, round_.invited_only, *sizes, self._config.last_call)
        if (now := self._world.now()) >= self._next_count:
            self._next_count = now + _COUNT_ARRIVALS_EVERY_S
            if members := self._meeting.members(round_.arrived(), now):
                round_.choose(members)
                self._next_count = math.inf
        if chosen := round_.chosen():
            self._gives_up_at = min(self._gives_up_at, now + _OPEN_TIMEOUT_S)
            if chosen[0] == self.me:
                round_.open(chosen, self._world.serve_workers())

    def _become_member(self, members: list[Node], port: int) -> FormedGroup:
        if self.me == members[0] and len({node.name for node in members}) < len(members):
            message = "some nodes have the same name; set launch.node to tell them apart"
            self._world.log_event("warning", message=message)
        self.members = members
        self.waiting_reason = ""
        self.save_only = self.round.plan_before.save_only
        sizes = self._config.node_range()
        self.monitor = NodeMonitor(self._world, self.round, members, self.me, sizes, self.failures)
        env = {"MASTER_ADDR": members[0].addr, "MASTER_PORT": str(port)}
        return FormedGroup(members, env | {"TORCHELASTIC_USE_AGENT_STORE": "True"})

    # Waiting outside a group

    def _wait_outside(self, members: list[Node]) -> None:
        """Ask to join the group that runs without us, or end its round if all members are dead."""
        if self._agreement:
            self._agreement.look_for_plan()  # `_catch_up` follows the plan, once there is one
            return
        if self.me in members:
            self._announce_end()  # the others count on us, but the store has lost their port
        unfit = self.failures.is_unfit()
        has_asked = self.round.waiting_nodes().get(self.me) == unfit  # ask again if that changed
        if has_asked and not self._heartbeat_has_stopped():
            if self._world.now() > self._may_be_quiet_at:
                member = random.Random(self.me.id).choice(members)
                self._quiet = _QuietWait(member, self._world)
            return
        answers = self._ping(members)
        is_spare = len(members) == self._max_nodes
        if not any(answers) and self._heartbeat_has_stopped():
            self._announce_end()
            self._agreement = Agreement(self._world, self.round, members, self.me, self._config)
        # A spare need not reach all: it may be about to replace the one that it cannot reach.
        elif not (any(answers) if is_spare else all(answers)):
            self._log_waiting("cut off")
        elif not has_asked:
            self.round.add_waiting_node(self.me, unfit)
            self._world.pings.wake(members)
            if unfit or self.round.is_left_out(self.me):
                self._log_waiting("unfit")
            else:
                self._log_waiting("spare" if is_spare else "joining")

    def _stays_quiet(self) -> bool:
        """While the group is well, ping one member, and make few calls on the store."""
        quiet, self._quiet = self._quiet, None
        if not quiet:
            return False
        if self._world.pings.ping(quiet.member):
            quiet.answered_at = self._world.now()
            has_news = quiet.poll.is_due() and (
                self.round.has_ended() or not self.round.has_own_request()
            )
            if not has_news and self._world.now() < quiet.until:
                self._quiet = quiet
                return True
        else:
            # Each ping to a silent node takes long, and the next group must not wait for that.
            self._may_be_quiet_at = self._world.now() + 2 * HEARTBEAT_TIMEOUT_S
        if quiet.answered_at is not None:  # the group was alive until then
            self._heartbeat_nonce = self.round.last_heartbeat().nonce
            self._heartbeat_seen_at = quiet.answered_at
        return False

    def _heartbeat_has_stopped(self) -> bool:
        nonce = self.round.last_heartbeat().nonce
        if nonce != self._heartbeat_nonce:
            self._heartbeat_nonce = nonce
            self._heartbeat_seen_at = self._world.now()
        silent_since = max(self._heartbeat_seen_at, self.round.began)
        return self._world.now() - silent_since > HEARTBEAT_TIMEOUT_S

    def _log_waiting(self, reason: str) -> None:
        if reason != self.waiting_reason:
            self.waiting_reason = reason
            self._world.log_event("waiting", node=self.me.name, reason=reason)

    def _ping(self, nodes: list[Node]) -> list[bool]:
        """Ping our neighbours among `nodes`."""
        return list(self._world.pings.ping_all(neighbours(nodes, self.me)).values())

    # After this node's group has ended

    def end_group(self) -> set[Node]:
        """Ask all members for their reports. Returns the nodes to ping for this one's report."""
        self._announce_end()
        self.round.promise_report(self.me)
        self._agreement = Agreement(self._world, self.round, self.members, self.me, self._config)
        # The members divide the waiting nodes among themselves.
        shares = math.ceil(len(self.members) / _PINGS_PER_WAITING_NODE)
        own_share = list(self.round.waiting_nodes())[self.members.index(self.me) % shares :: shares]
        return {*neighbours(self.members, self.me), *own_share}

    def hand_in_report(self, report: NodeReport, answers: dict[str, Answer]) -> None:
        """Post what the workers have shown, with the answers to the pings of `end_group`."""
        report.failures_left = self.failures.left()
        report.reaches = {node: answer == Answer.FULL for node, answer in answers.items()}
        report.small_packets_only = [
            node for node, answer in answers.items() if answer == Answer.SMALL_PACKETS_ONLY
        ]
        was_taken_over = any(_is_takeover(suspect.event) for suspect in report.suspects)
        if was_taken_over and self._takeovers.left() <= 0:
            report.status = Exit.BAD_INPUT
            report.refusal = (
                "two groups of nodes are training in this run.dir, and keep taking it from each "
                "other. This one stops. Give each job its own run.dir, and give the nodes of one "
                "job a launch.endpoint that is the same server for all of them"
            )
        self.round.write_report(self.me, report)

    def look_for_plan(self) -> RestartPlan | None:
        """Return the round's plan if there is one by now, and go on to the next round."""
        assert self._agreement
        if plan := self._agreement.look_for_plan():
            self._follow(plan)
        return plan

    def _announce_end(self) -> None:
        """End the round, and wake the other nodes so that they see it."""
        is_first = self.round.announce_end()
        if not self._world.store_is_in_folder:
            return  # they poll a TCP store often enough
        members = self.round.members() or []
        if is_first:
            self._world.pings.wake({*members, *self.round.waiting_nodes()} - {self.me})
        else:  # the first may be on the other side of a split
            self._world.pings.wake(neighbours(members, self.me))


class _QuietWait:
    """The state of a node that waits outside a group, and pings one `member` of it."""

    def __init__(self, member: Node, world: World) -> None:
        self.member = member
        self.poll = StorePoll(world)
        self.until = world.now() + _QUIET_S
        self.answered_at: float | None = None


def _is_takeover(event: dict[str, Any]) -> bool:
    """Whether a rank has failed because another group has claimed the run."""
    return event.get("raised") == Superseded.__name__

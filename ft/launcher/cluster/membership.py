"""The `Coordinator` of a job on several nodes: it takes this launcher from one round to the next.

All launchers follow the same sequence of rounds in their store; `rounds` lists the keys. In each
round, a launcher is either a member of the group, or waits outside it for a later round.
"""

import contextlib
import functools
import math
import random
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from ft.base.errors import Exit
from ft.launcher.attribution import NodeReport, RestartPlan, Symptom
from ft.launcher.cluster import agreement, election, network
from ft.launcher.cluster.failure_budget import FailureBudget
from ft.launcher.cluster.folder_store import FolderStore
from ft.launcher.cluster.meeting import Meeting
from ft.launcher.cluster.node_monitor import NodeMonitor, StorePoll
from ft.launcher.cluster.pings import Answer, Pings, neighbours
from ft.launcher.cluster.rounds import Round
from ft.launcher.cluster.signing import Signer
from ft.launcher.cluster.store import Store
from ft.launcher.cluster.tcp_store import TcpStore, in_background
from ft.launcher.config import LaunchConfig
from ft.launcher.coordinator import FormedGroup, LaunchEnded, Wait
from ft.launcher.node import Node
from ft.launcher.outage import with_advice
from ft.records import polling
from ft.records.generations import Superseded
from ft.records.run_dir import RunDir

# A group counts as dead if it has sent no heartbeat for this long, and answers no ping.
HEARTBEAT_TIMEOUT_S = 6.0
_OUTSIDE_POLL_S = 0.2
_STAND_BY_S = 60.0  # a waiting node reads all of the round again after this long
# One group can be superseded once, by the late claim of a rank that was frozen. More takeovers
# than this in an hour mean that there is a second group.
_MOST_TAKEOVERS = 2
JOIN_TIMEOUT_S = 10.0  # the time that a round gets to form, beyond its last call
_OPEN_TIMEOUT_S = 5.0  # for the first of the chosen nodes to open the round
_COUNT_ARRIVALS_EVERY_S = 0.25  # the last node to come counts at once
_PINGS_PER_WAITING_NODE = 3  # about this many members ping each waiting node when a group ends


class Cluster:
    """Forms groups with the other launchers. `Coordinator` describes the public methods.

    Args:
        config: The number of nodes, and where they meet.
        run: The run folder. This launcher must have taken part in its `election`.
        nproc: The number of ranks on this node.
        addr: The address at which the other nodes reach this one.
    """

    poll_s = 0.1  # often, because the other nodes wait for our report once the group has ended

    def __init__(self, config: LaunchConfig, run: RunDir, nproc: int, addr: str) -> None:
        self._config = config
        self._run = run
        self._min_nodes, self._max_nodes = config.node_range()
        self._failures = FailureBudget(config.max_node_failures)
        self._takeovers = FailureBudget(_MOST_TAKEOVERS)
        signer = Signer(run.path)
        self._pings = Pings(addr, signer)
        name = config.node or socket.gethostname()
        self.me = Node(self._pings.id, name, addr, self._pings.port, nproc)

        launch_id = election.launch_id(run)
        self._endpoint_server: dist.Store | None = None
        if config.endpoint:
            self._store = Store(TcpStore(config.endpoint, launch_id), signer, launch_id)
            self._try_to_serve(config.endpoint)
        else:
            self._store = Store(FolderStore(run.path / "rendezvous" / launch_id), signer, launch_id)
        self._store_error = ""  # why the store is out of reach, while it is

        self._round = Round(self._store, 0, RestartPlan(), invited_only=False)
        self._meeting: Meeting | None = None  # set once we have come to this round
        self._next_count = 0.0
        self._gives_up_at = self._round.began + config.last_call + JOIN_TIMEOUT_S
        self._has_caught_up = False  # we have read through the rounds from before we started
        self._waiting_reason = ""  # the last that we logged
        self._heartbeat_nonce = ""  # the last that we saw
        self._heartbeat_seen_at = time.monotonic()
        self._may_stand_by_at = 0.0

        # About the last group of which this node was a member.
        self.save_only = False
        self._members: list[Node] = []
        self._workers_store: dist.TCPStore | None = None
        self._monitor: NodeMonitor | None = None

    def _try_to_serve(self, endpoint: str) -> None:
        """Serve the store, if its address is one of this node's and nobody serves it yet."""
        try:
            self._endpoint_server = network.serve_store(*network.split_endpoint(endpoint))
        except OSError:
            return
        self._run.warn(
            f"node {self.me.name} serves launch.endpoint={endpoint}, so the job cannot "
            "recover without it. `ftgpt store` serves one apart from the nodes"
        )

    def close(self) -> None:
        polling.wake_up(self._run)
        if self._monitor:
            self._monitor.close()
        self._workers_store = None
        self._pings.close()
        if self._endpoint_server:
            time.sleep(1)  # so that the other nodes can still read how the job ended
        self._store.backend.close()
        self._endpoint_server = None

    # Forming a group.

    def is_spare(self) -> bool:
        return self._waiting_reason == "spare"

    def form_group(self, wait: Wait) -> FormedGroup:
        deadline = time.monotonic() + self._config.timeout
        leaving = False
        election.check_still_current(self._run)
        while time.monotonic() < deadline:
            with self._tolerating_store_errors():
                self._catch_up()
                members = self._round.members()
                if members is None:
                    self._help_to_form(leaving)
                    members = self._round.members()
                if members and self.me in members and (port := self._round.port()):
                    return self._become_member(members, port)
                if members:
                    self._wait_outside(members, wait)
                    # A spare may wait for as long as there is a group.
                    deadline = time.monotonic() + self._config.timeout
            leaving = wait()
            # An invited node may have the only copy of a snapshot, so it joins before it leaves.
            if leaving and self.me not in self._round.plan_before.invited:
                self._depart()
                raise LaunchEnded.stopped()
        self._depart()
        too_few = f"too few nodes for launch.nnodes={self._config.nnodes}"
        raise self._timed_out(self._store_error or too_few)

    def _help_to_form(self, leaving: bool) -> None:
        """Do the next thing for a round that has no members yet. This does not block."""
        round_ = self._round
        invited = round_.plan_before.invited
        if self.me in invited:
            round_.send_heartbeat()
        if leaving and len(invited) < self._min_nodes and not round_.plan_before.save_only:
            # We cannot wait for more nodes. Those that are here form a group only to save.
            round_.propose_plan(RestartPlan(invited, save_only=True))
            self._announce_end()  # in case this round has formed just now
        elif time.monotonic() > self._gives_up_at:
            round_.give_up()  # the first of the chosen nodes has died, or too few have come
            election.check_still_current(self._run)
            if not self._members:
                election.check_nobody_was_refused(self._run)
        elif self._meeting or self._may_join():
            self._meet()

    def _meet(self) -> None:
        """Come to the current round, choose its members when it is time, and open it."""
        round_ = self._round
        if not self._meeting:
            round_.arrive(self.me)
            invited = round_.plan_before.invited
            sizes = self._config.node_range()
            self._meeting = Meeting(invited, round_.invited_only, *sizes, self._config.last_call)
            self._next_count = 0.0
        if (now := time.monotonic()) >= self._next_count:
            self._next_count = now + _COUNT_ARRIVALS_EVERY_S
            if members := self._meeting.members(round_.arrived(), now):
                round_.choose(members)
                self._next_count = math.inf
        if chosen := round_.chosen():
            self._gives_up_at = min(self._gives_up_at, now + _OPEN_TIMEOUT_S)
            if chosen[0] == self.me:
                # It serves for as long as we keep this reference.
                self._workers_store = network.serve_store(self.me.addr)
                round_.open(chosen, self._workers_store.port)

    def _depart(self) -> None:
        """Tell the nodes that wait for more not to count on this one."""
        with contextlib.suppress(OSError):
            if self._meeting:
                self._round.depart(self.me)

    def _may_join(self) -> bool:
        """Whether this node may come to the current round."""
        invited = self._round.plan_before.invited
        if self._round.invited_only:
            return self.me in invited
        if self.me in invited:
            if len(invited) < self._min_nodes:
                self._log_waiting("too few")
            return True
        # A node that is cut off from the invited ones stays out, unless they are dead.
        return not invited or any(self._ping(invited).values()) or self._heartbeat_has_stopped()

    def _become_member(self, members: list[Node], port: int) -> FormedGroup:
        if self.me != members[0]:
            self._workers_store = None
        names = {node.name for node in members}
        if self.me == members[0] and len(names) < len(members):
            self._run.warn("some nodes have the same name; set launch.node to tell them apart")
        self._members = members
        self._pings.lacks_folder = False
        self._waiting_reason = ""
        self.save_only = self._round.plan_before.save_only
        node_range = self._config.node_range()
        self._monitor = NodeMonitor(
            self._round, members, self.me, node_range, self._failures, self._pings
        )
        polling.calm_down(self._run)
        env = {"MASTER_ADDR": members[0].addr, "MASTER_PORT": str(port)}
        return FormedGroup(members, env | {"TORCHELASTIC_USE_AGENT_STORE": "True"})

    def _wait_outside(self, members: list[Node], wait: Wait) -> None:
        """Ask to join the group that runs without us, or end its round if all members are dead."""
        if self.me in members:
            self._announce_end()  # the others count on us, but the store has lost their port
        time.sleep(_OUTSIDE_POLL_S)
        unfit = self._failures.is_unfit()
        has_asked = self._round.waiting_nodes().get(self.me) == unfit  # ask again if that changed
        if has_asked and not self._heartbeat_has_stopped():
            if time.monotonic() > self._may_stand_by_at:
                self._stand_by(members, wait)
            return
        answers = self._ping(members).values()
        is_spare = len(members) == self._max_nodes
        if not any(answers) and self._heartbeat_has_stopped():
            self._announce_end()
            self._agree_on_plan(members, wait, ended_at=time.monotonic())
        # A spare need not reach all: it may be about to replace the one that it cannot reach.
        elif not (any(answers) if is_spare else all(answers)):
            self._log_waiting("cut off")
        elif not has_asked:
            self._round.add_waiting_node(self.me, unfit)
            self._pings.wake(members)
            if unfit or self._round.plan_before.search.is_left_out(
                self.me.id, self._round.job_time()
            ):
                self._log_waiting("unfit")
            else:
                self._log_waiting("spare" if is_spare else "joining")

    def _stand_by(self, members: list[Node], wait: Wait) -> None:
        """Wait while the group is well, with few calls on the store. We ping a member instead."""
        member = random.Random(self.me.id).choice(members)
        poll = StorePoll(self._round, self._pings)
        until = time.monotonic() + _STAND_BY_S
        answered_at = None
        while self._pings.ping(member):
            answered_at = time.monotonic()
            if poll.is_due() and (self._round.has_ended() or not self._round.has_own_request()):
                break
            polling.calm_down(self._run)
            if wait() or time.monotonic() > until:
                return
            time.sleep(_OUTSIDE_POLL_S)
        else:
            # Each ping to a silent node takes long, and the next group must not wait for that.
            self._may_stand_by_at = time.monotonic() + 2 * HEARTBEAT_TIMEOUT_S
        polling.wake_up(self._run)
        if answered_at:  # we have not followed the heartbeat, but the group was alive until then
            self._heartbeat_nonce = self._round.last_heartbeat().nonce
            self._heartbeat_seen_at = answered_at

    def _heartbeat_has_stopped(self) -> bool:
        nonce = self._round.last_heartbeat().nonce
        if nonce != self._heartbeat_nonce:
            self._heartbeat_nonce = nonce
            self._heartbeat_seen_at = time.monotonic()
        silent_since = max(self._heartbeat_seen_at, self._round.began)
        return time.monotonic() - silent_since > HEARTBEAT_TIMEOUT_S

    def _log_waiting(self, reason: str) -> None:
        if reason != self._waiting_reason:
            self._waiting_reason = reason
            self._run.log_event("waiting", node=self.me.name, reason=reason)

    # While the group trains.

    def ended_elsewhere(self) -> bool:
        return self._monitor is not None and self._monitor.group_ended

    def wants_regroup(self) -> bool:
        return self._monitor is not None and self._monitor.wants_regroup

    def evict(self) -> None:
        self._failures.spend_all()

    # After the group has ended.

    def attribute_failure(self, make_report: Callable[[], NodeReport], wait: Wait) -> RestartPlan:
        assert self._monitor
        polling.wake_up(self._run)
        report = None
        deadline = time.monotonic() + self._config.timeout
        while time.monotonic() < deadline:  # this repeats only while the store is out of reach
            with self._tolerating_store_errors():
                self._announce_end()  # first, so that all nodes make their reports at once
                self._round.promise_report(self.me)
                ended_at = time.monotonic()
                nodes = neighbours(self._members, self.me)
                nodes.update(self._share_of_waiting_nodes())
                pings = in_background(functools.partial(self._pings.probe_all, nodes))
                report = report or make_report()
                self._complete(report, pings.result())
                self._round.write_report(self.me, report)
                plan = self._agree_on_plan(self._members, wait, ended_at)
                self._monitor.close()
                self._follow(plan)
                return plan
            leaving = wait()
            if leaving:
                report = make_report()
                if report.status == Exit.STOPPED:
                    # Our ranks have saved, so we need no plan. The others will find us gone.
                    raise LaunchEnded.stopped()
        # There will be no plan to log a failure on this node, so we log it ourselves.
        report = report or make_report()
        for key, event in report.suspects:
            if key[0] == Symptom.FAILED:
                self._run.log_event(**event)
        raise self._timed_out(self._store_error)

    def _announce_end(self) -> None:
        """End the round, and wake the other nodes so that they see it."""
        is_first = self._round.announce_end()
        if not self._round.is_in_folder:
            return  # they poll a TCP store often enough
        members = self._round.members() or []
        if is_first:
            self._pings.wake({*members, *self._round.waiting_nodes()} - {self.me})
        else:  # the first may be on the other side of a split
            self._pings.wake(neighbours(members, self.me))

    def _complete(self, report: NodeReport, answers: dict[str, Answer]) -> None:
        """Add what the launcher knows beyond its workers."""
        report.failures_left = self._failures.left()
        report.reaches = {node: answer == Answer.FULL for node, answer in answers.items()}
        report.small_packets_only = [
            node for node, answer in answers.items() if answer == Answer.SMALL_PACKETS_ONLY
        ]
        was_taken_over = any(_is_takeover(suspect.event) for suspect in report.suspects)
        if was_taken_over and self._takeovers.left() <= 0:
            report.status = Exit.BAD_INPUT
            report.refusal = (
                f"two groups of nodes are training in {self._run.path}, and keep taking it from "
                "each other. This one stops. Give each job its own run.dir, and give the nodes of "
                "one job a launch.endpoint that is the same server for all of them"
            )

    def _share_of_waiting_nodes(self) -> list[Node]:
        """The waiting nodes that this member pings. The members divide them among themselves."""
        shares = math.ceil(len(self._members) / _PINGS_PER_WAITING_NODE)
        own_share = self._members.index(self.me) % shares
        return list(self._round.waiting_nodes())[own_share::shares]

    def _agree_on_plan(self, members: list[Node], wait: Wait, ended_at: float) -> RestartPlan:
        return agreement.agree_on_plan(
            self._round, members, self.me, self._config, self._run, wait, ended_at, self._pings
        )

    # Going from round to round.

    def _catch_up(self) -> None:
        """Go on to the latest round.

        A round that ended the job ends this launcher too, unless it was over before we started.
        """
        while True:
            number = self._round.number
            plan_before = self._round.plan_before
            if plan := self._round.plan():
                self._follow(plan)
                if plan.status is not None and self._has_caught_up:
                    raise LaunchEnded(plan)
            elif self._round.members() == []:  # it was given up, so the next is open to all nodes
                self._go_to_round(
                    number + 1, RestartPlan() if plan_before.save_only else plan_before
                )
                if plan_before.save_only and self._has_caught_up:
                    raise LaunchEnded.stopped("the nodes could not meet for a last save")
            elif (live_round := self._round.last_heartbeat().round_number) > number:
                # The store was restarted, and has lost the rounds in between.
                self._go_to_round(live_round, RestartPlan())
            else:
                self._has_caught_up = True
                return

    def _follow(self, plan: RestartPlan) -> None:
        """Go on to the round that follows from the current round's plan."""
        if self.me.id in plan.blamed:
            self._failures.spend()
        # The rounds from before we started may be of any age.
        if self._has_caught_up and any(map(_is_takeover, plan.events)):
            self._takeovers.spend()
        invited_only = plan.save_only or len(plan.invited) >= self._min_nodes
        self._go_to_round(self._round.number + 1, plan, invited_only)

    def _go_to_round(
        self, number: int, plan_before: RestartPlan, invited_only: bool = False
    ) -> None:
        self._round = Round(self._store, number, plan_before, invited_only)
        self._meeting = None
        self._gives_up_at = self._round.began + self._config.last_call + JOIN_TIMEOUT_S
        polling.wake_up(self._run)

    # Shared by the parts above.

    def _ping(self, members: list[Node]) -> dict[str, bool]:
        """Ping our neighbours among `members`."""
        return self._pings.ping_all(neighbours(members, self.me))

    @contextlib.contextmanager
    def _tolerating_store_errors(self) -> Iterator[None]:
        """Leave the block if the store is out of reach, and warn once for each outage."""
        try:
            yield
            self._store_error = ""
        except OSError as error:
            if not self._store_error:
                with contextlib.suppress(OSError):  # the log may be in the folder that has failed
                    self._run.warn(f"node {self.me.name} cannot reach the rendezvous: {error}")
            self._store_error = str(error)
            self._pings.lacks_folder = self._round.is_in_folder
            time.sleep(_OUTSIDE_POLL_S)

    def _timed_out(self, problem: str) -> LaunchEnded:
        return LaunchEnded.stopped(
            f"node {self.me.name} stops after {self._config.timeout:g} s: {with_advice(problem)}"
        )


def _is_takeover(event: dict[str, Any]) -> bool:
    """Whether a rank has failed because another group has claimed the run."""
    return event.get("raised") == Superseded.__name__

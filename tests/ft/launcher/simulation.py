"""Many launchers in one thread: the real `Protocol`, with a simulated clock, store and network.

Time passes in ticks, and each launcher that is neither dead nor busy acts once in each tick. A
launcher can also die, or be overtaken by the others, at any single call on the store.
"""

import json
import math
import random

from ft import Exit, LaunchConfig
from ft.launcher.attribution import NodeReport, Suspect, Symptom
from ft.launcher.cluster.pings import PING_TIMEOUT_S, Answer
from ft.launcher.cluster.protocol import Protocol
from ft.launcher.cluster.world import World
from ft.launcher.coordinator import FormedGroup, LaunchEnded
from ft.launcher.node import Node

TICK_S = 0.25


class Died(Exception):
    pass


class Job:
    """All launchers, and what they share. `groups` and `plans` are by round."""

    def __init__(self, nnodes, seed=0, in_folder=True):
        self.config = LaunchConfig(nnodes=nnodes, last_call=1)
        self.rng = random.Random(seed)
        self.in_folder = in_folder
        self.now = 0.0
        self.launchers = {}
        self.values = {}
        self.store_is_down = False
        self.groups, self.plans, self.events = {}, {}, []

    def start(self, count=1):
        new = [Launcher(self, f"n{len(self.launchers) + number:03}") for number in range(count)]
        self.launchers |= {launcher.me.id: launcher for launcher in new}
        return new

    def run(self, seconds, until=lambda: False):
        """Returns whether `until` came true."""
        end = self.now + seconds
        while self.now < end and not until():
            self.now += TICK_S
            for launcher in self.rng.sample(self.alive(), len(self.alive())):
                launcher.act()
        return until()

    def alive(self):
        return [launcher for launcher in self.launchers.values() if launcher.state != "dead"]

    def training(self):
        """The members of the one group that trains undisturbed, if there is such a group."""
        members = [launcher for launcher in self.alive() if launcher.state == "training"]
        ids = {launcher.me.id for launcher in members}
        is_whole = all({node.id for node in each.protocol.members} == ids for each in members)
        is_calm = not any(each.has_ended() for each in members)
        return members if is_whole and is_calm else []

    def settles_on(self, size, seconds=90):
        return self.run(seconds, lambda: len(self.training()) == size)

    def blamed(self):
        return {node_id for plan in self.plans.values() for node_id in plan.blamed}


class Launcher:
    """Does what `Cluster` and the agent do, and is its protocol's store and network too."""

    def __init__(self, job, name):
        self.job = job
        self.me = Node(name, name, "", 0, 1)
        self.state = "forming"
        self.side = 0  # of a split network
        self.frozen_until = self.busy_until = self.woken_at = -math.inf
        self.leaving = self.rank_failed = self.is_acting = False
        self.report_takes_s = 0
        self.at_store_call = {}  # what happens to it so many calls from now
        self.store_calls = 0
        self._offset = job.rng.uniform(-1e6, 1e6)  # no two clocks agree

        def log_event(event, **fields):
            job.events.append({"event": event, **fields})

        world = World(self.clock, self, job.in_folder, self, lambda: 1, log_event)
        self.protocol = Protocol(self.me, job.config, world)

    def clock(self):
        return self.job.now + self._offset

    def is_running(self):
        return self.state != "dead" and self.job.now >= self.frozen_until

    def has_ended(self):
        monitor = self.protocol.monitor
        return self.rank_failed or self.leaving or monitor.group_ended or monitor.wants_regroup

    def act(self):
        if self.is_running() and self.job.now >= self.busy_until and not self.is_acting:
            self.is_acting = True
            try:
                getattr(self, f"_{self.state}")()
            except (Died, LaunchEnded):
                self.state = "dead"
            except OSError:
                self.state = "ending" if self.state in ("reporting", "agreeing") else self.state
            self.is_acting = False

    def _forming(self):
        if self.leaving and not self.protocol.is_invited():
            self.protocol.depart()
            raise LaunchEnded.stopped()
        found = self.protocol.look_for_group(self.leaving)
        if isinstance(found, FormedGroup):
            number = self.protocol.round.number
            assert self.job.groups.setdefault(number, found.members) == found.members
            self.state, self.rank_failed = "training", False
            self._checks = {
                check: (0, every_s) for check, every_s in self.protocol.monitor.checks()
            }

    def _training(self):
        if self.has_ended() or self.protocol.save_only:
            self.state = "ending"
            return
        for check, (due, every_s) in self._checks.items():
            if self.job.now >= due:  # each has a thread, so a slow one delays only itself
                self._checks[check] = (self.job.now + every_s, every_s)
                check()
                self._checks[check] = (max(self.job.now, self.busy_until) + every_s, every_s)
                self.busy_until = -math.inf

    def _ending(self):
        self._answers = self.probe_all(self.protocol.end_group())
        self.busy_until = max(self.busy_until, self.job.now + self.report_takes_s)
        self.state = "reporting"

    def _reporting(self):
        report = NodeReport(leaving=self.leaving)
        if self.rank_failed:
            event = {"event": "failure", "node": self.me.name, "cause": "was killed"}
            report.suspects = [Suspect([Symptom.FAILED], event)]
        elif self.leaving or self.protocol.monitor.wants_regroup:
            report.status = Exit.STOPPED if self.leaving else Exit.REGROUP
        self.protocol.hand_in_report(report, self._answers)
        self.state = "agreeing"

    def _agreeing(self):
        number = self.protocol.round.number
        if plan := self.protocol.look_for_plan():
            assert self.job.plans.setdefault(number, plan) == plan
            self.state = "forming" if plan.status is None else "dead"

    # The store

    def _call(self):
        self.store_calls += 1
        if happening := self.at_store_call.pop(self.store_calls, None):
            happening()
        if self.job.store_is_down:
            raise OSError("the store is down")
        return self.job.values

    def read(self, key):
        return self._call().get(key)

    def write_once(self, key, value):
        stored = json.loads(json.dumps(value))
        is_first = key not in self._call()
        self.job.values.setdefault(key, stored)
        return is_first

    def overwrite(self, key, value):
        self._call()[key] = value

    def add(self, key, value):
        self._call().setdefault(key, []).append(json.loads(json.dumps(value)))

    def read_added(self, key):
        return list(self._call().get(key, []))

    # The network

    def _reaches(self, node):
        other = self.job.launchers[node.id]
        return other.is_running() and other.side == self.side

    def ping(self, node):
        if not self._reaches(node):
            self.busy_until = self.job.now + PING_TIMEOUT_S
        return self._reaches(node)

    def ping_all(self, nodes):
        return {node.id: self.ping(node) for node in nodes}

    def probe_all(self, nodes):
        return {node.id: Answer.FULL if self.ping(node) else Answer.NONE for node in nodes}

    def wake(self, nodes):
        for node in filter(self._reaches, nodes):
            self.job.launchers[node.id].woken_at = self.job.launchers[node.id].clock()

    def lacking_folder(self, nodes):
        return set()

    # Faults

    def die_in(self, calls):
        def die():
            raise Died

        self.at_store_call[self.store_calls + calls] = die

    def freeze_in(self, calls, seconds):
        """It stops in the middle of whatever it does, and the others go on."""

        def freeze():
            self.frozen_until = self.job.now + seconds
            self.job.run(seconds)

        self.at_store_call[self.store_calls + calls] = freeze

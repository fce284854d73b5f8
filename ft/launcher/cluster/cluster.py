"""The `Coordinator` of a job on several nodes: it runs the `Protocol` in the real world.

The protocol decides. This file adds the clock, the store, the sockets, the threads and the waiting.
"""

import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable, Iterator

import torch.distributed as dist

from ft.base.errors import Exit
from ft.launcher.attribution import NodeReport, RestartPlan, Symptom
from ft.launcher.cluster import election, network
from ft.launcher.cluster.folder_store import FolderStore
from ft.launcher.cluster.pings import Pings
from ft.launcher.cluster.protocol import Protocol, Waiting
from ft.launcher.cluster.signing import Signer
from ft.launcher.cluster.store import Backend, Store
from ft.launcher.cluster.tcp_store import TcpStore, in_background
from ft.launcher.cluster.world import World
from ft.launcher.config import LaunchConfig
from ft.launcher.coordinator import FormedGroup, LaunchEnded, Wait
from ft.launcher.node import Node
from ft.launcher.outage import with_advice
from ft.records import polling
from ft.records.run_dir import RunDir

_OUTSIDE_POLL_S = 0.2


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
        signer = Signer(run.path)
        self._pings = Pings(addr, signer)
        name = config.node or socket.gethostname()
        self.me = Node(self._pings.id, name, addr, self._pings.port, nproc)
        self.save_only = False
        # Each server serves for as long as we keep its reference.
        self._endpoint_server: dist.Store | None = None
        self._workers_server: dist.TCPStore | None = None
        self._group_is_over = threading.Event()
        self._store_error = ""  # why the store is out of reach, while it is

        launch_id = election.launch_id(run)
        self._backend: Backend
        if config.endpoint:
            self._backend = TcpStore(config.endpoint, launch_id)
            self._try_to_serve(config.endpoint)
        else:
            self._backend = FolderStore(run.path / "rendezvous" / launch_id)
        world = World(
            now=time.monotonic,
            store=Store(self._backend, signer, launch_id),
            store_is_in_folder=not config.endpoint,
            pings=self._pings,
            serve_workers=self._serve_workers,
            log_event=run.log_event,
        )
        self._protocol = Protocol(self.me, config, world)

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

    def _serve_workers(self) -> int:
        self._workers_server = network.serve_store(self.me.addr)
        return self._workers_server.port

    def close(self) -> None:
        polling.wake_up(self._run)
        self._group_is_over.set()
        self._workers_server = None
        self._pings.close()
        if self._endpoint_server:
            time.sleep(1)  # so that the other nodes can still read how the job ended
        self._backend.close()
        self._endpoint_server = None

    # Forming a group

    def is_spare(self) -> bool:
        return self._protocol.waiting_reason == "spare"

    def form_group(self, wait: Wait) -> FormedGroup:
        deadline = time.monotonic() + self._config.timeout
        leaving = False
        election.check_still_current(self._run)
        try:
            while time.monotonic() < deadline:
                with self._tolerating_store_errors():
                    found = self._protocol.look_for_group(leaving)
                    if isinstance(found, FormedGroup):
                        self._begin_to_watch(found)
                        return found
                    self._pause(found)
                    if found in (Waiting.OUTSIDE, Waiting.QUIETLY):
                        # A spare may wait for as long as there is a group.
                        deadline = time.monotonic() + self._config.timeout
                leaving = wait()
                if leaving and not self._protocol.is_invited():
                    is_outside = self._protocol.waiting_reason not in ("", "too few")
                    early = f"node {self.me.name} stops before a group has formed"
                    raise LaunchEnded.stopped("" if is_outside else early)
            too_few = f"too few nodes for launch.nnodes={self._config.nnodes}. Start more nodes"
            raise self._timed_out(self._store_error or too_few)
        except LaunchEnded:
            with contextlib.suppress(OSError):
                self._protocol.depart()
            raise

    def _pause(self, reason: Waiting) -> None:
        if reason == Waiting.QUIETLY:
            polling.calm_down(self._run)
        else:
            polling.wake_up(self._run)
        if reason == Waiting.ROUND_GIVEN_UP:  # the nodes that we wait for may never come
            election.check_still_current(self._run)
            if not self._protocol.members:
                election.check_nobody_was_refused(self._run)
        elif reason != Waiting.FOR_NODES:
            time.sleep(_OUTSIDE_POLL_S)

    # While the group trains

    def _begin_to_watch(self, group: FormedGroup) -> None:
        """Give each check a thread, so that a slow store or a silent node delays no other."""
        assert self._protocol.monitor
        if self.me != group.members[0]:
            self._workers_server = None
        self.save_only = self._protocol.save_only
        self._pings.lacks_folder = False
        self._group_is_over = is_over = threading.Event()

        def repeat(check: Callable[[], None], every_s: float) -> None:
            while not is_over.wait(every_s):
                with contextlib.suppress(OSError):  # training goes on while the store is down
                    check()

        for check_and_period in self._protocol.monitor.checks():
            threading.Thread(target=repeat, args=check_and_period, daemon=True).start()
        polling.calm_down(self._run)

    def ended_elsewhere(self) -> bool:
        return self._protocol.monitor is not None and self._protocol.monitor.group_ended

    def wants_regroup(self) -> bool:
        return self._protocol.monitor is not None and self._protocol.monitor.wants_regroup

    def evict(self) -> None:
        self._protocol.failures.spend_all()

    # After the group has ended

    def attribute_failure(self, make_report: Callable[[], NodeReport], wait: Wait) -> RestartPlan:
        polling.wake_up(self._run)
        report = None
        deadline = time.monotonic() + self._config.timeout
        while time.monotonic() < deadline:  # this repeats only while the store is out of reach
            with self._tolerating_store_errors():
                nodes = self._protocol.end_group()  # first, so that all nodes report at once
                answers = in_background(functools.partial(self._pings.probe_all, nodes))
                report = report or make_report()
                self._protocol.hand_in_report(report, answers.result())
                while (plan := self._protocol.look_for_plan()) is None:
                    wait()
                self._group_is_over.set()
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

    # Shared by the parts above

    @contextlib.contextmanager
    def _tolerating_store_errors(self) -> Iterator[None]:
        """Leave the block if the store is out of reach, and warn once for each outage."""
        try:
            yield
            self._store_error = ""
        except OSError as error:
            if not self._store_error:
                with contextlib.suppress(OSError):  # the log may be in the folder that has failed
                    self._run.warn(
                        f"node {self.me.name} cannot reach the launchers' store: {error}"
                    )
            self._store_error = str(error)
            self._pings.lacks_folder = not self._config.endpoint
            time.sleep(_OUTSIDE_POLL_S)

    def _timed_out(self, problem: str) -> LaunchEnded:
        return LaunchEnded.stopped(
            f"node {self.me.name} stops after {self._config.timeout:g} s: {with_advice(problem)}"
        )

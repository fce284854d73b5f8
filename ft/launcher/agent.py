"""The launcher: it starts this node's workers, watches them, and restarts them after a failure.

It is a torchelastic agent, with a rendezvous of our own. The restart loop is `_Agent._invoke_run`.
No other file uses the private methods of torchelastic's agent.
"""

import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from torch.distributed.elastic.agent.server import (
    RunResult,
    SimpleElasticAgent,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.events import Event, EventSource

from ft.base.errors import Exit
from ft.launcher.attribution import NodeReport, RestartPlan, Suspect
from ft.launcher.cluster import addresses
from ft.launcher.cluster.cluster import Cluster
from ft.launcher.config import LaunchConfig
from ft.launcher.coordinator import Coordinator, LaunchEnded
from ft.launcher.exit_status import NO_LAST_SAVE, exit_status
from ft.launcher.health import HealthCheck
from ft.launcher.last_resort import exit_if_stuck
from ft.launcher.local import child, fork_server, worker
from ft.launcher.local.single_node import SingleNode
from ft.launcher.local.standbys import Standbys
from ft.launcher.local.worker_process import WorkerTask
from ft.launcher.local.workers import LocalWorkers
from ft.launcher.outage import OutageWaiter
from ft.launcher.progress import LaunchProgress
from ft.launcher.stop import StopRequest
from ft.parallel.group import interface_variables
from ft.records import backlog, run_lock
from ft.records.run_dir import RunDir
from ft.watchdog.config import WatchdogConfig
from ft.watchdog.hang_dump import stack_file
from ft.watchdog.heartbeat import Order
from ft.watchdog.monitor import HeartbeatMonitor, Stall
from ft.watchdog.timeouts import Timeouts

_POLL_S = 0.1


def launch(
    config: LaunchConfig,
    nproc: int,
    run: RunDir,
    work: Callable[..., int],
    *args: Any,
    watchdog: WatchdogConfig,
    workload: str = "",
    deadline: float = math.inf,
    warm_up: Callable[[], None] | None = None,
) -> Exit:
    """Run `work(*args)` on `nproc` ranks, and restart them all whenever one fails or hangs.

    For several nodes, call this on each of them with the same run folder.

    Args:
        config: The number of nodes, how they meet, and how often to restart.
        nproc: The number of ranks on this node.
        run: The run folder. The caller holds its lock, and has joined any election in it.
        work: What each rank runs. It returns an `Exit`, and must be picklable.
        args: The arguments of `work`. They must be picklable too.
        watchdog: When a rank counts as hung or slow.
        workload: Identifies the settings. Timeouts learned under another workload are ignored.
        deadline: When this node asks to stop, in Unix seconds.
        warm_up: If given, standbys run this, and then wait to become workers. `ft.run` gives one.

    Returns:
        `Exit.FINISHED`, or `Exit.STOPPED` if the run can be resumed.

    Raises:
        InputError: A rank refused its input, or a step does not fit in memory.
        Stopped: The run folder could not be used for `config.timeout` seconds.
        Fatal: A rank gave up, or `config.max_restarts` restarts brought no progress.
    """
    addr, interface = addresses.address(config)
    spec = WorkerSpec(
        role="trainer",
        local_world_size=nproc,
        entrypoint=work,
        args=args,
        rdzv_handler=None,  # type: ignore[arg-type]  # `_Agent._rendezvous` needs none
        local_addr=addr,
    )
    try:
        with contextlib.ExitStack() as stack:
            coordinator: Coordinator
            if config.node_range()[1] == 1:
                coordinator = SingleNode(config, run, nproc)
            else:
                coordinator = Cluster(config, run, nproc, addr)
            stack.callback(coordinator.close)
            stop = stack.enter_context(contextlib.closing(StopRequest(deadline)))
            stack.enter_context(exit_if_stuck(deadline, config.grace))
            agent = _Agent(
                spec, config, run, coordinator, watchdog, workload, stop, interface, warm_up
            )
            stack.callback(agent.standbys.close)
            stack.callback(backlog.flush)
            agent.run()
    except LaunchEnded as ended:
        return exit_status(ended.plan, config, run)
    raise AssertionError("the restart loop ends only by raising LaunchEnded")


class _Agent(SimpleElasticAgent):
    """torchelastic's agent, with our own way of starting, watching and stopping workers."""

    # Set by `_start_workers`:
    _monitor: HeartbeatMonitor
    _has_revived_fork_server: bool  # only once for each group, as a new one may die again
    _started_to_save: bool  # whether the workers only save the newest snapshot, and then stop

    def __init__(
        self,
        spec: WorkerSpec,
        config: LaunchConfig,
        run: RunDir,
        coordinator: Coordinator,
        watchdog: WatchdogConfig,
        workload: str,
        stop: StopRequest,
        interface: str,
        warm_up: Callable[[], None] | None,
    ) -> None:
        super().__init__(spec)
        self._config = config
        self._run = run
        self._coordinator = coordinator
        self._evicts_stragglers = watchdog.evict
        self._timeouts = Timeouts(watchdog, run, workload)
        self._stop = stop
        self._outages = OutageWaiter(run, coordinator.me.name, config.timeout)
        self._outage: str | None = None  # the one during which the last group ended
        self._progress = LaunchProgress(run, config.max_restarts, self._outages.reset)
        self._health = HealthCheck(config, run, coordinator.me.name)
        self._env = interface_variables(interface)
        self._workers: LocalWorkers | None = None  # None between two groups
        self._stalls: list[Stall] = []  # what the heartbeat monitor found at its last look
        self._leaving_since: float | None = None
        assert callable(spec.entrypoint)
        self._task = WorkerTask(self._outages.check, spec.entrypoint, spec.args)
        node, nproc = coordinator.me.name, spec.local_world_size
        self.standbys = Standbys(run, node, nproc, warm_up, self._task, watchdog.first_timeout)

    def _invoke_run(self, role: str = "") -> NoReturn:
        """The restart loop. Any step of it may end the launch by raising `LaunchEnded`.

        torchelastic's `run` calls this, and kills the workers afterwards. Its own loop would not
        do: it never gives restarts back, and it kills the workers unsaved when a node joins.
        """
        group = self.get_worker_group()
        # Before we join a group, or the other nodes would wait for our imports.
        child.warm_up(lambda: self._wait(0))
        while True:
            self._health.wait_until_healthy(self._wait, lambda: self._progress.last_progress)
            self._rendezvous(group)
            self._start_workers(group)
            while self._monitor_workers(group).state == WorkerState.HEALTHY:
                pass
            plan = self._attribute_failure()
            if self._workers and (error := self._workers.lost_gpu()):
                raise LaunchEnded.stopped(f"node {self._coordinator.me.name} stops: a rank {error}")
            if plan.status is not None:
                raise LaunchEnded(plan)
            if self._is_leaving() and self._coordinator.me not in plan.invited:
                raise LaunchEnded.stopped()
            self._health.is_due |= self._coordinator.me.id in plan.blamed
            if plan.costs_a_restart:
                self._progress.spend_restart()
            self._stop_workers(group)

    # The steps of the loop, in order. Those that take a `worker_group` override torchelastic's.

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        """Form a group with the other nodes, and give this node's workers their ranks."""
        formed = None
        while not formed:
            self._outages.wait_for_folder(self._wait, self._outage)
            self._outage = None
            try:
                formed = self._coordinator.form_group(self._wait_for_group)
            except OSError as error:
                self._outage = self._outages.check.problem(error)
                if not self._outage:
                    raise
        me, members = self._coordinator.me, formed.members
        worker_group.group_rank = members.index(me)  # type: ignore[assignment]
        first_rank = sum(node.nproc for node in members[: members.index(me)])
        world_size = sum(node.nproc for node in members)
        worker_group.workers = [
            Worker(local_rank, first_rank + local_rank, world_size=world_size)
            for local_rank in range(me.nproc)
        ]
        self._env |= formed.env

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        """Start a process for each of this node's ranks. Returns their ids, by local rank."""
        spec = worker_group.spec
        environments = {
            member.global_rank: {
                "RANK": str(member.global_rank),
                "WORLD_SIZE": str(member.world_size),
                "LOCAL_RANK": str(member.local_rank),
                "LOCAL_WORLD_SIZE": str(spec.local_world_size),
                "GROUP_RANK": str(worker_group.group_rank),
                **self._env,
            }
            for member in worker_group.workers
        }
        self._started_to_save = self._is_leaving() or self._coordinator.save_only
        order = Order.STOP if self._started_to_save else Order.NONE
        standbys = self.standbys.hand_over()
        workers = LocalWorkers(
            self._run, environments, self._task, standbys, order, lambda: self._wait(0)
        )
        self._workers = workers
        self._has_revived_fork_server = False
        with contextlib.suppress(OSError):
            self._timeouts.read_events(worker_group.workers[0].world_size)
        self._monitor = HeartbeatMonitor(workers.heartbeats(), self._timeouts, workers.frozen)
        return {
            member.local_rank: workers.pid(member.global_rank) for member in worker_group.workers
        }

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        """Wait for a moment, pass orders on to the workers, and see whether the group has ended."""
        workers = self._workers
        assert workers
        self._wait(self._coordinator.poll_s)
        self._stalls = self._monitor.stalls()
        if worker_group.group_rank == 0:
            self._timeouts.log_if_changed()
        if self._evicts_stragglers and workers.has_straggler():
            self._coordinator.evict()
            self._health.is_due = True
        if self._is_leaving():
            workers.order(Order.STOP)
        elif self._coordinator.wants_regroup():
            workers.order(Order.REGROUP)
        if self._has_ended(workers) or self._stalls or self._is_slow_to_stop(workers):
            return RunResult(WorkerState.STOPPED)
        if not self._has_revived_fork_server:
            # Now, or its imports would come out of the next recovery, while the other nodes wait.
            with contextlib.suppress(OSError):
                self._has_revived_fork_server = fork_server.ensure_running()
        if self.standbys.is_due and workers.are_training():
            self.standbys.start(
                workers.leave_room_for_standbys(),
                workers.private_bytes(),
                gives_up=lambda: self._wait(0) or self._has_ended(workers),
            )
        self.standbys.watch()
        return RunResult(WorkerState.HEALTHY)

    def _attribute_failure(self) -> RestartPlan:
        """Agree with the other nodes on why the group ended, and on what happens next."""
        workers = self._workers
        assert workers
        if any(result.finished for result in workers.results()):
            return RestartPlan(status=Exit.FINISHED)
        if self._progress.has_finished(fresh=True):
            return RestartPlan(status=Exit.FINISHED)
        run_lock.look_for_stop_request(self._run)  # another node may have seen it first
        self._progress.record_step(workers.last_step())
        self.standbys.turn_off_if_suspected(workers.results())
        # Look now: with several nodes, the report may be made only when the folder is back.
        self._outage = self._outages.check.problem()
        plan = self._coordinator.attribute_failure(lambda: self._make_report(workers), self._wait)
        for event in plan.events:
            if event["event"] == "hang":
                with contextlib.suppress(OSError):
                    workers.save_hang_dumps(Path(event["log"]).parent)
        if plan.status == Exit.GAVE_UP and not plan.message:
            # If no rank was blamed, the best clue is an error that one got from a collective.
            plan.events = plan.events or workers.errors()
        return plan

    def _stop_workers(self, worker_group: WorkerGroup, *_: Any, **__: Any) -> None:
        self._shutdown()

    def _shutdown(self, *_: Any, **__: Any) -> None:
        if self._workers:
            self._workers.kill()
        self._workers = None

    # What the steps share.

    def _make_report(self, workers: LocalWorkers) -> NodeReport:
        """Describe how this node's workers ended, or which of them is most likely at fault."""
        report = NodeReport(out_of_restarts=self._progress.is_out_of_restarts())
        halted = self._halted(workers)
        if not halted:
            stalls = self._stalls or self._monitor.stalls()
            suspects = workers.find_suspects(stalls)
            # A worker's refusal can arrive after the others' errors. `find_suspects` has waited for
            # it, so look again.
            halted = [result for result in self._halted(workers) if result.refusal]
            if not halted:
                report.stalled = bool(stalls) or self._is_slow_to_stop(workers)
                report.suspects = [
                    Suspect(key, self._with_our_details(event)) for key, event in suspects
                ]
        if halted:
            refusals = [result for result in halted if result.refusal]
            result = refusals[0] if refusals else halted[-1]
            report.status = result.status
            report.refusal = result.refusal
        outages = [result.outage for result in workers.results() if result.outage]
        self._outage = outages[0] if outages else self._outage
        report.outage = self._outage is not None
        report.miscalculated = workers.has_miscalculated()
        report.lost_gpu = workers.lost_gpu() is not None
        report.leaving = self._is_leaving()
        return report

    def _halted(self, workers: LocalWorkers) -> list[worker.WorkerResult]:
        """The results of the workers that have ended in a way that a restart would not mend."""
        results = workers.results()
        halted = [result for result in results if result.error is None]
        if not self._progress.has_made_a_step():
            halted += [result for result in results if result.out_of_memory]
        return halted

    def _with_our_details(self, event: dict[str, Any]) -> dict[str, Any]:
        """Add this node's name to the event of a failure, and to that of a hang its stack file."""
        event = event | {"node": self._coordinator.me.name}
        if event["event"] == "hang":
            folder = self._run.hang_folder(self._progress.generation)
            with contextlib.suppress(OSError):  # then the event names the rank's own log
                event["log"] = str(stack_file(folder, event["rank"]))
        return event

    def _has_ended(self, workers: LocalWorkers) -> bool:
        return workers.have_ended() or self._coordinator.ended_elsewhere()

    def _wait_for_group(self) -> bool:
        """Like `_wait`. A spare node warms its standbys up meanwhile."""
        if self.standbys.is_due and self._coordinator.is_spare():
            self.standbys.start(device_has_room=True, host_bytes=0, gives_up=self._wait)
        is_leaving = self._wait()
        self.standbys.watch()
        return is_leaving

    def _wait(self, seconds: float = _POLL_S) -> bool:
        """Wait for a moment, and return whether this node is leaving.

        Every loop that waits calls this, so this is where we notice that the launch must end.
        """
        if self._workers:
            self._workers.receive(seconds)
        else:
            time.sleep(seconds / 2)  # poll faster between groups, where waiting delays a recovery
        run_lock.check_not_replaced(self._run)
        # Once the run has logged its finish, a rank that dies must not cause a restart or an error.
        if self._progress.has_finished():
            raise LaunchEnded.finished()
        if self._stop.interrupts > 1 or self._has_been_leaving_for(self._config.grace):
            raise LaunchEnded.stopped(NO_LAST_SAVE)
        return self._is_leaving()

    def _is_leaving(self) -> bool:
        """Whether the launcher or one of its workers was asked to stop. Logs it the first time."""
        asked_to_stop = self._stop or (self._workers and self._workers.signalled)
        if asked_to_stop and self._leaving_since is None:
            self._leaving_since = time.monotonic()
            self.standbys.turn_off()  # a save needs none, and the same signal may have ended them
            reason = "ftgpt stop" if run_lock.is_asked_to_stop(self._run) else self._stop.reason
            fields = {"reason": reason} if reason else {}
            self._run.log_event("leaving", node=self._coordinator.me.name, **fields)
        return self._leaving_since is not None

    def _has_been_leaving_for(self, seconds: float) -> bool:
        return self._leaving_since is not None and time.monotonic() - self._leaving_since > seconds

    def _is_slow_to_stop(self, workers: LocalWorkers) -> bool:
        """Whether half of `launch.grace` has passed, and some rank has not begun to save.

        We then restart the workers, so that they can save the newest snapshot in the other half.
        """
        if self._started_to_save:
            return False  # these workers do nothing but save, and get no second try
        if not self._has_been_leaving_for(self._config.grace / 2):
            return False
        return any(heartbeat.phase() != "save" for heartbeat in workers.heartbeats().values())

    def _construct_event(self, *_: Any, **__: Any) -> Event:
        # Nothing reads torchelastic's own events, and building one looks this host up in DNS.
        return Event("unused", EventSource.AGENT)

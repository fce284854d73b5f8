"""The launcher: torchelastic's agent, with our own way of starting, watching and ending workers.

torchelastic supplies the loop (rendezvous, assign ranks, start, monitor, restart). The methods
with an underscore are the ones that it asks a subclass to fill in; no other file touches them.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.events import Event, EventSource
from torch.distributed.elastic.rendezvous import RendezvousTimeoutError

from ft.errors import Exit, Fatal, InputError
from ft.group import STORE_FILE
from ft.launcher import rendezvous, worker
from ft.launcher.child import Child
from ft.launcher.config import LaunchConfig
from ft.launcher.progress import Progress
from ft.rundir import RunDir
from ft.stop import StopRequest

_POLL_S = 0.1  # for signals; a worker's death ends the wait at once
_BLAME_S = 5.0  # how long a broken collective may wait for its cause to show


def launch(
    config: LaunchConfig, nproc: int, run: RunDir, work: Callable[..., int], *args: Any
) -> Exit:
    """Run `work(*args)` on `nproc` ranks, and start them all again whenever one fails."""
    addr, interface = rendezvous.address(config)
    handler = rendezvous.handler(config, run, addr)
    spec = WorkerSpec(
        role="trainer",
        local_world_size=nproc,
        entrypoint=work,
        args=args,
        rdzv_handler=handler,
        local_addr=addr,
        max_restarts=sys.maxsize,  # torchelastic's count never refills, so we keep our own
        monitor_interval=1e-3,
    )
    try:
        with contextlib.closing(StopRequest()) as stop:
            _Agent(spec, config, run, stop, interface).run()
    except _Ended as end:
        return end.status
    finally:
        if config.node_range()[1] == 1:  # this closes it for every node, and for good
            handler.shutdown()
    raise Fatal("the rendezvous was closed")


@dataclass
class _Ended(Exception):
    """Leaves torchelastic's loop, whose own way out waits for every node, dead ones included."""

    status: Exit


class _Agent(SimpleElasticAgent):
    def __init__(
        self, spec: WorkerSpec, config: LaunchConfig, run: RunDir, stop: StopRequest, interface: str
    ) -> None:
        super().__init__(spec)
        self._config = config
        self._run = run
        self._stop = stop
        self._interface = interface
        self._progress = Progress(run, config.max_restarts)
        self._store_env: dict[str, str] = {}
        self._children: dict[int, Child] = {}  # by rank
        self._reports: dict[int, dict[str, Any] | None] = {}  # None for one that died

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        # On a thread, since it blocks through signals, and at a torn file through its timeout.
        outcome: Future[None] = Future()
        threading.Thread(target=self._join, args=(worker_group, outcome), daemon=True).start()
        deadline = time.monotonic() + self._config.timeout
        while not futures.wait([outcome], _POLL_S).done:
            self._leave_if_over()
            if self._stop:
                raise _Ended(Exit.STOPPED)
            if time.monotonic() > deadline:
                self._run.warn(f"too few nodes for launch.nnodes={self._config.nnodes}; stopping")
                raise _Ended(Exit.STOPPED)
        outcome.result()

    def _join(self, worker_group: WorkerGroup, outcome: Future[None]) -> None:
        while not outcome.done():
            try:
                super()._rendezvous(worker_group)
                self._store_env = self._open_workers_store(worker_group)
                outcome.set_result(None)
            except (dist.DistStoreError, RendezvousTimeoutError):
                continue  # a node died while the group was forming
            except Exception as error:
                outcome.set_exception(Fatal(f"the nodes cannot form a group: {error!r}"))

    def _open_workers_store(self, worker_group: WorkerGroup) -> dict[str, str]:
        """A fresh store for this generation, and the variables that lead a worker to it."""
        if self._config.node_range()[1] == 1:
            # A TCP store would ask DNS for the name of each client, even on loopback.
            (file := self._run.path.resolve() / "store").unlink(missing_ok=True)
            return {STORE_FILE: str(file)}
        assert worker_group.store and worker_group.spec.local_addr
        if worker_group.group_rank == 0:
            self._workers_store = rendezvous.open_store(worker_group.spec.local_addr)
            worker_group.store.set("port", str(self._workers_store.port))
        return {
            "MASTER_ADDR": str(worker_group.master_addr),
            "MASTER_PORT": worker_group.store.get("port").decode(),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self._reports = {}
        spec = worker_group.spec
        for member in worker_group.workers:
            env = {
                "RANK": str(member.global_rank),
                "WORLD_SIZE": str(member.world_size),
                "LOCAL_RANK": str(member.local_rank),
                "LOCAL_WORLD_SIZE": str(spec.local_world_size),
                "GROUP_RANK": str(worker_group.group_rank),
                **self._store_env,
            }
            for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
                env[variable] = os.environ.get(variable, self._interface)
            log = self._run.log_file(f"rank-{member.global_rank}")
            arguments = (spec.entrypoint, spec.args)
            self._children[member.global_rank] = Child(worker.main, arguments, log, **env)
        return {w.local_rank: self._children[w.global_rank].pid for w in worker_group.workers}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        self._listen(_POLL_S)
        reports = list(filter(None, self._reports.values()))
        for report in reports:
            if "fatal" in report:
                raise (InputError if report["status"] == Exit.BAD_INPUT else Fatal)(report["fatal"])
        statuses = [report["status"] for report in reports if "status" in report]
        if len(statuses) == len(self._children):
            raise _Ended(Exit(statuses[0]))
        if failed := len(statuses) < len(self._reports):
            self._leave_if_over()
            self._record_failure(worker_group)
        if self._stop.since:
            impatient = self._stop.interrupts > 1
            if failed or impatient or time.monotonic() > self._stop.since + self._config.grace:
                self._run.warn("stopped without a last save; the same command resumes the run")
                raise _Ended(Exit.STOPPED)
            for child in self._children.values():
                child.signal(signal.SIGTERM)
        return RunResult(WorkerState.FAILED if failed else WorkerState.HEALTHY)

    def _leave_if_over(self) -> None:
        """A run that has ended must not be failed, or started again, by its ranks' last gasps."""
        if (status := self._progress.ending()) is not None:
            raise _Ended(status)

    def _listen(self, timeout_s: float) -> None:
        silent = {r: child for r, child in self._children.items() if r not in self._reports}
        ready = wait([child.connection for child in silent.values()], timeout_s)
        self._reports |= {r: c.receive() for r, c in silent.items() if c.connection in ready}

    def _record_failure(self, worker_group: WorkerGroup) -> None:
        problem = "ranks on another node keep failing"
        if culprit := self._find_culprit(worker_group):
            rank, cause = culprit
            log, pid = self._run.log_file(f"rank-{rank}"), self._children[rank].pid
            node = self._config.node or socket.gethostname()
            self._run.log_event("failure", rank=rank, node=node, pid=pid, cause=cause, log=str(log))
            problem = f"rank {rank} {cause} (see {log})"
        if not self._stop and not self._progress.spend_restart():
            restarts = self._config.max_restarts
            raise Fatal(f"gave up after {restarts} restarts with no progress: {problem}")

    def _find_culprit(self, worker_group: WorkerGroup) -> tuple[int, str] | None:
        """The ranks that see a collective break are witnesses, and may speak up first."""
        deadline = time.monotonic() + _BLAME_S
        while True:
            for rank, report in self._reports.items():
                if report is None:
                    return rank, self._children[rank].how_it_died()
                if "error" in report and not report["in_collective"]:
                    return rank, f"raised {report['error']}"
            silent = self._children.keys() - self._reports.keys()
            others_restart = worker_group.spec.rdzv_handler.num_nodes_waiting()
            if not silent or others_restart or time.monotonic() > deadline:
                break
            self._listen(_POLL_S)
        if worker_group.group_world_size != 1:
            return None  # the culprit's own launcher names it
        if silent:
            return min(silent), "kept the other ranks waiting"
        return next(
            (r, f"raised {e['error']}") for r, e in self._reports.items() if e and "error" in e
        )

    def _stop_workers(self, worker_group: WorkerGroup, *_: Any, **__: Any) -> None:
        self._shutdown()

    def _shutdown(self, *_: Any, **__: Any) -> None:
        # At once: the survivors of a failure hold nothing that is worth a graceful exit.
        for child in self._children.values():
            child.kill()
        while self._children:
            self._children.popitem()[1].wait()

    def _construct_event(self, *_: Any, **__: Any) -> Event:
        # torchelastic's own events go nowhere, and each would look this host up in DNS.
        return Event("unused", EventSource.AGENT)

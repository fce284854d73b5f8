"""The launcher: torchelastic's agent, with our own way of starting, watching and ending workers.

torchelastic supplies the loop (rendezvous, assign ranks, start, monitor, restart). The methods
with an underscore are the ones that it asks a subclass to fill in; no other file touches them.
"""

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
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
from torch.distributed.elastic.rendezvous import RendezvousHandler
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

from ft import jsonl
from ft.errors import Exit, Fatal, InputError
from ft.launcher import worker
from ft.launcher.child import Child
from ft.rundir import RunDir
from ft.stop import StopRequest

LOOPBACK = "127.0.0.1"
_POLL_S = 0.1  # for signals; a worker's death ends the wait at once
_BLAME_S = 5.0  # how long a broken collective may wait for its cause to show


@dataclass
class LaunchConfig:
    nproc: int | None = None  # ranks; by default one for each GPU, or two on the CPU
    node: str | None = None  # this node's name in the logs; by default the host name
    max_restarts: int = 8  # in a row, with no new step or checkpoint between them
    timeout: float = 600.0  # seconds that a collective may wait before it counts as a failure
    grace: float = 60.0  # seconds that a stopping job gets to save


def launch(
    config: LaunchConfig, nproc: int, run: RunDir, work: Callable[..., int], *args: Any
) -> Exit:
    """Run `work(*args)` on `nproc` ranks, and start them all again whenever one fails."""
    rendezvous = _rendezvous()
    spec = WorkerSpec(
        role="trainer",
        local_world_size=nproc,
        entrypoint=work,
        args=args,
        rdzv_handler=rendezvous,
        max_restarts=sys.maxsize,  # torchelastic's count never refills, so we keep our own
        monitor_interval=1e-3,
    )
    try:
        with contextlib.closing(StopRequest()) as stop:
            return Exit(_Agent(spec, config, run, stop).run().return_values[0])
    finally:
        rendezvous.shutdown()


def _rendezvous() -> RendezvousHandler:
    # Otherwise it opens a store on every interface, and reuses it with its stale keys.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    store = dist.HashStore()
    backend = C10dRendezvousBackend(store, "ftgpt")
    return DynamicRendezvousHandler.from_backend("ftgpt", store, backend, 1, 1, LOOPBACK)


class _Agent(SimpleElasticAgent):
    def __init__(
        self, spec: WorkerSpec, config: LaunchConfig, run: RunDir, stop: StopRequest
    ) -> None:
        super().__init__(spec)
        self._config = config
        self._run = run
        self._budget = _RestartBudget(run, config.max_restarts)
        self._stop = stop
        self._children: dict[int, Child] = {}  # by rank
        self._reports: dict[int, dict[str, Any] | None] = {}  # None for one that died

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        # A fresh store for each generation. Given no socket, it would listen on every interface.
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        self._workers_store = dist.TCPStore(
            LOOPBACK,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self._reports = {}
        spec = worker_group.spec
        for member in worker_group.workers:
            env = {
                "RANK": str(member.global_rank),
                "WORLD_SIZE": str(member.world_size),
                "LOCAL_RANK": str(member.local_rank),
                "LOCAL_WORLD_SIZE": str(spec.local_world_size),
                "MASTER_ADDR": LOOPBACK,
                "MASTER_PORT": str(port),
                "TORCHELASTIC_USE_AGENT_STORE": "True",
            }
            log = self._run.log_file(f"rank-{member.global_rank}")
            arguments = (spec.entrypoint, spec.args)
            self._children[member.global_rank] = Child(worker.main, arguments, log, **env)
        return {w.local_rank: self._children[w.global_rank].pid for w in worker_group.workers}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        self._listen(_POLL_S)
        reports = [report for report in self._reports.values() if report]
        for report in reports:
            if "fatal" in report:
                raise (InputError if report["status"] == Exit.BAD_INPUT else Fatal)(report["fatal"])
        # Rank 0 writes the last event, so once it is done, no other rank's death matters.
        if "status" in (leader := self._reports.get(0) or {}):
            return self._ended(leader["status"])
        if any(report is None or "error" in report for report in self._reports.values()):
            self._record_failure()
            return self._stopped_early() if self._stop else RunResult(WorkerState.FAILED)
        if self._stop.since:
            if (
                self._stop.interrupts > 1
                or time.monotonic() > self._stop.since + self._config.grace
            ):
                return self._stopped_early()
            for child in self._children.values():
                child.signal(signal.SIGTERM)
        return RunResult(WorkerState.HEALTHY)

    def _listen(self, timeout_s: float) -> None:
        silent = {r: child for r, child in self._children.items() if r not in self._reports}
        ready = wait([child.connection for child in silent.values()], timeout_s)
        self._reports |= {r: c.receive() for r, c in silent.items() if c.connection in ready}

    def _record_failure(self) -> None:
        rank, cause = self._find_culprit()
        log = self._run.log_file(f"rank-{rank}")
        node, pid = self._config.node or socket.gethostname(), self._children[rank].pid
        self._run.log_event("failure", rank=rank, node=node, pid=pid, cause=cause, log=str(log))
        if not self._stop and not self._budget.spend():
            raise Fatal(
                f"gave up after {self._config.max_restarts} restarts with no progress: "
                f"rank {rank} {cause} (see {log})"
            )

    def _find_culprit(self) -> tuple[int, str]:
        """The ranks that see a collective break are witnesses, and may speak up first."""
        deadline = time.monotonic() + _BLAME_S
        while True:
            for rank, report in self._reports.items():
                if report is None:
                    return rank, self._children[rank].how_it_died()
                if "error" in report and not report["in_collective"]:
                    return rank, f"raised {report['error']}"
            silent = self._children.keys() - self._reports.keys()
            if not silent:
                errors = {r: e["error"] for r, e in self._reports.items() if e and "error" in e}
                return next((rank, f"raised {error}") for rank, error in errors.items())
            if time.monotonic() > deadline:
                return min(silent), "kept the other ranks waiting"
            self._listen(_POLL_S)

    def _stopped_early(self) -> RunResult:
        self._run.warn("stopped without a last save; the same command resumes from the one before")
        return self._ended(Exit.STOPPED)

    def _ended(self, status: int) -> RunResult:
        return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(self._children, status))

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


class _RestartBudget:
    """Tells a run that meets many faults, and gets on, from one that fails at the same place."""

    def __init__(self, run: RunDir, restarts: int) -> None:
        self._logs = [jsonl.Follower(f, from_end=True) for f in (run.metrics_file, run.events_file)]
        self._restarts = self._left = restarts
        self._furthest = {"step": 0, "checkpoint": 0}

    def spend(self) -> bool:
        for row in (row for log in self._logs for row in log.read()):
            kind = row.get("event", "step")
            if kind in self._furthest and row["step"] > self._furthest[kind]:
                self._furthest[kind], self._left = row["step"], self._restarts
        self._left -= 1
        return self._left >= 0

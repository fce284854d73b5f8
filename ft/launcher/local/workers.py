"""This node's workers in one group, as the launcher sees them."""

import contextlib
import os
import signal
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from ft.launcher import stop
from ft.launcher.attribution import Suspect, Symptom
from ft.launcher.local import out_of_memory
from ft.launcher.local.child import Child, send
from ft.launcher.local.worker import DUMP_AND_EXIT_SIGNAL, WorkerResult, main, out_of_memory_result
from ft.launcher.local.worker_process import WorkerProcess, WorkerTask
from ft.records import backlog, jsonl
from ft.records.run_dir import RunDir
from ft.watchdog.hang_dump import HangDump, stack_file
from ft.watchdog.heartbeat import Heartbeat, Order
from ft.watchdog.monitor import Stall

_ANSWER_TIMEOUT_S = 1.0  # for a worker to send its hang dump, or to print its stacks and die
_HOW_IT_HUNG = {Symptom.FROZEN: "was frozen", Symptom.UNRESPONSIVE: "hung with the GIL"}


@dataclass
class _Worker:
    """What the launcher knows about one worker."""

    rank: int
    process: WorkerProcess
    log: Path
    dead: bool = False
    frozen: bool = False  # when we asked it for its hang dump
    result: WorkerResult | None = None
    hang_dump: HangDump | None = None
    # The rows that it has not been able to write yet, by log.
    backlog: dict[str, deque[jsonl.Row]] = field(default_factory=lambda: defaultdict(deque))

    @property
    def child(self) -> Child:
        return self.process.child

    @property
    def heartbeat(self) -> Heartbeat:
        return self.process.heartbeat

    @property
    def failed(self) -> bool:
        """Whether it has died, or has raised an error that no other rank can have caused."""
        if self.dead:
            return True
        return bool(self.result and self.result.error and not self.result.in_collective)

    def suspect_key(self, stalled_save: Stall | None) -> list[int]:
        """Its `Symptom`, and then how far it has got. The lowest key is the most likely cause."""
        if self.failed:
            return [Symptom.FAILED]
        if not self.hang_dump:
            symptom = Symptom.FROZEN if self.frozen else Symptom.UNRESPONSIVE
            return [symptom, self.heartbeat.counter()]
        if stalled_save:
            # A send sorts after other saves, because it may only be waiting for another rank.
            return [Symptom.STUCK_SAVE, stalled_save.phase == "send", stalled_save.counter]
        is_waiting = self.hang_dump.waiting_in or self.result
        symptom = Symptom.WAITING if is_waiting else Symptom.NOT_WAITING
        return [symptom, self.hang_dump.entered, self.heartbeat.counter()]

    def event(self, symptom: Symptom, stalled_save: Stall | None, seconds: float) -> dict[str, Any]:
        """What to log if this worker is blamed. `seconds` is how long the longest stall lasted."""
        event = {"event": "failure", "rank": self.rank, "pid": self.child.pid, "log": str(self.log)}
        if self.result and self.result.out_of_memory:
            return event | {"cause": self.result.error, "out_of_memory": True}
        if self.dead:
            return event | {"cause": self.child.how_it_died()}
        if self.result and self.result.error:
            return event | {"cause": self.result.error, "raised": self.result.raised}
        phase = self.heartbeat.phase()
        if stalled_save and symptom == Symptom.STUCK_SAVE:
            phase = stalled_save.phase
        step = self.heartbeat.step
        event |= {"event": "hang", "phase": phase, "step": step, "seconds": round(seconds, 1)}
        event["cause"] = f"{_HOW_IT_HUNG.get(symptom, 'hung')} at step {step} (phase: {phase})"
        return event


class LocalWorkers:
    """Starts this node's workers, receives their messages, and kills them.

    Args:
        run: The run folder, which gets a log for each rank.
        environments: Each worker's environment variables, by its global rank.
        task: What each worker runs.
        standbys: Processes that are ready to become workers, by local rank.
        order: The order with which the workers start.
        while_waiting: Called often if a start is slow. It may raise, to give the start up.
    """

    def __init__(
        self,
        run: RunDir,
        environments: Mapping[int, dict[str, str]],
        task: WorkerTask,
        standbys: Mapping[int, WorkerProcess],
        order: Order,
        while_waiting: Callable[[], object],
    ) -> None:
        self.signalled = False  # some worker has received a signal to stop
        self._recent_oom_kills = out_of_memory.RecentOomKills()
        self._workers: list[_Worker] = []
        unused = dict(standbys)
        try:
            for rank, env in environments.items():
                log = run.log_file(f"rank-{rank}")
                if process := unused.pop(int(env["LOCAL_RANK"]), None):
                    process.take_rank(log, env, order)
                else:
                    process = WorkerProcess.start(main, [], task, log, while_waiting, env, order)
                self._workers.append(_Worker(rank, process, log))
        except BaseException:
            for process in unused.values():
                process.child.kill()
            self.kill()
            raise

    def heartbeats(self) -> dict[int, Heartbeat]:
        return {worker.rank: worker.heartbeat for worker in self._workers}

    def pid(self, rank: int) -> int:
        return next(worker.child.pid for worker in self._workers if worker.rank == rank)

    def frozen(self) -> list[int]:
        """The ranks whose processes are stopped, as by SIGSTOP."""
        return [worker.rank for worker in self._workers if worker.child.is_stopped()]

    def last_step(self) -> int:
        """The last step that all workers have completed or restored, going by their heartbeats."""
        return min(worker.heartbeat.step for worker in self._workers) - 1

    def are_training(self) -> bool:
        """Whether all workers are past their first steps, and so have the memory that they need."""
        return all(worker.heartbeat.is_settled for worker in self._workers)

    def leave_room_for_standbys(self) -> bool:
        return all(worker.heartbeat.leaves_room for worker in self._workers)

    def private_bytes(self) -> int:
        """The host's memory that the workers take, without their snapshots and libraries."""
        return sum(worker.child.private_bytes() for worker in self._workers)

    def has_straggler(self) -> bool:
        return any(worker.heartbeat.straggling for worker in self._workers)

    def has_miscalculated(self) -> bool:
        return any(worker.heartbeat.miscalculated for worker in self._workers)

    def lost_gpu(self) -> str | None:
        """The error of a worker that has found its GPU gone, if there is one."""
        return next((result.error for result in self.results() if result.lost_gpu), None)

    def results(self) -> list[WorkerResult]:
        """The results that have been received so far."""
        return [worker.result for worker in self._workers if worker.result]

    def errors(self) -> list[dict[str, Any]]:
        """The rank, the cause and the log of each error that has been received."""
        return [
            {"rank": worker.rank, "cause": worker.result.error, "log": str(worker.log)}
            for worker in self._workers
            if worker.result and worker.result.error
        ]

    def have_ended(self) -> bool:
        """Whether all workers have returned, or one has died, raised an error or refused."""
        if any(worker.dead and not worker.result for worker in self._workers):
            return True
        results = self.results()
        return len(results) == len(self._workers) or not all(result.returned for result in results)

    def order(self, order: Order) -> None:
        """Give all workers an order, unless they already have a stronger one."""
        for worker in self._workers:
            worker.heartbeat.order = max(worker.heartbeat.order, order)

    def receive(self, timeout_s: float) -> None:
        """Wait until some worker sends a message, gets a signal or dies, and record it."""
        alive = [worker for worker in self._workers if not worker.dead]
        connections = [worker.child.connection for worker in alive]
        ready = wait([*connections, *(worker.process.signals for worker in alive)], timeout_s)
        self._recent_oom_kills.tick()
        for worker in alive:
            if worker.process.signals in ready:
                numbers = os.read(worker.process.signals.fileno(), 4096)
                self.signalled |= any(number in stop.SIGNALS for number in numbers)
            if worker.child.connection not in ready:
                continue
            message = worker.child.receive()
            if message is None:
                self._record_death(worker)
            elif "hang_dump" in message:
                worker.hang_dump = HangDump(**message["hang_dump"])
            elif "backlog" in message:
                _record_backlog(worker, message["backlog"], message["row"])
            else:
                worker.result = WorkerResult(**message["result"])

    def _record_death(self, worker: _Worker) -> None:
        worker.dead = True
        if not worker.result and self._recent_oom_kills and worker.child.was_killed():
            message = f"the kernel killed rank {worker.rank} for memory"
            worker.result = out_of_memory_result("was killed by the kernel for memory", message)

    def find_suspects(self, stalls: Sequence[Stall]) -> list[Suspect]:
        """Find the worker that is most likely at fault, and the next ones while that one is silent.

        The first rank to time out or to get an error from a collective is seldom the cause. So
        unless some worker has clearly failed, we ask each one what it is doing.
        """
        if not any(worker.failed for worker in self._workers):
            self._request_hang_dumps()
        stalled_saves: dict[int, Stall] = {}  # the first of each rank
        for stall in stalls:
            if stall.in_background:
                stalled_saves.setdefault(stall.rank, stall)
        seconds = max((stall.seconds for stall in stalls), default=0)
        keys = {
            worker.rank: worker.suspect_key(stalled_saves.get(worker.rank))
            for worker in self._workers
        }
        suspects = []
        for worker in sorted(self._workers, key=lambda worker: keys[worker.rank]):
            symptom = Symptom(keys[worker.rank][0])
            event = worker.event(symptom, stalled_saves.get(worker.rank), seconds)
            suspects.append(Suspect(keys[worker.rank], event))
            if symptom != Symptom.UNRESPONSIVE:
                break
        return suspects

    def _request_hang_dumps(self) -> None:
        for worker in self._workers:
            worker.frozen = worker.child.is_stopped()
            with contextlib.suppress(OSError):
                send(worker.child.connection, "hang_dump")

        def know_enough() -> bool:
            if any(worker.failed for worker in self._workers):
                return True
            return all(worker.hang_dump or worker.frozen for worker in self._workers)

        self._receive_until(know_enough)

    def save_hang_dumps(self, folder: Path) -> None:
        """Write each worker's hang dump into `folder`.

        A worker that sent none is made to print its stacks and die. We copy those from its log.
        """
        silent = [worker for worker in self._workers if not worker.hang_dump and not worker.dead]
        log_sizes = {worker.rank: worker.log.stat().st_size for worker in silent}
        for worker in silent:
            worker.child.signal_main_thread(DUMP_AND_EXIT_SIGNAL)
            worker.child.signal(signal.SIGCONT)  # a frozen process handles no signal
        self._receive_until(lambda: all(worker.dead for worker in silent))
        for worker in self._workers:
            if worker.hang_dump:
                worker.hang_dump.save(folder, worker.rank)
            elif worker.rank in log_sizes:
                with worker.log.open("rb") as log:
                    log.seek(log_sizes[worker.rank])
                    stack_file(folder, worker.rank).write_bytes(log.read())

    def _receive_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _ANSWER_TIMEOUT_S
        while not condition() and time.monotonic() < deadline:
            self.receive(deadline - time.monotonic())

    def kill(self) -> None:
        """Kill all workers at once. We take over the rows that they could not write."""
        for worker in self._workers:
            worker.child.kill()
        for worker in self._workers:
            for message in worker.process.wait():
                if "backlog" in message:
                    _record_backlog(worker, message["backlog"], message["row"])
            for log, rows in worker.backlog.items():
                for row in rows:
                    backlog.append(Path(log), row)


def _record_backlog(worker: _Worker, log: str, row: jsonl.Row | None) -> None:
    """Keep a copy of a row that a worker could not write, or drop one that it now has written."""
    rows = worker.backlog[log]
    if row is None:
        rows.popleft()
        return
    if not rows:
        backlog.warn(f"rank {worker.rank} cannot write to {log}. Its rows are kept for later")
    rows.append(row)

"""This node's standbys, as the launcher sees them: one waiting process for each local rank.

Each group of workers is followed by one set of standbys. Whatever goes wrong with a standby, it is
killed, and its rank gets a cold start. `ft/session/standby.py` has the warm-up itself.
"""

import contextlib
import re
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait

from ft.base.errors import Stopped
from ft.launcher.local import host_memory, standby_worker
from ft.launcher.local.child import send
from ft.launcher.local.worker import WorkerResult
from ft.launcher.local.worker_process import WorkerProcess, WorkerTask
from ft.parallel.compile_cache import is_limit_error
from ft.records.run_dir import RunDir
from ft.watchdog.monitor import AwakeClock

_PING_TIMEOUT_S = 1.0
_MEMORY_CHECK_EVERY_S = 1.0  # once all standbys are ready


class _GivenUp(Exception):
    """Ends a start that is slow, because the launcher has more urgent work."""


class Standbys:
    """Starts the standbys, watches them, and hands over those that are ready.

    Args:
        run: The run folder, which gets the events and a log for each standby.
        node: This node's name.
        nproc: The number of ranks on this node.
        warm_up: What each standby runs first. With None, there are no standbys.
        task: What it runs once it has a rank.
        timeout_s: How long the warm-up may take.
    """

    def __init__(
        self,
        run: RunDir,
        node: str,
        nproc: int,
        warm_up: Callable[[], None] | None,
        task: WorkerTask,
        timeout_s: float,
    ) -> None:
        self._run = run
        self._node = node
        self._nproc = nproc
        self._warm_up = warm_up
        self._task = task
        self._timeout_s = timeout_s
        self._has_tried = False  # to start a set, since the last one was handed over
        self._has_lacked_room = False
        self._next_memory_check = 0.0
        self._warming: dict[int, WorkerProcess] = {}  # by local rank
        self._ready: dict[int, WorkerProcess] = {}
        self._killed: list[WorkerProcess] = []  # until they are gone
        self._clock = AwakeClock(time.monotonic)  # since the set was started

    @property
    def is_due(self) -> bool:
        """Whether a new set is needed. The caller waits until training runs again."""
        return self._warm_up is not None and not self._has_tried

    def start(self, device_has_room: bool, host_bytes: int, gives_up: Callable[[], bool]) -> None:
        """Start a set if there is room for it.

        Args:
            device_has_room: Whether every worker has said so of its device.
            host_bytes: About how much of the host's memory the set will take.
            gives_up: Called often if the start is slow. It returns whether to stop waiting.
        """
        self._has_tried = True
        if not device_has_room or host_memory.spare_bytes() < host_bytes:
            if not self._has_lacked_room:
                memory = "the host's memory" if device_has_room else "a GPU's memory"
                self._warn(f"has no standbys, because training leaves too little of {memory}")
            self._has_lacked_room = True
            return

        def while_waiting() -> None:
            if gives_up():
                raise _GivenUp

        self._clock = AwakeClock(time.monotonic)
        # A fork server that keeps failing is reported when a worker needs it.
        with contextlib.suppress(_GivenUp, Stopped):
            for local_rank in range(self._nproc):
                self._warming[local_rank] = WorkerProcess.start(
                    standby_worker.main,
                    [self._warm_up],
                    self._task,
                    self._run.log_file(self._log_name(local_rank)),
                    while_waiting,
                    {"LOCAL_RANK": str(local_rank)},
                )

    def watch(self) -> None:
        """Note which standbys have become ready, and kill those in trouble. This does not wait."""
        if (self._warming or self._ready) and self._is_memory_short():
            self._warn("has killed its standbys, because the host is short of memory")
            self._kill_all()
        for process in [process for process in self._killed if process.child.has_died()]:
            self._killed.remove(process)
            process.wait()
        was_warming = bool(self._warming)
        is_overdue = was_warming and self._clock() > self._timeout_s
        for local_rank, process in (self._warming | self._ready).items():
            if process.child.connection.poll():
                self._receive(local_rank, process)
            elif is_overdue and local_rank in self._warming:
                self._lose(local_rank, "has not warmed up within watchdog.first_timeout")
        if was_warming and len(self._ready) == self._nproc:
            pids = [self._ready[local_rank].child.pid for local_rank in range(self._nproc)]
            self._run.log_event("standby", node=self._node, pids=pids, seconds=self._clock())

    def hand_over(self) -> dict[int, WorkerProcess]:
        """Return the standbys that are ready and answer, by local rank. The others are killed."""
        self.watch()
        asked = {}
        for local_rank, process in self._ready.items():
            with contextlib.suppress(OSError):
                send(process.child.connection, standby_worker.PING)
                asked[process.child.connection] = local_rank

        handed_over = {}
        deadline = time.monotonic() + _PING_TIMEOUT_S
        while asked and (answered := wait(list(asked), deadline - time.monotonic())):
            for connection in answered:
                local_rank = asked.pop(connection)  # type: ignore[call-overload]
                if self._ready[local_rank].child.receive() == standby_worker.PING:
                    handed_over[local_rank] = self._ready.pop(local_rank)
        for local_rank in list(self._ready):
            self._lose(local_rank, "does not answer")
        # We need not wait for their memory. There was room for it beside the last workers.
        self._kill_all()
        self._has_tried = False
        return handed_over

    def turn_off_if_suspected(self, results: Sequence[WorkerResult]) -> None:
        """Have no more standbys in this launch, if a worker may have failed because of one."""
        for result in results:
            lacked_memory = result.out_of_memory and bool(self._warming or self._ready)
            if self._warm_up and (lacked_memory or is_limit_error(result.error or "")):
                self._warn(f"goes on without standbys, because a worker {result.error}")
                self.turn_off()

    def turn_off(self) -> None:
        self._warm_up = None
        self._kill_all()

    def close(self) -> None:
        """Kill the standbys, and wait until they are gone."""
        self._kill_all()
        while self._killed:
            self._killed.pop().wait()

    def _is_memory_short(self) -> bool:
        """Training still grows when they are ready, as it allocates its snapshots' buffers."""
        if not self._warming and time.monotonic() < self._next_memory_check:
            return False
        self._next_memory_check = time.monotonic() + _MEMORY_CHECK_EVERY_S
        return host_memory.spare_bytes() < 0

    def _receive(self, local_rank: int, process: WorkerProcess) -> None:
        message = process.child.receive()
        if message is None:
            self._lose(local_rank, process.child.how_it_died())
        elif message["error"]:
            self._lose(local_rank, message["error"])
        else:
            self._ready[local_rank] = self._warming.pop(local_rank)

    def _lose(self, local_rank: int, how: str) -> None:
        log = self._run.log_file(self._log_name(local_rank))
        self._warn(
            f"has lost a standby, so its next restart will be slower. The one of local rank "
            f"{local_rank} {how} (see {log})"
        )
        self._kill(local_rank)

    def _kill_all(self) -> None:
        for local_rank in self._warming | self._ready:
            self._kill(local_rank)

    def _kill(self, local_rank: int) -> None:
        process = self._warming.pop(local_rank, None) or self._ready.pop(local_rank)
        process.child.kill()
        self._killed.append(process)

    def _log_name(self, local_rank: int) -> str:
        node = re.sub(r"[^\w.-]", "_", self._node)[:100]
        return f"standby-{node}-{local_rank}"

    def _warn(self, message: str) -> None:
        self._run.warn(f"node {self._node} {message}")

"""A process that is a worker, or a standby that will become one, and its links to the launcher."""

import contextlib
import multiprocessing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.sharedctypes import RawValue
from pathlib import Path
from typing import Any, NamedTuple

from ft.launcher.local.child import Child, send
from ft.launcher.outage import FolderCheck
from ft.watchdog.heartbeat import Heartbeat, Order


class WorkerTask(NamedTuple):
    """The last arguments of `worker.main`, which are the same for all workers of a launch."""

    folder: FolderCheck  # tells a worker whether its error came from an outage of the run folder
    work: Callable[..., Any]
    args: Sequence[Any]


@dataclass
class WorkerProcess:
    child: Child
    heartbeat: Heartbeat
    signals: Connection  # the worker writes the number of each signal that it gets to this pipe

    @classmethod
    def start(
        cls,
        target: Callable[..., None],
        first_args: Sequence[Any],
        task: WorkerTask,
        log: Path,
        while_waiting: Callable[[], object],
        env: dict[str, str],
        order: Order = Order.NONE,
    ) -> "WorkerProcess":
        """Start a `Child` whose `target` takes `first_args`, and then those of `worker.main`."""
        heartbeat = RawValue(Heartbeat)
        heartbeat.order = order
        signals, signal_writer = multiprocessing.Pipe(duplex=False)
        with signal_writer:
            args = *first_args, heartbeat, signal_writer, *task
            return cls(Child(target, args, log, while_waiting, **env), heartbeat, signals)

    def take_rank(self, log: Path, env: dict[str, str], order: Order) -> None:
        """Make a standby that is ready the worker that `env` describes."""
        self.heartbeat.order = order
        with contextlib.suppress(OSError):  # if it has just died, it is a worker that has died
            send(self.child.connection, {"env": env, "log": str(log)})

    def wait(self) -> list[Any]:
        """Wait until the process is gone, after a kill. Returns the messages that were not read."""
        with self.signals:
            return self.child.wait()

"""Child processes that start in milliseconds and cannot outlive their parent.

They are forked from a server that has already imported torch. Otherwise that import would be most
of the time that a restart takes.
"""

import contextlib
import ctypes
import fcntl
import gc
import json
import multiprocessing
import os
import signal
import socket
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from ft.base import streams
from ft.base.errors import Stopped
from ft.launcher.local import fork_server
from ft.watchdog.monitor import AwakeClock

_READ_TIMEOUT_S = 2  # for the rest of a message that has begun, or for an exit status
_EXIT_TIMEOUT_S = 30  # a process that is stuck in a driver survives even SIGKILL
_FORK_TIMEOUT_S = 10  # a fork server that takes longer is replaced
_IMPORT_TIMEOUT_S = 600  # the same for a new server, whose imports may come from a slow disk
_START_ATTEMPTS = 5
_POLL_S = 0.05

_warm_servers: set[int | None] = set()  # the ids of the fork servers that have made their imports


def warm_up(while_waiting: Callable[[], object]) -> None:
    """Wait until the fork server has made its imports."""
    child = Child(send, ["ready"], Path(os.devnull), while_waiting)
    child.kill()
    child.wait()


class Child:
    """A process that runs `target(connection, *args)`. It and its parent exchange JSON messages.

    Args:
        target: The function to run. It gets the child's end of `self.connection` first.
        args: Its other arguments.
        log: The file to which the child's stdout and stderr are appended.
        while_waiting: Called often if the start is slow. It may raise, to give the start up.
        env: Environment variables to set in the child, on top of this process's.

    Raises:
        Stopped: Several fork servers in a row have died, or have not answered.
    """

    def __init__(
        self,
        target: Callable[..., None],
        args: Sequence[Any],
        log: Path,
        while_waiting: Callable[[], object] = lambda: None,
        /,
        **env: str,
    ) -> None:
        for _ in range(_START_ATTEMPTS):
            try:
                self._start((log, os.environ | env, target, args), while_waiting)
                break
            except (OSError, EOFError) as error:
                problem = "the fork server has died" if isinstance(error, EOFError) else str(error)
                fork_server.kill()
        else:
            raise Stopped(
                f"cannot start a process, in {_START_ATTEMPTS} attempts: {problem}. "
                "Check this node's memory, and its limit on processes"
            )
        assert self._process.pid
        self.pid = self._process.pid
        # multiprocessing takes the child for dead once the fork server has died. psutil looks at
        # the child itself, and never signals another process that has been given the same id.
        self._handle = None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._handle = psutil.Process(self.pid)

    def _start(self, args: Sequence[Any], while_waiting: Callable[[], object]) -> None:
        """Make one attempt. If it fails, a child that it may still start dies at once."""
        fork_server.ensure_running()
        server = fork_server.pid()
        self.connection, child_connection = multiprocessing.Pipe()
        _set_read_timeout(self.connection, _READ_TIMEOUT_S)
        # Nothing is sent on this pipe. The child dies when our end of it closes.
        child_kill_pipe, self._kill_pipe = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("forkserver").Process(
            target=_main, args=(child_kill_pipe, child_connection, *args)
        )
        started: Future[None] = Future()

        def start() -> None:
            try:
                with child_kill_pipe, child_connection:
                    process.start()
                started.set_result(None)
            except Exception as error:
                started.set_exception(error)

        # On a thread, because multiprocessing waits for its server without a limit.
        threading.Thread(target=start, daemon=True).start()
        try:
            _wait_for_fork_server(server, started, while_waiting)
        except BaseException:
            self._kill_pipe.close()
            self.connection.close()
            raise
        self._process = process

    def receive(self) -> Any:
        """Read a message, once `connection` is ready. Returns None if the child died or froze."""
        try:
            return json.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            return None

    def signal(self, number: int) -> None:
        if self._handle:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._handle.send_signal(number)

    def signal_main_thread(self, number: int) -> None:
        """Signal the child's main thread, so that it cannot run on while the handler runs."""
        tgkill = getattr(ctypes.CDLL(None), "tgkill", None)
        if tgkill and self._handle and self._handle.is_running():
            tgkill(self.pid, self.pid, number)
        else:
            self.signal(number)

    def is_stopped(self) -> bool:
        """Whether a signal such as SIGSTOP has stopped the child. A debugger does not count."""
        return self._status() == psutil.STATUS_STOPPED

    def has_died(self) -> bool:
        return self._status() in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)

    def private_bytes(self) -> int:
        """The child's resident memory, without shared memory and mapped files."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._handle:
                memory = self._handle.memory_info()
                return memory.rss - getattr(memory, "shared", 0)  # only Linux reports that
        return 0

    def _status(self) -> str:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._handle:
                return self._handle.status()
        return psutil.STATUS_DEAD

    def how_it_died(self) -> str:
        """Words that complete a sentence about the child, such as "was killed by SIGKILL"."""
        self._join(_READ_TIMEOUT_S)
        code = self._process.exitcode
        if code is None and self._status() != psutil.STATUS_ZOMBIE:
            return "fell silent"
        if code is None or code == 255:  # the fork server is frozen or dead, and cannot tell
            return "died"
        if -code in list(signal.Signals):
            return f"was killed by {signal.Signals(-code).name}"
        return f"exited with status {code}"

    def was_killed(self) -> bool:
        self._join(_READ_TIMEOUT_S)
        return self._process.exitcode == -signal.SIGKILL

    def kill(self) -> None:
        self._kill_pipe.close()
        self.signal(signal.SIGKILL)  # in case it was frozen before it began to watch the pipe

    def wait(self) -> list[Any]:
        """Wait until the child is gone, after `kill`. Returns the messages that were not read."""
        self._join(_EXIT_TIMEOUT_S)
        unread = []
        with self.connection:
            while self.connection.poll() and (message := self.receive()) is not None:
                unread.append(message)
        return unread

    def _join(self, timeout_s: float) -> None:
        """Wait for the exit status, which comes from the fork server."""
        deadline = time.monotonic() + timeout_s
        while self._process.exitcode is None and time.monotonic() < deadline:
            fork_server.wake()
            self._process.join(_POLL_S)
            if self._status() == psutil.STATUS_ZOMBIE:  # so we now wait only for the server
                deadline = min(deadline, time.monotonic() + _READ_TIMEOUT_S)


def _wait_for_fork_server(
    server: int | None, started: Future[None], while_waiting: Callable[[], object]
) -> None:
    """Wait until the server has started a child, or raise the reason why it has not."""
    timeout_s = _FORK_TIMEOUT_S if server in _warm_servers else _IMPORT_TIMEOUT_S
    clock = AwakeClock(time.monotonic)
    while not futures.wait([started], _POLL_S).done:
        if clock() > timeout_s:
            raise TimeoutError(f"the fork server has not answered for {timeout_s} s")
        fork_server.wake()
        while_waiting()
    started.result()
    if fork_server.pid() != server:
        # It died just before, and multiprocessing started one that lacks our signal mask and path.
        raise EOFError
    _warm_servers.add(server)


def send(connection: Connection, message: Any) -> None:
    """Send a message as JSON, from the parent or from the child."""
    connection.send_bytes(json.dumps(message).encode())


def _set_read_timeout(connection: Connection, seconds: int) -> None:
    timeval = struct.pack("ll", seconds, 0)
    with socket.socket(fileno=os.dup(connection.fileno())) as same_socket:
        same_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)


def _main(
    kill_pipe: Connection,
    connection: Connection,
    log: Path,
    env: dict[str, str],
    target: Callable[..., None],
    args: Sequence[Any],
) -> None:
    """The first function that runs in the child."""
    gc.freeze()  # or the garbage collector would walk, and so copy, all that the server imported
    _die_when_closed(kill_pipe)
    # The parent learns of our death when the connection closes. So no process that we start may
    # inherit the connection and keep it open.
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)
    os.environ.clear()  # we inherited the fork server's environment, which may be out of date
    os.environ.update(env)
    if tempfile.tempdir and not Path(tempfile.tempdir).is_dir():
        tempfile.tempdir = None  # a cleaner has removed it, so let Python choose again
    send_output_to(log)
    target(connection, *args)


def send_output_to(log: Path) -> None:
    """Append stdout and stderr to `log`. If it cannot be written, the output is lost."""
    try:
        log.parent.mkdir(exist_ok=True)
        file = log.open("ab")
    except OSError:
        file = Path(os.devnull).open("ab")  # noqa: SIM115
    with file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    streams.never_fail()


def _die_when_closed(pipe: Connection) -> None:
    """Have the kernel kill us when the pipe's other end closes, as it does if the parent dies.

    A thread could not do this: it does not run if the process is frozen, or the GIL is held.
    """
    if sys.platform == "linux":
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        signal.signal(signal.SIGIO, lambda *_: os._exit(1))
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    if pipe.poll():  # it was closed already
        os._exit(1)

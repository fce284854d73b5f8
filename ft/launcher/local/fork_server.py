"""The process from which workers are forked. It has made the imports, so a restart need not.

It is multiprocessing's fork server. multiprocessing starts it as a new interpreter, unless
`fork_now` has made it from a copy of the launcher.
"""

import atexit
import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing import connection, forkserver, resource_tracker, spawn
from pathlib import Path
from typing import Any, NoReturn

import psutil

from ft.base import streams
from ft.launcher import stop
from ft.parallel import device

# torch imports the last two only when it makes an optimizer, or turns on deterministic kernels.
# Each new worker would then have to import them.
PRELOAD = ("ft.exports", "torch._dynamo", "torch._inductor.config")

_EXIT_TIMEOUT_S = 2

# multiprocessing's record of its server: the address, the process id, and the pipe that keeps it
# alive. These fields are private. By setting them, we make multiprocessing use our server.
_server: Any = forkserver._forkserver
_script_calls_cuda = False  # as it is imported, so that no fork server may import it
_more_modules: dict[str, None] = {}  # all that `preload` has named, in order


def preload(modules: Sequence[str]) -> None:
    """Name more modules to import, for a fork server that starts as a new interpreter."""
    _more_modules.update(dict.fromkeys(modules))
    more = () if _script_calls_cuda else _more_modules
    multiprocessing.set_forkserver_preload([*PRELOAD, *more])


def replace_to_import(modules: Sequence[str]) -> None:
    """Like `preload`, but also end a running server that was started without these modules."""
    if _more_modules.keys() >= set(modules):
        return
    for name in modules:
        importlib.import_module(name)
    if not device.breaks_forked_children():  # or the import may be what has called CUDA
        kill()
        preload(modules)


def run_as_module(script: str) -> Any:
    """Import the running script under its own name, and return that module.

    The fork server can then hold it like any other module. Otherwise multiprocessing makes each new
    worker read the script from disk, where it may have been edited since the launch.
    """
    main = sys.modules["__main__"]
    del main.__file__
    main.__spec__ = None
    return importlib.import_module(Path(script).stem)


def fork_now() -> None:
    """Start the fork server as a copy of this process, which saves importing torch a second time.

    Call this after the script has defined its functions. Call it before you take a lock, because
    the workers would inherit it.

    Forking is unsafe if this process has other threads, or has called CUDA. The launcher then
    starts a new interpreter as the server, and each worker imports the script by itself.
    """
    global _script_calls_cuda
    streams.open_closed_ones()
    if _server._forkserver_pid:
        return
    _script_calls_cuda = device.breaks_forked_children()
    preload([])
    if _script_calls_cuda or threading.active_count() > 1:
        return
    resource_tracker.ensure_running()  # before we block the signals: starting it unblocks them
    with socket.socket(socket.AF_UNIX) as listener, stop.signals_blocked():
        with _nameless_socket():
            address = connection.arbitrary_address("AF_UNIX")  # type: ignore[attr-defined]
            listener.bind(address)
            _server._forkserver_address = address
        listener.listen()
        alive_read, alive_write = os.pipe()  # the server exits when the write end closes
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        gc.freeze()  # or the launcher's garbage collector would write to, and so copy, every page
        server_pid = os.fork()
        if server_pid == 0:
            _serve(listener, alive_read, alive_write)
    os.close(alive_read)
    _server._forkserver_alive_fd = alive_write
    _server._forkserver_pid = server_pid
    atexit.register(kill)


def _serve(listener: socket.socket, alive_read: int, alive_write: int) -> NoReturn:
    """Be the fork server, in the copy that `fork_now` has made."""
    try:
        os.close(alive_write)
        # A new worker reads the script from disk again unless `__main__.__file__` equals the
        # script's normalised path. After `python ./loop.py` it does not, because of the "./".
        script = spawn.get_preparation_data("unused").get("init_main_from_path")
        if script:
            sys.modules["__main__"].__file__ = script
        forkserver.main(listener.detach(), alive_read, list(PRELOAD))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def ensure_running() -> bool:
    """Start a fork server as a new interpreter, if none is running. Returns whether it did."""
    if _status() not in (None, psutil.STATUS_ZOMBIE):
        return False
    kill()
    resource_tracker.ensure_running()
    # The server keeps the signals blocked, so that it survives one that is sent to the whole job.
    with stop.signals_blocked(), _same_import_path(), _nameless_socket():
        forkserver.ensure_running()
    atexit.register(kill)
    return True


def pid() -> int | None:
    return _server._forkserver_pid


def wake() -> None:
    """Continue the server if a signal such as SIGSTOP has stopped it.

    That is better than a new server, which would import the code again, edited or not.
    """
    if _status() == psutil.STATUS_STOPPED:
        os.kill(_server._forkserver_pid, signal.SIGCONT)


def kill() -> None:
    """Kill the server, if there is one. Its children live on.

    We do this at exit too. A server would exit by itself, but a second later than we do, as it has
    to unload torch. And multiprocessing would wait for ever for a frozen one.
    """
    if not _server._forkserver_pid:
        return
    deadline = time.monotonic() + _EXIT_TIMEOUT_S
    with contextlib.suppress(ChildProcessError):
        # psutil's wait would not do: it has no limit if a debugger holds on to the dead process.
        while not os.waitpid(_server._forkserver_pid, os.WNOHANG)[0]:
            os.kill(_server._forkserver_pid, signal.SIGKILL)
            if time.monotonic() > deadline:
                break
            time.sleep(0.005)
    os.close(_server._forkserver_alive_fd)
    _server._forkserver_address = None
    _server._forkserver_alive_fd = None
    _server._forkserver_pid = None


def _status() -> str | None:
    if _server._forkserver_pid:
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(_server._forkserver_pid).status()
    return None


@contextlib.contextmanager
def _nameless_socket() -> Iterator[None]:
    """Give a server that starts in this block a socket with no name that a cleaner could remove.

    The socket is made in a private folder. We then open it, delete the folder, and connect through
    /proc/self/fd. That path is also short, and the path of a socket may have only 107 bytes. An
    abstract socket would not do, because any user could connect to it, and run code as us.
    """
    if not Path("/proc/self/fd").is_dir():  # not Linux
        yield
        return
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    previous_folder = config.get("tempdir")
    with _private_folder() as folder:
        descriptor = os.open(folder, os.O_PATH)
        config["tempdir"] = f"/proc/self/fd/{descriptor}"  # where multiprocessing makes sockets
        try:
            yield
            handle = os.open(_server._forkserver_address, os.O_PATH)
            _server._forkserver_address = f"/proc/self/fd/{handle}"
        finally:
            config["tempdir"] = previous_folder
            os.close(descriptor)


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    for parent in "/dev/shm", "/tmp":  # TMPDIR comes last: it may be gone, or hold no sockets
        with contextlib.suppress(OSError):
            return tempfile.TemporaryDirectory(prefix="fork-server-", dir=parent)
    return tempfile.TemporaryDirectory(prefix="fork-server-")


@contextlib.contextmanager
def _same_import_path() -> Iterator[None]:
    """Give a new interpreter that is started in this block our own `sys.path`.

    Otherwise it looks in the current folder first, where any folder named `data` hides our package.
    """
    previous_env = dict(os.environ)
    os.environ.update(PYTHONSAFEPATH="1", PYTHONPATH=os.pathsep.join(sys.path))
    try:
        yield
    finally:
        for name in ("PYTHONSAFEPATH", "PYTHONPATH"):
            del os.environ[name]
        os.environ.update(previous_env)

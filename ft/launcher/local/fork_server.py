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
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing import connection, forkserver, resource_tracker, spawn
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch

from ft.launcher import stop

# torch imports the last two only when it makes an optimizer, or turns on deterministic kernels.
# Each new worker would then have to import them.
PRELOAD = ("ft.exports", "torch._dynamo", "torch._inductor.config")

_servers: set[psutil.Process] = set()  # every fork server that this process has started


def preload(modules: Sequence[str]) -> None:
    """Name more modules to import, for a fork server that starts as a new interpreter."""
    multiprocessing.set_forkserver_preload([*PRELOAD, *modules])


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

    Call this after the script has defined its functions. Call it before you take a lock or ask
    about GPUs, because the workers would inherit either.

    It does nothing if a fork server is running, or if forking is unsafe: when this process has
    other threads, or has initialised CUDA. The launcher then starts a new interpreter instead.
    """
    server: Any = forkserver._forkserver
    if server._forkserver_pid or threading.active_count() > 1 or torch.cuda.is_initialized():
        return
    resource_tracker.ensure_running()  # before we block the signals: starting it unblocks them
    address = connection.arbitrary_address("AF_UNIX")  # type: ignore[attr-defined]
    with socket.socket(socket.AF_UNIX) as listener, stop.signals_blocked():
        listener.bind(address)
        listener.listen()
        alive_read, alive_write = os.pipe()  # the server exits when the write end closes
        sys.stdout.flush()
        gc.freeze()  # or each worker's garbage collector would write to, and so copy, every page
        pid = os.fork()
        if pid == 0:
            _serve(listener, alive_read, alive_write)
    os.close(alive_read)
    # multiprocessing sets these private fields when it starts a server itself. With them it uses
    # our server, and still starts a new one if ours dies.
    server._forkserver_address = address
    server._forkserver_alive_fd = alive_write
    server._forkserver_pid = pid
    _servers.add(psutil.Process(pid))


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


def ensure_running() -> None:
    """Start a fork server as a new interpreter, if none is running."""
    resource_tracker.ensure_running()
    # The server keeps the signals blocked, so that it survives one that is sent to the whole job.
    with stop.signals_blocked(), _same_import_path():
        forkserver.ensure_running()


def remember_server_of(worker: psutil.Process) -> None:
    """Remember the fork server that started `worker`, so that we can kill it when we exit."""
    server = worker.parent()
    if server and server.ppid() == os.getpid():
        _servers.add(server)


@atexit.register
def _kill_servers() -> None:
    """A server would exit by itself, but a second later than we do, as it has to unload torch."""
    for server in _servers:
        with contextlib.suppress(psutil.Error):
            server.kill()
            server.wait(2)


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

"""How launchers find each other: torchelastic's rendezvous, on a file in the run folder."""

import contextlib
import fcntl
import json
import os
import socket
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import IO, Any

import psutil
import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousHandler
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

from ft.errors import InputError
from ft.launcher.config import LaunchConfig
from ft.rundir import RunDir

LOOPBACK = "127.0.0.1"
# A node that dies just as a round completes leaves the others waiting on the store for this long.
_STORE_TIMEOUT = timedelta(seconds=15)
_LAST_CALL = timedelta(seconds=3)  # the wait for more nodes, once there are enough
_MISSED_HEARTBEATS = 5  # of one a second


@contextlib.contextmanager
def roll_call(
    config: LaunchConfig, run: RunDir, settings: dict[str, Any], until: contextlib.ExitStack
) -> Iterator[bool]:
    """Yield whether no other node is live. The others wait while the first is in this block.

    Those that come later must bring the same `settings`, or their ranks would go different ways.
    """
    if config.node_range()[1] == 1:
        yield True
        return
    file = until.enter_context((run.path / "nodes").open("a+"))
    while not _try_lock(file, fcntl.LOCK_EX):
        if _try_lock(file, fcntl.LOCK_SH):
            file.seek(0)
            if content := file.read():
                for key, value in json.loads(content).items():
                    if settings.get(key) != value:
                        raise InputError(
                            f"{key} is {settings.get(key)} here, and {value} on the nodes that "
                            f"are running {run.path}"
                        )
                yield False
                return
            fcntl.flock(file, fcntl.LOCK_UN)  # the first gave up, and one of us takes its place
        time.sleep(0.05)
    file.truncate(0)
    run.rendezvous_file.unlink(missing_ok=True)  # it lists the dead, and may be torn
    yield True
    file.write(json.dumps(settings))
    file.flush()
    fcntl.flock(file, fcntl.LOCK_SH)


def _try_lock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def handler(config: LaunchConfig, run: RunDir, addr: str) -> RendezvousHandler:
    # Otherwise it opens a store on every interface, and reuses it with its stale keys.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    least, most = config.node_range()
    store = dist.HashStore() if most == 1 else dist.FileStore(str(run.rendezvous_file))
    store.set_timeout(_STORE_TIMEOUT)
    return DynamicRendezvousHandler.from_backend(
        "ftgpt",
        store,
        C10dRendezvousBackend(store, "ftgpt"),
        least,
        most,
        local_addr=addr,
        timeout=RendezvousTimeout(last_call=_LAST_CALL),
        keep_alive_interval=1,
        keep_alive_max_attempt=_MISSED_HEARTBEATS,
    )


def address(config: LaunchConfig) -> tuple[str, str]:
    """The address at which other nodes reach this one, and the interface that has it."""
    name = config.addr or (LOOPBACK if config.node_range()[1] == 1 else socket.gethostname())
    try:
        addr = socket.gethostbyname(name)
    except OSError as error:
        raise InputError(
            f"cannot resolve {name}; set launch.addr to this node's address"
        ) from error
    if addr.startswith("127."):
        return addr, socket.if_indextoname(1)
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == addr for entry in addresses):
            return addr, interface
    raise InputError(f"launch.addr: {addr} is not an address of this node")


def open_store(addr: str) -> dist.TCPStore:
    """A store for one generation's workers. Given no socket, it would listen on every interface."""
    listener = socket.create_server((addr, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        addr, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )

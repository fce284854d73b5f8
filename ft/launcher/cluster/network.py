"""The servers that this node runs, and pings to other nodes."""

import contextlib
import socket
import threading
import uuid
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from ft.launcher.node import Node

PING_TIMEOUT_S = 1.5


def split_endpoint(endpoint: str) -> tuple[str, int]:
    """Split HOST:PORT."""
    host, _, port = endpoint.rpartition(":")
    return host, int(port)


def serve_store(addr: str, port: int = 0) -> dist.TCPStore:
    """Start a TCP store that listens only on `addr`. With port 0, the system picks a free port."""
    # We open the socket ourselves, because torch would listen on every interface.
    listener = socket.create_server((addr, port), backlog=socket.SOMAXCONN)
    addr, port = listener.getsockname()
    return dist.TCPStore(
        addr, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class PingServer:
    """Answers each connection with this launcher's id.

    Accepting a connection would prove too little: the kernel does that for a frozen process too.
    """

    def __init__(self, addr: str) -> None:
        self._listener = socket.create_server((addr, 0), backlog=socket.SOMAXCONN)
        self.id = uuid.uuid4().hex
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while self._listener.fileno() >= 0:  # until it is closed
            with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
                connection.sendall(self.id.encode())

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread that waits in `accept`
        self._listener.close()


def ping(node: Node) -> bool:
    """Whether the node's launcher is running, and can be reached from here."""
    try:
        with socket.create_connection((node.addr, node.port), PING_TIMEOUT_S) as connection:
            return connection.recv(len(node.id)) == node.id.encode()
    except OSError:
        return False


def ping_all(nodes: Collection[Node]) -> dict[str, bool]:
    """Ping the nodes at the same time. Returns whether each one answered, by its id."""
    with ThreadPoolExecutor(len(nodes) + 1) as pool:  # + 1, because a pool cannot be empty
        answers = pool.map(ping, nodes)
        return {node.id: answered for node, answered in zip(nodes, answers, strict=True)}


def neighbours(nodes: Collection[Node], me: Node) -> set[Node]:
    """The nodes that are 1, 2, 4, ... places before or after `me`, when all form a ring.

    Each node pings only these. That is enough to find the parts of a split network, and costs each
    node O(log n) pings.
    """
    ring = sorted({*nodes, me})
    position = ring.index(me)
    found = set()
    for power in range(len(ring).bit_length()):
        found.add(ring[(position + 2**power) % len(ring)])
        found.add(ring[(position - 2**power) % len(ring)])
    return found - {me}

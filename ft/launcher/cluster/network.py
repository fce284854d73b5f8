"""The servers that this node runs, and pings to other nodes."""

import contextlib
import math
import socket
import threading
import time
import uuid
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum

import torch.distributed as dist

from ft.launcher.node import Node
from ft.parallel.group import allow_many_connections

PING_TIMEOUT_S = 1.5
# It fills a jumbo frame of 9,000 bytes, and TCP still sends it without waiting for an answer.
_LARGE_MESSAGE = bytes(12_000)
_WAKE_MESSAGE = b"wake"
_FOLDER_QUESTION = b"lacks folder?"
_YES = b"yes"


def split_endpoint(endpoint: str) -> tuple[str, int]:
    """Split HOST:PORT."""
    host, _, port = endpoint.rpartition(":")
    return host, int(port)


def serve_store(addr: str, port: int = 0) -> dist.TCPStore:
    """Start a TCP store that listens only on `addr`. With port 0, the system picks a free port."""
    allow_many_connections()  # every rank, or every launcher, connects to it
    # We open the socket ourselves, because torch would listen on every interface.
    listener = socket.create_server((addr, port), backlog=socket.SOMAXCONN)
    addr, port = listener.getsockname()
    return dist.TCPStore(
        addr, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class Answer(IntEnum):
    """How far a ping got."""

    NONE = 0
    SMALL_PACKETS_ONLY = 1  # as with a wrong MTU. No collective gets through such a link.
    FULL = 2


class PingServer:
    """Answers pings, and notes when another launcher has asked this one to look at the store.

    It answers with this launcher's id, and then sends a large message back. Accepting a connection
    would prove too little: the kernel does that for a frozen process too.
    """

    def __init__(self, addr: str) -> None:
        self._listener = socket.create_server((addr, 0), backlog=socket.SOMAXCONN)
        self.id = uuid.uuid4().hex
        self.port = self._listener.getsockname()[1]
        self.woken_at = -math.inf  # by `time.monotonic`
        self.lacks_folder = False  # whether this launcher cannot use its store in the run folder
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while self._listener.fileno() >= 0:  # until it is closed
            with contextlib.suppress(OSError):
                connection, _ = self._listener.accept()
                # On a thread, so that a bad link to one node delays no answer to another.
                threading.Thread(target=self._answer, args=[connection], daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as reader:
            connection.settimeout(2 * PING_TIMEOUT_S)
            connection.sendall(self.id.encode())
            message = reader.read(len(_LARGE_MESSAGE))
            if message == _WAKE_MESSAGE:
                self.woken_at = time.monotonic()
            elif message == _FOLDER_QUESTION:
                connection.sendall(_YES if self.lacks_folder else b"")
            else:
                connection.sendall(message)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread that waits in `accept`
        self._listener.close()


def probe(node: Node) -> Answer:
    """Ping a node's launcher, first with small packets, and then with large ones both ways."""
    answer = Answer.NONE
    try:
        with _connect(node) as connection, connection.makefile("rb") as reader:
            if reader.read(len(node.id)) != node.id.encode():
                return Answer.NONE
            answer = Answer.SMALL_PACKETS_ONLY
            connection.sendall(_LARGE_MESSAGE)
            is_whole = reader.read(len(_LARGE_MESSAGE)) == _LARGE_MESSAGE
            return Answer.FULL if is_whole else Answer.NONE
    except TimeoutError:
        return answer
    except OSError:
        return Answer.NONE


def ping(node: Node) -> bool:
    """Whether the node's launcher is running, and its ranks could talk to ours."""
    return probe(node) == Answer.FULL


def probe_all(nodes: Collection[Node]) -> dict[str, Answer]:
    """Ping the nodes at the same time. Returns each one's answer, by its id."""
    with ThreadPoolExecutor(len(nodes) + 1) as pool:  # + 1, because a pool cannot be empty
        answers = pool.map(probe, nodes)
        return {node.id: answer for node, answer in zip(nodes, answers, strict=True)}


def ping_all(nodes: Collection[Node]) -> dict[str, bool]:
    return {node_id: answer == Answer.FULL for node_id, answer in probe_all(nodes).items()}


def wake(nodes: Iterable[Node]) -> None:
    """Ask these launchers to look at the store. This does not wait, and may not arrive."""

    def wake_one(node: Node) -> None:
        with contextlib.suppress(OSError), _connect(node) as connection:
            if connection.recv(len(node.id)) == node.id.encode():
                connection.sendall(_WAKE_MESSAGE)

    for node in nodes:
        threading.Thread(target=wake_one, args=[node], daemon=True).start()


def lacking_folder(nodes: Collection[Node]) -> set[str]:
    """Ask these launchers at the same time. Returns the ids of those that lack the run folder."""

    def ask(node: Node) -> bool:
        with contextlib.suppress(OSError), _connect(node) as connection:
            connection.sendall(_FOLDER_QUESTION)
            connection.shutdown(socket.SHUT_WR)
            with connection.makefile("rb") as reader:
                return reader.read() == node.id.encode() + _YES
        return False

    with ThreadPoolExecutor(len(nodes) + 1) as pool:
        return {node.id for node, says in zip(nodes, pool.map(ask, nodes), strict=True) if says}


def _connect(node: Node) -> socket.socket:
    return socket.create_connection((node.addr, node.port), PING_TIMEOUT_S)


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

"""Pings between launchers. Each question and each answer is signed."""

import contextlib
import math
import secrets
import socket
import threading
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from typing import BinaryIO

from ft.launcher.cluster.signing import SIGNATURE_BYTES, Signer
from ft.launcher.node import Node

PING_TIMEOUT_S = 1.5
# It fills a jumbo frame of 9,000 bytes, and TCP still sends it without waiting for an answer.
_LARGE_MESSAGE = bytes(12_000)
_NONCE_BYTES = 16
_PING, _WAKE, _LACKS_FOLDER = b"p", b"w", b"f"  # the questions
_YES, _NO = b"y", b"n"


class Answer(IntEnum):
    """How far a ping got."""

    NONE = 0
    SMALL_PACKETS_ONLY = 1  # as with a wrong MTU. No collective gets through such a link.
    FULL = 2


class Pings:
    """Answers the other launchers' pings, and sends this one's.

    Accepting a connection would prove too little: the kernel does that for a frozen process too.
    So a launcher signs the question's nonce with its own id, and sends a large message back.
    """

    def __init__(self, addr: str, signer: Signer) -> None:
        self._listener = socket.create_server((addr, 0), backlog=socket.SOMAXCONN)
        self._signer = signer
        self.id = uuid.uuid4().hex
        self.port = self._listener.getsockname()[1]
        self.woken_at = -math.inf  # when we were last asked to look at the store
        self.lacks_folder = False  # whether this launcher cannot use its store in the run folder
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread that waits in `accept`
        self._listener.close()

    # Answering

    def _serve(self) -> None:
        while self._listener.fileno() >= 0:  # until it is closed
            with contextlib.suppress(OSError):
                connection, _ = self._listener.accept()
                # On a thread, so that a bad link to one node delays no answer to another.
                threading.Thread(target=self._answer, args=[connection], daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as reader:
            connection.settimeout(2 * PING_TIMEOUT_S)
            question, nonce = reader.read(1), reader.read(_NONCE_BYTES)
            asked = question + nonce + self.id.encode()
            if not self._signer.is_signed(asked, reader.read(SIGNATURE_BYTES)):
                return
            if question == _WAKE:
                self.woken_at = time.monotonic()
            answer = _NO if question == _LACKS_FOLDER and not self.lacks_folder else _YES
            connection.sendall(self._signer.signature(answer + asked))
            if question == _PING:
                connection.sendall(reader.read(len(_LARGE_MESSAGE)))

    # Asking

    @contextlib.contextmanager
    def _ask(self, node: Node, question: bytes) -> Iterator[tuple[socket.socket, BinaryIO]]:
        """Yield the open connection if the node answers yes. Otherwise raise an OSError."""
        nonce = secrets.token_bytes(_NONCE_BYTES)
        asked = question + nonce + node.id.encode()
        connection = socket.create_connection((node.addr, node.port), PING_TIMEOUT_S)
        with connection, connection.makefile("rb") as reader:
            connection.sendall(question + nonce + self._signer.signature(asked))
            if not self._signer.is_signed(_YES + asked, reader.read(SIGNATURE_BYTES)):
                raise ConnectionRefusedError
            yield connection, reader

    def _says_yes(self, node: Node, question: bytes) -> bool:
        with contextlib.suppress(OSError), self._ask(node, question):
            return True
        return False

    def probe(self, node: Node) -> Answer:
        """Ping a node's launcher, first with small packets, and then with large ones both ways."""
        answer = Answer.NONE
        try:
            with self._ask(node, _PING) as (connection, reader):
                answer = Answer.SMALL_PACKETS_ONLY
                connection.sendall(_LARGE_MESSAGE)
                is_whole = reader.read(len(_LARGE_MESSAGE)) == _LARGE_MESSAGE
                return Answer.FULL if is_whole else Answer.NONE
        except TimeoutError:
            return answer
        except OSError:
            return Answer.NONE

    def ping(self, node: Node) -> bool:
        """Whether the node's launcher is running, and its ranks could talk to ours."""
        return self.probe(node) == Answer.FULL

    def probe_all(self, nodes: Collection[Node]) -> dict[str, Answer]:
        """Ping the nodes at the same time. Returns each one's answer, by its id."""
        with ThreadPoolExecutor(len(nodes) + 1) as pool:  # + 1, because a pool cannot be empty
            answers = pool.map(self.probe, nodes)
            return {node.id: answer for node, answer in zip(nodes, answers, strict=True)}

    def ping_all(self, nodes: Collection[Node]) -> dict[str, bool]:
        return {node_id: answer == Answer.FULL for node_id, answer in self.probe_all(nodes).items()}

    def wake(self, nodes: Iterable[Node]) -> None:
        """Ask these launchers to look at the store. This does not wait, and may not arrive."""
        for node in nodes:
            threading.Thread(target=self._says_yes, args=[node, _WAKE], daemon=True).start()

    def lacking_folder(self, nodes: Collection[Node]) -> set[str]:
        """Ask these launchers at the same time. Returns the ids of those without the run folder."""
        with ThreadPoolExecutor(len(nodes) + 1) as pool:
            answers = pool.map(lambda node: self._says_yes(node, _LACKS_FOLDER), nodes)
            return {node.id for node, says in zip(nodes, answers, strict=True) if says}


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

"""The launchers' store on a c10d TCP server, at `launch.endpoint`."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from ft.launcher.cluster import network

T = TypeVar("T")

CALL_TIMEOUT_S = 5.0
# torch looks the server up in DNS for each connection, and each lost answer costs the resolver 5 s.
_CONNECT_TIMEOUT_S = 12.0


class TcpStore:
    """A `store.Backend` on a server. Several launches can use one, each under its own id."""

    def __init__(self, endpoint: str, launch_id: str) -> None:
        self._endpoint = endpoint
        self._launch_id = launch_id
        self._client: dist.Store | None = None

    def read(self, key: str) -> bytes | None:
        return self._call(lambda client: client.get(key) if client.check([key]) else None)

    def write_once(self, key: str, value: bytes) -> bool:
        return self._call(lambda client: client.compare_set(key, "", value.decode())) == value

    def overwrite(self, key: str, value: bytes) -> None:
        self._call(lambda client: client.set(key, value.decode()))

    def add(self, key: str, line: bytes) -> None:
        self._call(lambda client: client.append(key, f"{line.decode()}\n"))  # type: ignore[attr-defined]

    def read_added(self, key: str) -> list[bytes]:
        return (self.read(key) or b"").splitlines()

    def close(self) -> None:
        self._client = None

    def connect(self) -> dist.Store:
        host, port = network.split_endpoint(self._endpoint)
        # Fail here if nobody listens. torch would try again and again, and fill the terminal.
        socket.create_connection((host, port), CALL_TIMEOUT_S).close()
        timeout = timedelta(seconds=_CONNECT_TIMEOUT_S)
        client = dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False)
        client.set_timeout(timedelta(seconds=CALL_TIMEOUT_S))
        return dist.PrefixStore(self._launch_id, client)

    def _call(self, action: Callable[[dist.Store], T]) -> T:
        def connect_and_call() -> T:
            client = self._client or self.connect()
            self._client = client
            return action(client)

        try:
            # On a thread, because torch's client waits for a frozen server whatever its timeout is.
            return in_background(connect_and_call).result(CALL_TIMEOUT_S)
        except (OSError, RuntimeError) as error:
            self._client = None  # the next call connects again
            reason = str(error).partition("\n")[0] or "it does not answer"
            raise OSError(f"launch.endpoint={self._endpoint}: {reason}") from error


def in_background(action: Callable[[], T]) -> Future[T]:
    """Run a call that may never return, on a daemon thread.

    An executor would not do, because Python waits for an executor's threads when it exits.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome

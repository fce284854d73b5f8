"""The store that the launchers share: JSON values in a c10d store, in a folder or on a TCP server.

The launchers agree by one rule: the first value that is written to a key stays. Nothing here takes
a lock, so a node that freezes or dies at any point cannot hold up another.
"""

import json
import socket
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from ft.launcher.cluster import network
from ft.launcher.cluster.folder_store import FolderStore

T = TypeVar("T")

# If a node dies just as a rendezvous completes, the others wait this long for its keys.
STORE_TIMEOUT_S = 5.0
# torch looks the server up in DNS for each connection, and each lost answer costs the resolver 5 s.
_CONNECT_TIMEOUT_S = 12.0


class Store:
    """JSON values in any c10d store. Each method raises OSError while the store is out of reach.

    Args:
        connect: Opens a new connection to the c10d store, with the given prefix for its keys.
        endpoint: The HOST:PORT of the server, if there is one. Calls to a server can time out.
    """

    def __init__(self, connect: Callable[[str], dist.Store], endpoint: str | None = None) -> None:
        self.connect = connect
        self._endpoint = endpoint
        self._client: dist.Store | None = None

    @classmethod
    def in_folder(cls, folder: Path) -> "Store":
        return cls(lambda prefix: FolderStore(folder / prefix, STORE_TIMEOUT_S))

    @classmethod
    def at_endpoint(cls, endpoint: str, launch_id: str) -> "Store":
        """A store on a TCP server. Several launches can use one server, each under its own id."""

        def connect(prefix: str) -> dist.Store:
            host, port = network.split_endpoint(endpoint)
            # Fail here if nobody listens. torch would try again and again, and fill the terminal.
            socket.create_connection((host, port), STORE_TIMEOUT_S).close()
            timeout = timedelta(seconds=_CONNECT_TIMEOUT_S)
            client = dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False)
            client.set_timeout(timedelta(seconds=STORE_TIMEOUT_S))
            return dist.PrefixStore(f"{launch_id}/{prefix}", client)

        return cls(connect, endpoint)

    @property
    def is_in_folder(self) -> bool:
        return self._endpoint is None

    def has(self, key: str) -> bool:
        return self._call(lambda client: client.check([key]))

    def read(self, key: str) -> Any:
        """The key's value, or None if it is not set."""
        text = self._call(lambda client: client.get(key) if client.check([key]) else None)
        return json.loads(text)["value"] if text else None

    def write_once(self, key: str, value: Any) -> bool:
        """Set the key, unless it is set already. Returns whether this call was the first."""
        # Another node may write an equal value. The nonce shows whose write was the first.
        text = json.dumps({"value": value, "nonce": uuid.uuid4().hex})
        return self._call(lambda client: client.compare_set(key, "", text)) == text.encode()

    def overwrite(self, key: str, value: Any) -> None:
        self._call(lambda client: client.set(key, json.dumps({"value": value})))

    def add(self, key: str, value: Any) -> None:
        """Add a value to the key's collection, which is read in one call however large it is."""
        line = json.dumps(value) + "\n"
        self._call(lambda client: client.append(key, line))  # type: ignore[attr-defined]

    def read_added(self, key: str) -> list[Any]:
        """The values that were added to the key, in no certain order."""

        def read(client: dist.Store) -> bytes:
            if isinstance(client, FolderStore):
                return client.appended(key)
            return client.get(key) if client.check([key]) else b""

        return [json.loads(line) for line in self._call(read).splitlines()]

    def close(self) -> None:
        self._client = None

    def _call(self, action: Callable[[dist.Store], T]) -> T:
        def connect_and_call() -> T:
            client = self._client or self.connect("")
            self._client = client
            return action(client)

        if not self._endpoint:
            return connect_and_call()
        try:
            # On a thread, because torch's client waits for a frozen server whatever its timeout is.
            return in_background(connect_and_call).result(STORE_TIMEOUT_S)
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

"""The store that the launchers share: signed JSON values, in a folder or on a TCP server.

The launchers agree by one rule: the first value that is written to a key stays. Nothing here takes
a lock, so a node that freezes or dies at any point cannot hold up another.
"""

import hmac
import json
import uuid
from typing import Any, Protocol

from ft.launcher.cluster.signing import Signer


class Backend(Protocol):
    """Keeps bytes by key. `Store` describes the methods."""

    def read(self, key: str) -> bytes | None: ...
    def write_once(self, key: str, value: bytes) -> bool: ...
    def overwrite(self, key: str, value: bytes) -> None: ...
    def add(self, key: str, line: bytes) -> None: ...
    def read_added(self, key: str) -> list[bytes]: ...
    def close(self) -> None: ...


class NotSigned(OSError):
    """A key has a value that no launcher with our secret has written."""


class Store:
    """Each method raises OSError while the store is out of reach.

    Args:
        backend: Where the values are kept.
        signer: Signs each value, together with its key.
        scope: Is signed too, so that a value of another launch does not count in this one.
    """

    def __init__(self, backend: Backend, signer: Signer, scope: str) -> None:
        self._backend = backend
        self._signer = signer
        self._scope = scope

    def read(self, key: str) -> Any:
        """The key's value, or None if it is not set."""
        line = self._backend.read(key)
        if line is None:
            return None
        if not self._is_signed(key, line):
            raise NotSigned(f"its key {key} was not written by a launcher of this job")
        return _value_in(line)

    def write_once(self, key: str, value: Any) -> bool:
        """Set the key, unless it is set already. Returns whether this call was the first."""
        return self._backend.write_once(key, self._signed(key, value))

    def overwrite(self, key: str, value: Any) -> None:
        self._backend.overwrite(key, self._signed(key, value))

    def add(self, key: str, value: Any) -> None:
        """Add a value to the key's collection, which is read in one call however large it is."""
        self._backend.add(key, self._signed(key, value))

    def read_added(self, key: str) -> list[Any]:
        """The values that this job's launchers have added to the key, in no certain order."""
        lines = self._backend.read_added(key)
        return [_value_in(line) for line in lines if self._is_signed(key, line)]

    def _signed(self, key: str, value: Any) -> bytes:
        # Another node may write an equal value. The nonce shows whose write was the first.
        return self._line(key, json.dumps({"value": value, "nonce": uuid.uuid4().hex}).encode())

    def _is_signed(self, key: str, line: bytes) -> bool:
        return hmac.compare_digest(line, self._line(key, line.partition(b" ")[2]))

    def _line(self, key: str, text: bytes) -> bytes:
        signature = self._signer.signature(f"{self._scope} {key} ".encode() + text)
        return signature.hex().encode() + b" " + text


def _value_in(line: bytes) -> Any:
    return json.loads(line.partition(b" ")[2])["value"]

"""Signs what the launchers send, so that only the run folder's owner can join or steer a job."""

import hmac
import secrets
from pathlib import Path

from ft.base import durable

SIGNATURE_BYTES = 32


class Signer:
    """Signs with the secret in a run folder, and makes that secret if there is none yet."""

    def __init__(self, run_folder: Path) -> None:
        file = run_folder / "secret" / "key"
        file.parent.mkdir(mode=0o700, exist_ok=True)
        if not durable.exists_now(file):
            durable.write_if_absent(file, secrets.token_bytes(SIGNATURE_BYTES))
        self._secret = file.read_bytes()

    def signature(self, message: bytes) -> bytes:
        return hmac.digest(self._secret, message, "sha256")

    def is_signed(self, message: bytes, signature: bytes) -> bool:
        return hmac.compare_digest(self.signature(message), signature)

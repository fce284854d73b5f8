"""Tells a server that is away from one that says "no such thing", and retries the first kind."""

import errno
import http.client
import socket
import time
import urllib.error
from collections.abc import Callable
from typing import TypeVar

from ft.base.errors import Stopped
from ft.base.retry import retry

T = TypeVar("T")

RETRY_AFTER_S = (1.0, 2.0, 4.0, 8.0, 15.0)
_NETWORK_ERRORS = (ConnectionError, TimeoutError, socket.gaierror, http.client.IncompleteRead)
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)


class UnreachableError(Stopped):
    """A server has not answered. The settings may be right, so the same command may work later."""


def raise_if_outage(error: BaseException, what: str) -> None:
    """Raise UnreachableError, which names `what`, if an outage has caused `error`."""
    if cause := _outage_behind(error):
        first_line = str(cause).strip().partition("\n")[0] or type(cause).__name__
        raise UnreachableError(f"cannot reach {what}: {first_line}") from error


def retrying(fetch: Callable[[], T]) -> T:
    """Call `fetch`, and try again for half a minute while it fails because of an outage."""
    deadline = time.monotonic() + sum(RETRY_AFTER_S)

    def may_pass(error: Exception) -> bool:
        # The library may have spent the time on tries of its own.
        return bool(_outage_behind(error)) and time.monotonic() <= deadline

    return retry(fetch, RETRY_AFTER_S, may_pass)


def _outage_behind(error: BaseException | None) -> BaseException | None:
    """Follow an error's causes. The libraries report an outage as a file that was not found."""
    while error:
        # By name, because huggingface_hub's versions have their errors from different packages.
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if "OfflineModeIsEnabled" in kinds:
            return None  # the user has asked for that, so waiting would not help
        if isinstance(error, urllib.error.HTTPError):
            status = error.code
        else:
            status = getattr(getattr(error, "response", None), "status_code", 0)
        if status >= 400:
            return error if status >= 500 or status in (408, 429) else None
        has_no_route = isinstance(error, OSError) and error.errno in _NO_ROUTE
        if has_no_route or isinstance(error, _NETWORK_ERRORS) or "TransportError" in kinds:
            return error
        error = error.__cause__ or error.__context__
    return None

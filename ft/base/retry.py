"""Tries a call again after an error that may pass."""

import random
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def retry(
    call: Callable[[], T], pauses_s: Iterable[float], may_pass: Callable[[Exception], object]
) -> T:
    """Return `call()`. After each error that `may_pass`, make the next pause and call it again.

    The error of the last try is raised as it is.
    """
    for pause_s in pauses_s:
        try:
            return call()
        except Exception as error:
            if not may_pass(error):
                raise
        # The ranks must not all try again at once. Training's own generator is left alone.
        time.sleep(pause_s * random.SystemRandom().uniform(0.75, 1.25))
    return call()

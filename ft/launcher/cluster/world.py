"""All that the protocol can see and do: a clock, a store, a network and a log.

`cluster.py` passes in the real ones. The tests pass in simulated ones, and so run many launchers
through crashes, freezes and splits with no process and no waiting.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ft.launcher.cluster.pings import Pings
from ft.launcher.cluster.store import Store


@dataclass(frozen=True)
class World:
    """One launcher's surroundings.

    Args:
        now: This machine's own clock, in seconds. It is never compared with another machine's.
        store: The values that all launchers share.
        store_is_in_folder: Whether each call on the store costs a shared file system something.
        pings: Asks other launchers whether they are alive, and wakes them.
        serve_workers: Starts the store in which the workers of a group meet. Returns its port.
        log_event: Appends an event to the run's log.
    """

    now: Callable[[], float]
    store: Store
    store_is_in_folder: bool
    pings: Pings
    serve_workers: Callable[[], int]
    log_event: Callable[..., None]

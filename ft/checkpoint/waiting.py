"""Waiting for the slowest rank's transfer, without looking hung.

A rank that waits in a collective has no heartbeat, so the watchdog would end a transfer that is
long but alive. Here the ranks meet twice a second, and those that only wait record progress each
time. A rank that is at work must record its own, so a transfer that hangs is still found.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from ft.base.errors import outcome_of, value_of
from ft.parallel.group import Group
from ft.watchdog import heartbeat

T = TypeVar("T")

_MEET_EVERY_S = 0.5


def wait_for_all(group: Group, job: Future[Any] | None, *, is_watched: bool = False) -> None:
    """Wait until every rank's job has ended. Every rank must call this.

    Args:
        group: The ranks.
        job: This rank's job, if it has one.
        is_watched: The job has a heartbeat section of its own, so this thread only waits.
    """
    while True:
        is_done = job is None or bool(wait([job], _MEET_EVERY_S).done)
        if all(group.gather(is_done)):
            return
        if is_done or is_watched:
            heartbeat.tick()


def gather_slowly(group: Group, work: Callable[[], T]) -> list[T]:
    """Like `group.gather(work())`, for work that may take long on some ranks.

    `work` runs on a thread, and must use no collective. It calls `heartbeat.tick` as it goes on,
    as `Storage` does. A `Fatal` error on one rank is raised on all.
    """
    outcomes = group.gather(_outcome_of(group, work))
    return [value_of(outcome) for outcome in outcomes]


def lead_slowly(group: Group, work: Callable[[], T]) -> T:
    """Like `group.lead(work)`, for work that may take long. See `gather_slowly`."""
    return value_of(group.broadcast(_outcome_of(group, work if group.rank == 0 else lambda: None)))


def _outcome_of(group: Group, work: Callable[[], object]) -> dict[str, Any]:
    thread = ThreadPoolExecutor(1, "checkpoint-read")
    job = thread.submit(outcome_of, work)
    thread.shutdown(wait=False)
    wait_for_all(group, job)
    return job.result()

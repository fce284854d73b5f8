"""What one rank tracks for each tier: its thread, its schedule, and its save in progress."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ft.checkpoint.interval import AutoInterval
from ft.checkpoint.staging import Snapshot
from ft.checkpoint.tiers.memory import Slot
from ft.watchdog import heartbeat


class Vote(NamedTuple):
    """A rank's report on one tier. Once combined, each field is true if it was on any rank."""

    due: bool  # a new save should start at this step
    busy: bool  # the last save is still running
    failed: bool  # the last save has ended with a problem


def flatten_votes(votes: Sequence[Vote]) -> list[bool]:
    """Turn the tiers' votes into one list: every `due`, then every `busy`, then every `failed`."""
    due = [vote.due for vote in votes]
    busy = [vote.busy for vote in votes]
    failed = [vote.failed for vote in votes]
    return due + busy + failed


def unflatten_votes(flags: Sequence[bool]) -> list[Vote]:
    """Undo `flatten_votes`."""
    tiers = len(flags) // len(Vote._fields)
    return [Vote(*flags[index::tiers]) for index in range(tiers)]


class Outcome(NamedTuple):
    """How this rank's part of a save ended."""

    problem: str | None  # a message for the user, or None after a success
    cpu_s: float  # the CPU time that the tier's thread used


class Tier:
    """Runs one tier's saves on this rank, one at a time.

    Args:
        name: `memory`, `peer` or `disk`.
        every: The steps between saves, 0 for no saves, or `auto`.
    """

    def __init__(self, name: str, every: int | str) -> None:
        self.name = name
        self.every = every
        self.auto_interval: AutoInterval | None = None  # set on rank 0, if `every` is `auto`
        self.thread = ThreadPoolExecutor(1, f"checkpoint-{name}")
        # The save in progress. It stays here until all ranks have finished it, not just this one.
        self.pending: Snapshot | None = None
        self.job: Future[Outcome] | None = None
        self.started_at = 0.0
        self.last_complete: Snapshot | None = None  # complete on every rank; RAM tiers only
        self.last_problem: str | None = None  # so that the same warning is not given at every step

    def is_due(self, step: int) -> bool:
        if isinstance(self.every, int):
            return self.every > 0 and step % self.every == 0
        return self.auto_interval is not None and not self.pending and self.auto_interval.due()

    def is_busy(self) -> bool:
        """Return whether this rank's thread is still working on the save."""
        return self.job is not None and not self.job.done()

    def vote(self, due: bool) -> Vote:
        """Return this rank's vote. If the thread raised an exception, this raises it again."""
        if self.job is None:
            return Vote(due, busy=False, failed=False)
        if not self.job.done():
            return Vote(due, busy=True, failed=False)
        return Vote(due, busy=False, failed=bool(self.job.result().problem))

    def slots_in_use(self) -> list[Slot]:
        """Return the slots that must not be overwritten, as far as this tier is concerned."""
        return [snapshot.slot for snapshot in (self.pending, self.last_complete) if snapshot]

    def start(self, snapshot: Snapshot, work: Callable[[], str | None]) -> Future[Outcome]:
        """Run `work`, which saves `snapshot` and returns its problem, on the tier's thread."""

        def timed_work() -> Outcome:
            cpu_before = time.thread_time()
            with heartbeat.background(heartbeat.TIER_PHASES[self.name]):
                problem = work()
                return Outcome(problem, time.thread_time() - cpu_before)

        self.job = self.thread.submit(timed_work)
        self.pending = snapshot
        self.started_at = time.monotonic()
        if self.auto_interval:
            self.auto_interval.started()
        return self.job

    def take_finished(self) -> tuple[Snapshot, Outcome] | None:
        """Free the tier for its next save, and return the one that it had, if any."""
        snapshot = self.pending
        job = self.job
        self.pending = None
        self.job = None
        if snapshot is None or job is None:
            return None
        return snapshot, job.result()

"""Reading a `DataLoader`'s batches by number, ahead of time, in worker processes."""

import collections
import ctypes
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ft.launcher import stop
from ft.parallel.rng import seeded_aside

_PR_SET_PDEATHSIG = 1

Request = tuple[int, Any] | None  # a batch's number and its indices, or nothing to do


class Reader(Dataset[Any]):
    """Makes one batch as its loader would, with the global generators seeded by its number."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self._dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._start_users_worker = loader.worker_init_fn
        self._seed = seed

    def read(self, number: int, indices: Any) -> Any:
        with seeded_aside(self._seed, "batch", number):
            if not self._is_batched:
                return self._collate(self._dataset[indices])
            if read_together := getattr(self._dataset, "__getitems__", None):
                return self._collate(read_together(indices))
            return self._collate([self._dataset[index] for index in indices])

    def __getitem__(self, request: Request) -> Any:
        return self.read(*request) if request else None

    def start_worker(self, number: int) -> None:
        """Tie this worker's life to its rank's. A stop's signal must leave it the last steps."""
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        for each in stop.SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        object.__setattr__(get_worker_info(), "dataset", self._dataset)  # the loop's, not ours
        if self._start_users_worker:
            self._start_users_worker(number)


class Prefetcher:
    """Keeps the workers busy with the batches that a rank will probably ask for next.

    A `DataLoader` answers in order, and takes one new request from its sampler for each answer. Our
    sampler asks for the batch that is wanted now, if the guess was wrong, as it is in an audit.

    Args:
        loader: Has the number of workers, and how far they read ahead.
        reader: What each worker runs.
        indices_of: Returns the data set's indices for a batch's number.
    """

    def __init__(
        self, loader: DataLoader[Any], reader: Reader, indices_of: Callable[[int], Any]
    ) -> None:
        self._loader = loader
        self._reader = reader
        self._indices_of = indices_of
        self._most_ahead = 2 * loader.num_workers * (loader.prefetch_factor or 1)
        self._answers: Iterator[Any] | None = None
        self._asked: collections.deque[int | None] = collections.deque()
        self._ready: dict[int, Any] = {}
        self._needed = 0
        self._guesses: Iterator[int] = iter(())

    def take(self, number: int, oldest: int, later: Iterator[int]) -> Any:
        """Return batch `number`. Those before `oldest` will not be wanted, and `later` ones may."""
        self._ready = {n: batch for n, batch in self._ready.items() if n >= oldest}
        self._guesses = later
        self._needed = number
        if self._answers is None:
            self._answers = self._start()
        while number not in self._ready:
            batch = next(self._answers)
            if (answered := self._asked.popleft()) is not None:
                self._ready[answered] = batch
        return self._ready.pop(number)

    def close(self) -> None:
        self._answers = None  # a DataLoader's iterator ends its workers when it is dropped

    def _start(self) -> Iterator[Any]:
        loader, reader = self._loader, self._reader
        return iter(
            DataLoader(
                reader,
                batch_size=None,
                sampler=iter(self._next_request, ()),
                collate_fn=_unchanged,
                num_workers=loader.num_workers,
                prefetch_factor=loader.prefetch_factor,
                pin_memory=loader.pin_memory,
                timeout=loader.timeout,
                worker_init_fn=reader.start_worker,
                # A rank's own default is the launcher's fork server. The loop's was `fork`.
                multiprocessing_context=loader.multiprocessing_context or "fork",
                generator=torch.Generator(),  # or it would draw from the global one
            )
        )

    def _next_request(self) -> Request:
        def is_new(number: int) -> bool:
            return number not in self._ready and number not in self._asked

        number = None
        if is_new(self._needed):
            number = self._needed
        elif len(self._ready) + len(self._asked) < self._most_ahead:
            number = next(filter(is_new, self._guesses))
        self._asked.append(number)
        return None if number is None else (number, self._indices_of(number))


def _unchanged(batch: Any) -> Any:
    return batch

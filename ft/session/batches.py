"""A map-style `DataLoader` as a function of the position.

An iterator has state, and each rank would have its own. Here the batches of all epochs are
numbered, and a batch follows from its number alone: the epoch's order is drawn from the epoch's
number, and the data set's random transforms from the batch's. So neither the rank that reads it nor
the number of the loader's workers changes a bit. `prefetch.py` runs those workers.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ft.base.checksums import checksum
from ft.base.errors import InputError
from ft.parallel.group import Group
from ft.parallel.rng import seed_for, seeded_aside
from ft.session.prefetch import Prefetcher, Reader

_BATCHES_COMPARED = 64  # of the first epoch, to see whether its order can be drawn again


class MicroBatch(NamedTuple):
    """The micro-batch that a rank is computing, and the positions around it."""

    position: int
    size: int
    step_position: int  # that of the step's first micro-batch, on any rank
    later: Iterator[int]  # those of this rank's next ones, if the coming steps are like this one


class Batches:
    """The batches of a `DataLoader`, epoch after epoch. `Session.batches` makes it.

    Each epoch has the batches that the loader would give, with a short last one unless it drops
    that. Every batch takes up `size` positions.

    Attributes:
        size: The loader's batch size. Give it to `step.micro_batches` too.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        seed: int,
        group: Group,
        current: Callable[[], MicroBatch | None],
    ) -> None:
        _check_kind(loader)
        self._dataset = loader.dataset
        self._seed = seed
        self._group = group
        self._current = current
        self._sampler: Any = (
            loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        )
        self.size: int = getattr(self._sampler, "batch_size", None) or 1
        self._order_of = functools.lru_cache(maxsize=2)(self._draw_order)
        self._length = len(self._order_of(0))
        self._check_order()
        self._reader = Reader(loader, seed)
        self._prefetcher = None
        if loader.num_workers:
            self._prefetcher = Prefetcher(loader, self._reader, self._indices)

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return self._length

    def at(self, position: int) -> Any:
        """Return the batch at `position`, which is `step.position` in the loop over micro-batches.

        For an evaluation, batch number n of the first epoch is at `n * size`.
        """
        number = position // self.size
        current = self._current()
        if current and current.position == position:
            if current.size != self.size:
                raise InputError(
                    f"the loader's batches have {self.size} samples, and this step's have "
                    f"{current.size}. Call step.micro_batches(count, size={self.size})"
                )
            oldest = current.step_position // self.size
            later: Iterator[int] = (each // self.size for each in current.later)
        else:  # the ranks take turns, as in an evaluation
            oldest = number
            later = itertools.count(number + self._group.size, self._group.size)
        if self._prefetcher is None:
            return self._reader.read(number, self._indices(number))
        return self._prefetcher.take(number, oldest, later)

    def check_not_in(self, state: Mapping[str, Any]) -> None:
        """Refuse a data set that is a part of `state`, if workers have their own copies of it."""
        if self._prefetcher and any(part is self._dataset for part in state.values()):
            raise InputError(
                "the loader's workers would never see a change to its data set, which is in the "
                "state. Give the loader num_workers=0, or make that change to each batch instead"
            )

    def close(self) -> None:
        """End the loader's workers."""
        if self._prefetcher:
            self._prefetcher.close()

    def _indices(self, number: int) -> Any:
        epoch, index = divmod(number, self._length)
        order = self._order_of(epoch)
        if len(order) != self._length:
            raise InputError(
                f"the loader has {len(order)} batches in epoch {epoch}, and {self._length} in "
                "epoch 0. Give its sampler the same number in each"
            )
        return order[index]

    def _draw_order(self, epoch: int) -> list[Any]:
        """Run the loader's sampler for one epoch, with all its randomness from the run's seed."""
        with seeded_aside(self._seed, "epoch", epoch):
            for sampler in self._sampler, getattr(self._sampler, "sampler", None):
                if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                    generator.manual_seed(seed_for(self._seed, "epoch", epoch))
                if set_epoch := getattr(sampler, "set_epoch", None):
                    set_epoch(epoch)
            return list(self._sampler)

    def _check_order(self) -> None:
        """Refuse a sampler that has randomness of its own, or gives each rank another share."""
        if not self._length:
            raise InputError("the loader has no batch. Give it more data, or a lower batch_size")
        draws = self._order_of(0), self._draw_order(0)
        ours = [checksum(repr(order[:_BATCHES_COMPARED])) for order in draws]
        if len({each for theirs in self._group.gather(ours) for each in theirs}) > 1:
            raise InputError(
                "the loader's sampler gives another order on each rank or at each call. Use "
                "shuffle=True, or draw the order from the global generators, for all of the data"
            )


def _check_kind(loader: DataLoader[Any]) -> None:
    if not isinstance(loader, DataLoader):
        raise InputError(f"session.batches() needs a DataLoader, not a {type(loader).__name__}")
    if isinstance(loader.dataset, IterableDataset):
        raise InputError(
            "an IterableDataset cannot be read by position. Give the loader a data set with "
            "__len__ and __getitem__"
        )
    if isinstance(loader.sampler, DistributedSampler):
        raise InputError(
            "a DistributedSampler depends on the number of ranks. Give the loader shuffle=True "
            "in its place: the session shares the batches among the ranks"
        )

"""Noticing that the saved state changes when it must not, by hashing it before and after."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

from torch.distributed.tensor import DTensor
from torch.nn import Module

from ft.base.checksums import checksum
from ft.checkpoint.format.state import Parts, State
from ft.parallel.sharding import local_rows
from ft.parallel.tensor_hash import TensorHash


class StateWatch:
    """Watches this rank's sharded state, such as the weights and the moments."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._hash: str | None = None
        self._has_changed = False  # in a block of `watching`

    @property
    def has_begun(self) -> bool:
        return self._hash is not None

    def begin(self) -> None:
        self._hash = self._hash_sharded()

    def end(self) -> tuple[bool, str]:
        """Return whether the state has changed since `begin` or in `watching`, and its hash."""
        now = self._hash_sharded()
        has_changed = self._has_changed or self._hash != now
        self._hash = None
        return has_changed, now

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = self._hash_sharded()
        yield
        self._has_changed |= before != self._hash_sharded()

    def hash_unsharded(self) -> str:
        """Hash such state as a loop's own counters, which an audit's passes must not change."""
        # A model's buffers are left out. `Gradients.repeat` puts them back.
        state = State({k: part for k, part in self._parts.items() if not isinstance(part, Module)})
        tensors = [t.cpu() for t in state.tensors.values() if not isinstance(t, DTensor)]
        return checksum([state.frozen_values(), TensorHash(tensors).hexdigest()])

    def _hash_sharded(self) -> str:
        tensors = State(self._parts).tensors.values()
        return TensorHash(local_rows(t) for t in tensors if isinstance(t, DTensor)).hexdigest()


def differing_replicas(hashes: Sequence[str], shards: int) -> list[int]:
    """Given each rank's hash, find a shard whose replicas differ, and return the suspect ranks.

    Those are the ranks outside the majority, or all that have the shard if there is none.
    """
    for shard in range(shards):
        ranks = range(shard, len(hashes), shards)
        ((usual, count),) = collections.Counter(hashes[shard::shards]).most_common(1)
        if count < len(ranks):
            has_majority = count > len(ranks) / 2
            return [rank for rank in ranks if hashes[rank] != usual or not has_majority]
    return []

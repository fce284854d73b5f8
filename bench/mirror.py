"""Lets one process be rank 0 of many, on torch's fake process group, and counts its collectives.

Every other rank is taken to do just what this one does. Nothing is sent, so no time is spent on a
network.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from ft.checkpoint import catalog
from ft.checkpoint.catalog import SlotLine
from ft.parallel.group import Group

RANKS_ON_A_NODE = 8
# These move weights, gradients and shards. The others are bookkeeping.
_OF_TENSORS = ("all_gather_single", "all_gather_into_tensor", "all_to_all_single", "recv")
_OTHERS = ("all_gather", "all_reduce", "broadcast")


@contextlib.contextmanager
def as_rank_0_of(size: int) -> Iterator[collections.Counter[str]]:
    """Yield the running counts of `collectives`, and of the `tensors` and `bookkeeping` bytes."""
    counts: collections.Counter[str] = collections.Counter()
    nodes = tuple(rank // RANKS_ON_A_NODE for rank in range(size))
    group = Group(0, size, torch.device("cpu"), "node", nodes)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    with contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group)

        def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
            original = getattr(owner, name)
            replacement = functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k))
            stack.enter_context(mock.patch.object(owner, name, replacement))

        sent: dict[int, Tensor] = {}  # by tag. A peer sends us what we send it.
        wrap(Group, "join", lambda *_: group)
        wrap(Group, "exchange_rows", _with_every_ranks_rows)
        wrap(catalog, "list_node", _with_every_ranks_slots)
        wrap(catalog, "snapshots_in", _with_every_nodes_shards)
        wrap(dist, "new_group", lambda make, *a, backend=None, **k: make(*a, **k))
        wrap(dist, "all_to_all_single", lambda _, received, *__, **___: received.zero_())
        wrap(
            dist,
            "isend",
            lambda _, tensor, _to, _group, tag: sent.update({tag: tensor}) or mock.Mock(),
        )
        wrap(dist, "recv", lambda _, tensor, _from, _group, tag: tensor.copy_(sent[tag]))
        for name in filter(functools.partial(hasattr, dist), _OF_TENSORS + _OTHERS):
            wrap(dist, name, functools.partial(_counted, counts, name))
        yield counts


def _counted(
    counts: collections.Counter[str], name: str, call: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """A collective's first argument is what this rank receives."""
    first = args[0] if args else next(iter(kwargs.values()))
    received = first if isinstance(first, list) else [first]
    is_tensors = name in _OF_TENSORS or received[0].is_floating_point()
    counts["collectives"] += 1
    counts["tensors" if is_tensors else "bookkeeping"] += sum(each.nbytes for each in received)
    return call(*args, **kwargs)


def _with_every_ranks_rows(
    exchange: Callable[..., Any],
    group: Group,
    rows: Tensor,
    numbers: Sequence[int],
    *args: Any,
    **kwargs: Any,
) -> Any:
    table, votes = exchange(group, rows, numbers, *args, **kwargs)
    return table.copy_(rows[:1]), votes


def _with_every_ranks_slots(list_node: Callable[..., Any], *args: Any) -> Any:
    lines, problems = list_node(*args)
    return [line._replace(shard=n) for line in lines for n in range(RANKS_ON_A_NODE)], problems


def _with_every_nodes_shards(
    snapshots_in: Callable[..., Any], lines: Iterable[tuple[int, SlotLine]]
) -> Any:
    return snapshots_in(
        (node, line._replace(shard=(node * RANKS_ON_A_NODE + line.shard) % line.shards))
        for node, line in lines
    )

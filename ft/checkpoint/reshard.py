"""Resharding: loading shards that one number of ranks saved into any other number of ranks.

Each saved shard has been read by one rank, its holder, or under HSDP by several. The nearest holder
sends each rank just the rows that it needs. So no rank ever has more in memory than the shards that
it holds and its own rows.
"""

import bisect
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ft.checkpoint.format import shards
from ft.parallel.group import Group
from ft.parallel.sharding import local_rows, rows_of

Piece = tuple[str, slice]  # a tensor's name, and some of its rows within one shard
Holders = Sequence[Sequence[int]]  # for each saved shard, the ranks that have read it, in order


def overlaps(
    lengths: Mapping[str, int], rank: int, size: int, other_size: int
) -> dict[int, list[Piece]]:
    """Split one shard by where its rows belong when the tensors are sharded another way.

    Args:
        lengths: The number of rows in each whole tensor.
        rank: The shard to split.
        size: The number of shards in the sharding that it belongs to.
        other_size: The number of shards in the other sharding.

    Returns:
        For each shard of the other sharding, the pieces that the two have in common. The rows are
        counted from the start of shard `rank`.
    """
    pieces: dict[int, list[Piece]] = {}
    for name, length in sorted(lengths.items()):
        our_rows = rows_of(length, rank, size)
        if not our_rows:
            continue
        stride = len(rows_of(length, 0, other_size))  # the rows in a full shard of the other
        for other in range(our_rows[0] // stride, our_rows[-1] // stride + 1):
            start = max(other * stride - our_rows.start, 0)
            stop = min((other + 1) * stride - our_rows.start, len(our_rows))
            pieces.setdefault(other, []).append((name, slice(start, stop)))
    return pieces


@torch.no_grad()
def load(
    tensors: Mapping[str, Tensor],
    holders: Holders,
    held: Mapping[int, shards.Buffer],
    group: Group,
) -> None:
    """Fill `tensors` in place from the saved shards. Every rank must call this.

    Args:
        tensors: The tensors to fill, by name.
        holders: The ranks that have read each saved shard.
        held: The bytes of the shards that this rank has read, by shard number.
        group: The ranks.
    """
    tensors = {name: tensor for name, tensor in sorted(tensors.items()) if tensor.numel()}
    local = {name: local_rows(tensor) for name, tensor in tensors.items()}
    lengths = {name: len(tensor) for name, tensor in tensors.items() if isinstance(tensor, DTensor)}
    saved = {shard: shards.views(content) for shard, content in held.items()}

    # Every rank posts all its receives before it sends, so that no two wait for each other.
    needed = overlaps(lengths, group.shard, group.shards, len(holders))
    receives = []
    for shard, pieces in needed.items():
        if (holder := _nearest(holders[shard], group.rank)) != group.rank:
            targets = _select(local, pieces)
            message = _empty_message(targets)
            receives.append((dist.irecv(message, holder, tag=shard), message, targets))

    for shard, saved_tensors in saved.items():
        pieces_by_new_shard = overlaps(lengths, shard, len(holders), group.shards)
        for rank in range(group.size):
            pieces = pieces_by_new_shard.get(rank % group.shards, [])
            if not pieces or _nearest(holders[shard], rank) != group.rank:
                continue
            sources = _select(saved_tensors, pieces)
            if rank == group.rank:
                for target, source in zip(_select(local, needed[shard]), sources, strict=True):
                    target.copy_(source)
            else:
                dist.send(torch.cat([shards.as_bytes(rows) for rows in sources]), rank, tag=shard)

    for receive, message, targets in receives:
        assert receive is not None
        receive.wait()
        _unpack(message, targets)

    unsharded = {name: tensor for name, tensor in local.items() if name not in lengths}
    if unsharded:
        _load_unsharded(unsharded, saved.get(0), holders[0][0])


def _load_unsharded(
    tensors: Mapping[str, Tensor], shard_0: Mapping[str, Tensor] | None, holder: int
) -> None:
    """Fill the tensors that every rank has in full. `shard_0` is None except on its holders."""
    targets = list(tensors.values())
    message = _empty_message(targets)
    if shard_0 is not None:
        torch.cat([shards.as_bytes(shard_0[name]) for name in tensors], out=message)
    dist.broadcast(message, holder)  # they were saved only once, in shard 0
    _unpack(message, targets)


def _nearest(holders: Sequence[int], rank: int) -> int:
    index = bisect.bisect(holders, rank)
    return min(holders[max(index - 1, 0) : index + 1], key=lambda holder: abs(holder - rank))


def _select(tensors: Mapping[str, Tensor], pieces: Sequence[Piece]) -> list[Tensor]:
    return [tensors[name][rows] for name, rows in pieces]


def _empty_message(targets: Sequence[Tensor]) -> Tensor:
    return torch.empty(sum(target.nbytes for target in targets), dtype=torch.uint8)


def _unpack(message: Tensor, targets: Sequence[Tensor]) -> None:
    """Copy the bytes of `message` into `targets`, one after the other."""
    sizes = [target.nbytes for target in targets]
    for target, content in zip(targets, message.split(sizes), strict=True):
        # The clone aligns the bytes. At an odd offset they cannot be viewed as floats.
        target.copy_(content.clone().view(target.dtype).view(target.shape))

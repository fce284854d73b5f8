"""The digest of a stored checkpoint, computed by all ranks together.

`shards.digest` defines it. SHA-256 must take a tensor's rows in order, so the work is shared by
tensors: each rank reads and verifies a shard, and sends each tensor's rows to the rank that hashes
that tensor.
"""

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ft.checkpoint.format import shards
from ft.checkpoint.format.manifest import Damaged, Manifest
from ft.checkpoint.reshard import Holders
from ft.checkpoint.restore import open_stored
from ft.checkpoint.tiers.storage import Storage
from ft.checkpoint.waiting import lead_slowly
from ft.parallel.group import Group
from ft.parallel.sharding import rows_of
from ft.watchdog import heartbeat

_Rows = Mapping[int, Mapping[str, Tensor]]  # the tensors in this rank's shards, by shard and name


def digest_together(storage: Storage, step: int, group: Group) -> str:
    """Return what `storage.digest(step)` would. Every rank must call this."""
    manifest = Manifest.from_json(lead_slowly(group, lambda: storage.manifest(step).to_json()))
    problems: list[str] = []
    # As one replica, so that each shard is read only once.
    found = open_stored(manifest, storage, dataclasses.replace(group, replicas=1), problems)
    if not found:
        raise Damaged("; ".join(problems))
    held = {shard: shards.views(content) for shard, content in found.held.items()}

    # In each round, each rank hashes one tensor. With tensors of like size, none waits for long.
    elements = {name: math.prod(tensor["shape"]) for name, tensor in manifest.tensors.items()}
    names = sorted((name for name in elements if elements[name]), key=elements.__getitem__)
    hashes = {}
    for first in range(0, len(names), group.size):
        round_names = names[first : first + group.size]
        sends = _send_rows(round_names, held, group)
        if group.rank < len(round_names):
            name = round_names[group.rank]
            hashes[name] = _hash_tensor(name, manifest, found.holders, held)
        for send in sends:
            send.wait()
        heartbeat.tick()

    for theirs in group.gather(hashes):
        hashes |= theirs
    return shards.digest_of_hashes(hashes)


def _send_rows(names: Sequence[str], held: _Rows, group: Group) -> list[dist.Work]:
    """Start to send our rows of `names[rank]` to each other rank."""
    sends = []
    for rank, name in enumerate(names):
        for shard, tensors in held.items():
            if rank != group.rank and name in tensors:
                send = dist.isend(shards.as_bytes(tensors[name]), rank, tag=shard)
                assert send is not None
                sends.append(send)
    return sends


def _hash_tensor(name: str, manifest: Manifest, holders: Holders, held: _Rows) -> str:
    """Hash a tensor's rows in order, with only one other shard's rows in memory at a time."""
    checksum = hashlib.sha256()
    for shard, size in enumerate(_bytes_in_each_shard(name, manifest)):
        if not size:
            continue
        if shard in held:
            rows = shards.as_bytes(held[shard][name])
        else:
            rows = torch.empty(size, dtype=torch.uint8)
            dist.recv(rows, holders[shard][0], tag=shard)
        checksum.update(rows.numpy().data)
    return checksum.hexdigest()


def _bytes_in_each_shard(name: str, manifest: Manifest) -> list[int]:
    """Return the size of a tensor's part in each of the first shards. Later ones have none."""
    tensor = manifest.tensors[name]
    shape = tensor["shape"]
    width = getattr(torch, tensor["dtype"]).itemsize
    if not tensor["sharded"]:
        return [math.prod(shape) * width]
    count = len(manifest.files)
    row_bytes = math.prod(shape[1:]) * width
    return [len(rows_of(shape[0], shard, count)) * row_bytes for shard in range(count)]

"""The ranks that train together, and the small collectives by which they agree.

A step makes only two of them, both on the device's back end. That matters on many GPUs, because
NCCL reduces a small message in a tree, while gloo passes it round a ring of all the ranks.

The rarer ones, `gather` and `lead`, use CPU tensors, so they never queue behind the GPU's work.
Their values are encoded as JSON, so nothing from the network is unpickled.
"""

import functools
import json
import os
import resource
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import DeviceMesh

from ft.base.errors import outcome_of, value_of
from ft.parallel import device, foreach, shared_memory
from ft.parallel.shared_memory import SharedMemoryTransport

T = TypeVar("T")

STORE_FILE = "FTGPT_STORE_FILE"  # if this variable is set, the ranks meet in the file that it names
# Collectives never time out, because the rank that failed would be one that waits, and not the one
# that hangs. The watchdog finds the right one.
TIMEOUT = timedelta(days=20)
_OPEN_FILES = 1 << 16


@dataclass(frozen=True)
class Group:
    """All the ranks of a run. Every rank must call the same methods, in the same order.

    Make one with `Group.join`.

    Args:
        rank: This process's rank.
        size: The number of ranks.
        device: The device that this rank computes on.
        node: The name of this rank's node.
        nodes: For each rank, the number of its node.
        replicas: The copies of the model, under HSDP. Each is sharded over a range of ranks.
        shared_memory: The transport that replaces gloo, if all are CPU ranks on one machine.
    """

    rank: int
    size: int
    device: torch.device
    node: str
    nodes: tuple[int, ...] = ()
    replicas: int = 1
    shared_memory: SharedMemoryTransport | None = None

    @classmethod
    def join(
        cls, device_type: str = "auto", node: str | None = None, transport: str = "auto"
    ) -> "Group":
        """Claim this rank's device, and then `connect`.

        Args:
            device_type: `auto`, `cpu` or `cuda`.
            node: This node's name in the logs. By default it is the host name.
            transport: `auto`, or `gloo` to keep CPU ranks from using shared memory.
        """
        claimed = device.claim(device_type, int(os.environ["LOCAL_RANK"]))
        return cls.connect(claimed, node, transport)

    @classmethod
    def connect(
        cls, claimed: torch.device, node: str | None = None, transport: str = "auto"
    ) -> "Group":
        """Join the process group that torchelastic's environment variables describe."""
        rank = int(os.environ["RANK"])
        size = int(os.environ["WORLD_SIZE"])
        _configure_back_ends(is_one_node=os.environ.get("LOCAL_WORLD_SIZE") == str(size))
        allow_many_connections()
        dist.init_process_group(
            device.backend(claimed), store=_store(), rank=rank, world_size=size, timeout=TIMEOUT
        )

        group = cls(rank, size, claimed, node or socket.gethostname())
        group = replace(group, nodes=tuple(group.gather(int(os.environ.get("GROUP_RANK", 0)))))
        shares_memory = claimed.type == "cpu" and size > 1 and len(set(group.nodes)) == 1
        if transport == "auto" and shares_memory and hasattr(os, "memfd_create"):
            group = replace(group, shared_memory=shared_memory.connect(rank, size, group.gather))
        return group

    @classmethod
    def alone(cls, claimed: torch.device) -> "Group":
        """Make a group of only this process, which can later `close` it and `connect` to others."""
        _configure_back_ends(is_one_node=True)
        # Not NCCL, which would remember that it is to use loopback.
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return cls(0, 1, claimed, socket.gethostname(), nodes=(0,))

    def close(self) -> None:
        """Leave the process group. The device stays claimed, so the process can `connect` again."""
        if self.shared_memory:
            self.shared_memory.close()
        for cached in "replica_mesh", "hybrid_mesh":
            vars(self).pop(cached, None)
        dist.destroy_process_group()

    @property
    def leads_node(self) -> bool:
        """Whether this is the lowest rank on its node."""
        return self.nodes.index(self.nodes[self.rank]) == self.rank

    @property
    def ranks_on_node(self) -> int:
        return self.nodes.count(self.nodes[self.rank])

    @property
    def shards(self) -> int:
        """The number of ranks in a replica."""
        return self.size // self.replicas

    @property
    def shard(self) -> int:
        return self.rank % self.shards

    @property
    def replica(self) -> int:
        return self.rank // self.shards

    # The meshes are kept, or each rollback would leave process groups behind.

    @functools.cached_property
    def replica_mesh(self) -> DeviceMesh:
        """The ranks of this rank's replica."""
        return DeviceMesh.from_group(self.within_replica, self.device.type)

    @functools.cached_property
    def hybrid_mesh(self) -> DeviceMesh:
        """All ranks, by replica and shard, as FSDP's own HSDP needs them."""
        if self.replicas == 1:
            return self.replica_mesh
        grid = torch.arange(self.size).view(self.replicas, -1)
        # init_device_mesh would give its groups a timeout, which could fire before the watchdog.
        groups = [dist.new_subgroups_by_enumeration(g.tolist(), TIMEOUT)[0] for g in (grid.T, grid)]
        names = "replica", "shard"
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=names)

    @property
    def within_replica(self) -> dist.ProcessGroup:
        assert dist.group.WORLD
        return dist.group.WORLD if self.replicas == 1 else self.hybrid_mesh.get_group("shard")

    @property
    def across_replicas(self) -> dist.ProcessGroup:
        """The ranks that have this rank's shard."""
        return self.hybrid_mesh.get_group("replica")

    def gather(self, value: T) -> list[T]:
        """Give every rank each rank's value, in rank order. A value must be fit for JSON."""
        encoded = json.dumps(value).encode()
        longest = torch.tensor([len(encoded)])
        self.all_reduce(longest, largest=True)
        padded = torch.frombuffer(bytearray(encoded.ljust(int(longest))), dtype=torch.uint8)
        return [json.loads(part.tobytes()) for part in self._all_gather(padded).numpy()]

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """Give every rank the value of the rank `source`. It must be fit for JSON."""
        encoded = bytearray(json.dumps(value).encode())
        length = torch.tensor([len(encoded)])
        dist.broadcast(length, src=source)
        encoded = encoded.ljust(int(length))
        dist.broadcast(torch.frombuffer(encoded, dtype=torch.uint8), src=source)
        return json.loads(encoded)

    def lead(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone, and give every rank its result or its `Fatal` error.

        Use it to read a shared folder. Ranks that read it for themselves could see different files.
        """
        return value_of(self.broadcast(outcome_of(action) if self.rank == 0 else None))

    def exchange_rows(
        self,
        rows: Tensor,
        numbers: Sequence[int],
        count: int,
        *votes: bool,
        counts: Sequence[Tensor] = (),
    ) -> tuple[Tensor, list[bool]]:
        """Give every rank all `count` rows, in order and in fp64, and the outcome of some votes.

        `rows` are this rank's, and `numbers` say where they belong.

        The values arrive unchanged, since the all-reduce adds only zeros to their bit patterns. A
        vote comes back true if it was true on any rank. `counts` are further tensors for
        `add_counts`, which travel in the same message.
        """
        table = torch.zeros(count, rows.size(1), dtype=torch.float64)
        table[list(numbers)] = rows.double()
        ayes = torch.tensor(votes, dtype=torch.int64)
        self.add_counts([table.view(-1).view(torch.int64), ayes, *counts])
        return table, ayes.bool().tolist()

    def add_counts(self, counts: Sequence[Tensor]) -> None:
        """Replace int64 vectors on the CPU with their sums over the ranks, in one all-reduce."""
        if self.size == 1:
            return
        message = device.to_device(torch.cat(list(counts)), self.device)
        self.all_reduce(message)
        sums = message.cpu().split([len(vector) for vector in counts])
        foreach.copy_(list(counts), list(sums))

    def all_reduce(self, tensor: Tensor, *, largest: bool = False) -> None:
        """Replace a small tensor with the sum, or the maximum, of all the ranks' tensors."""
        if self.size == 1:
            return
        if self.shared_memory:
            parts = self._all_gather(tensor)
            tensor.copy_(parts.amax(0) if largest else parts.sum(0))
        else:
            dist.all_reduce(tensor, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM)

    def _all_gather(self, tensor: Tensor) -> Tensor:
        parts = torch.stack([tensor] * self.size)
        if self.shared_memory:
            self.shared_memory.all_gather(parts)
        else:
            dist.all_gather(list(parts), tensor)
        return parts


def interface_variables(interface: str) -> dict[str, str]:
    """The variables that make the back ends use this network interface. The user's own win."""
    # Without the "=", NCCL takes the name as a prefix, and `eth1` would match `eth10` too.
    ours = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return {name: os.environ.get(name, value) for name, value in ours.items()}


def allow_many_connections() -> None:
    """Raise this process's limit on open files. The usual 1,024 is too few for 500 ranks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _configure_back_ends(is_one_node: bool) -> None:
    # To dump the flight recorder's default of 2,000 entries would delay the restart.
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "500")
    # Otherwise it does not record which collectives have started, which shows a hung GPU.
    os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")
    if is_one_node:
        # One node needs only loopback. By default other machines could reach the back ends.
        os.environ.update(interface_variables(socket.if_indextoname(1)))
    else:
        # Otherwise each gloo group connects every pair of ranks, though few pairs ever talk.
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")


def _store() -> dist.Store:
    """The store in which the ranks exchange their addresses."""
    if file := os.environ.get(STORE_FILE):
        store: dist.Store = dist.FileStore(file)
        store.set_timeout(TIMEOUT)
    else:
        store = next(dist.rendezvous("env://", timeout=TIMEOUT))[0]
    if dist.is_torchelastic_launched() and os.environ["GROUP_WORLD_SIZE"] == "1":
        # torchrun keeps its store across restarts, with the dead workers' addresses in it. A prefix
        # for each attempt hides them. That works only on one node, as each agent has its own count.
        store = dist.PrefixStore(f"attempt-{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
    return store

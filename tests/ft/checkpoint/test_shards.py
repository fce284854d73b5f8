"""The shard files, resharding, and where the peers' copies go."""

import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from ft.checkpoint.format import shards
from ft.checkpoint.reshard import overlaps
from ft.checkpoint.slots import ram_needed
from ft.checkpoint.tiers import peer
from ft.parallel.group import Group
from ft.parallel.sharding import rows_of

TENSOR = st.fixed_dictionaries(
    {
        "shape": st.lists(st.integers(1, 5), min_size=1, max_size=3),
        "dtype": st.sampled_from(["float32", "bfloat16", "int64", "uint8"]),
        "sharded": st.booleans(),
    }
)


@given(st.dictionaries(st.text(min_size=1, max_size=3), TENSOR, max_size=4), st.integers(1, 4))
def test_the_safetensors_library_reads_what_we_lay_out(described, world_size):
    wholes = {
        name: torch.randint(100, t["shape"]).to(getattr(torch, t["dtype"]))
        for name, t in described.items()
    }
    files = []
    for rank in range(world_size):
        header, size = shards.lay_out(described, rank, world_size)
        content = bytearray(header).ljust(size)
        for name, view in shards.views(content).items():
            whole = wholes[name]
            view.copy_(whole.chunk(world_size)[rank] if described[name]["sharded"] else whole)
        files.append(safetensors.torch.load(bytes(content)))
    for name, whole in wholes.items():
        assert torch.cat([file[name] for file in files if name in file]).equal(whole)


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 9))
def test_sender_and_receiver_agree_on_the_rows_and_none_is_missed(length, old_size, new_size):
    def moves(size, other_size):
        return [
            (rank, other, row)
            for rank in range(size)
            for other, ((_, rows),) in overlaps({"w": length}, rank, size, other_size).items()
            for row in rows_of(length, rank, size)[rows]
        ]

    sent = moves(old_size, new_size)
    assert sent == [(old, new, row) for new, old, row in moves(new_size, old_size)]
    assert [row for _, _, row in sent] == list(range(length))


def test_every_shard_is_on_two_nodes_and_counts_towards_their_ram():
    def needs(nodes, replicas=1):
        firsts = map(nodes.index, sorted(set(nodes)))
        groups = [Group(rank, len(nodes), "cpu", "", nodes, replicas) for rank in firsts]
        return [ram_needed([10] * len(nodes), group) for group in groups]

    assert peer.partners([0, 0, 0, 1, 1, 2]) == [3, 4, 3, 5, 5, 0]
    assert needs((0, 0, 0, 1, 1, 2)) == [140, 140, 80]
    assert needs((0, 0)) == [60]
    assert needs((0, 0, 1, 1), replicas=2) == [60, 60]  # the other replica takes a peer's place
    assert needs((0, 0, 0, 1), replicas=2) == [140, 100]  # but here node 0 has both of a shard

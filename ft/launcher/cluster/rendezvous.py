"""Decides the members of one round, and lets torchelastic assign their ranks.

At a restart, the plan has invited the members already. If all of them come, that is the group.
Otherwise torchelastic's dynamic rendezvous decides. It would be slow to use it every time: all
nodes compete to rewrite one list of all nodes, and each waits a second before it looks again.
"""

import json
import math
import os
import random
import time
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousHandler
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

from ft.launcher.cluster import network
from ft.launcher.cluster.rounds import Round
from ft.launcher.cluster.store import in_background
from ft.launcher.config import LaunchConfig
from ft.launcher.coordinator import AssignRanks, FormedGroup
from ft.launcher.fixed_rendezvous import FixedRendezvous
from ft.launcher.node import Node

JOIN_TIMEOUT_S = 10.0  # the time that a round gets to form, beyond its last call
_ARRIVAL_TIMEOUT_S = 2.0  # for the next of the invited nodes
_POLL_S = 0.05
# The dynamic rendezvous keeps all nodes in one value. When writes to it collide, all but one are
# made again, so many nodes can keep one another from ever meeting. We therefore spread their joins
# and their keep-alives over a time that grows with their number.
_JOIN_SPREAD_S_PER_NODE = 0.05
_KEEP_ALIVE_S_PER_NODE = 0.25


class Joined(NamedTuple):
    """The outcome of a rendezvous, for one node."""

    formed: FormedGroup
    # The server of the workers' store, on the first node only. It runs while we keep a reference.
    workers_store: dist.Store | None


def join(round_: Round, me: Node, config: LaunchConfig, assign_ranks: AssignRanks) -> Joined:
    """Take part in the round's rendezvous, and write down who its members are.

    Call this on a thread: it may block for good if another node or the store freezes.
    """
    handler = _handler_for(round_, me, config)
    group = assign_ranks(handler)
    assert group.store and group.group_world_size

    # torchelastic tells each node only its own place. So the nodes exchange their addresses, and
    # the first one adds the port of the workers' store.
    server = network.serve_store(me.addr) if group.group_rank == 0 else None
    own_entry = {"node": me, "store_port": server.port if server else None}
    group.store.set(f"node-{group.group_rank}", json.dumps(own_entry))
    keys = [f"node-{group_rank}" for group_rank in range(group.group_world_size)]
    entries = [json.loads(text) for text in group.store.multi_get(keys)]
    round_.write_members([Node(*entry["node"]) for entry in entries])
    in_background(handler.shutdown)

    env = {
        "MASTER_ADDR": str(group.master_addr),
        "MASTER_PORT": str(entries[0]["store_port"]),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    return Joined(FormedGroup(group, env), server)


def timeout_s(config: LaunchConfig) -> float:
    """How long a round may take to form, before it is given up."""
    return _last_call_s(config) + JOIN_TIMEOUT_S


def _last_call_s(config: LaunchConfig) -> float:
    """`launch.last_call`, extended so that a node does not miss it by waiting for its turn."""
    return config.last_call + _join_spread_s(config)


def _join_spread_s(config: LaunchConfig) -> float:
    return _JOIN_SPREAD_S_PER_NODE * config.node_range()[1]


def _handler_for(round_: Round, me: Node, config: LaunchConfig) -> RendezvousHandler:
    store = round_.rendezvous_store()
    min_nodes, max_nodes = config.node_range()
    if round_.invited_only:
        # By address, as the dynamic rendezvous has them.
        invited = sorted(round_.plan_before.invited, key=lambda node: node.addr)
        if _all_invited_come(round_, me):
            return FixedRendezvous(store, invited.index(me), len(invited), invited[0].addr)
        max_nodes = len(invited)  # so that there is no last call if the others come after all
        min_nodes = min(min_nodes, max_nodes)
    time.sleep(random.Random(me.id).uniform(0, _join_spread_s(config)))
    return _dynamic_handler(store, min_nodes, max_nodes, config, me.addr)


def _all_invited_come(round_: Round, me: Node) -> bool:
    """Wait for the invited nodes, as long as more keep coming. All nodes get the same answer."""
    round_.arrive(me)
    missing_before = math.inf
    next_count = 0.0
    while (is_complete := round_.is_complete()) is None:
        if time.monotonic() < next_count:
            time.sleep(_POLL_S)
            continue
        missing = round_.count_missing()
        if missing in (0, missing_before):
            round_.decide_complete(missing == 0)
        missing_before = missing
        next_count = time.monotonic() + _ARRIVAL_TIMEOUT_S
    return is_complete


def _dynamic_handler(
    store: dist.Store, min_nodes: int, max_nodes: int, config: LaunchConfig, addr: str
) -> RendezvousHandler:
    """A rendezvous that completes when `max_nodes` have come, or a last call after `min_nodes`."""
    # Otherwise the handler starts a store of its own for the workers, on every interface.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    timeout = RendezvousTimeout(
        join=timedelta(seconds=timeout_s(config)),
        last_call=timedelta(seconds=_last_call_s(config)),
    )
    return DynamicRendezvousHandler.from_backend(
        "ftgpt",
        store,
        C10dRendezvousBackend(store, "ftgpt"),
        min_nodes,
        max_nodes,
        local_addr=addr,
        timeout=timeout,
        keep_alive_interval=math.ceil(_KEEP_ALIVE_S_PER_NODE * max_nodes),
        keep_alive_max_attempt=4,
    )

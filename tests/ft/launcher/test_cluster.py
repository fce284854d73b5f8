"""Forming a group: with many nodes, and with nodes that die at the worst moments.

Each node is a thread.
"""

import contextlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from ft import LaunchConfig, RunDir
from ft.launcher.attribution import NodeReport, RestartPlan
from ft.launcher.cluster import election, membership, network, node_monitor, rendezvous
from ft.launcher.cluster.membership import Cluster
from ft.launcher.cluster.rounds import Round
from ft.launcher.cluster.store import Store, in_background
from ft.launcher.node import Node


def assign(handler):
    """Stands in for torchelastic's agent."""
    info = handler.next_rendezvous()
    ranks = {"group_rank": info.rank, "group_world_size": info.world_size}
    return SimpleNamespace(store=info.store, master_addr="127.0.0.1", **ranks)


def wait():
    time.sleep(0.02)
    return False


@pytest.fixture
def node(tmp_path):
    """Makes the `Cluster` of one node."""
    with contextlib.ExitStack() as stack:

        def node(name, nnodes, **config):
            config = LaunchConfig(nnodes=nnodes, node=name, timeout=120, **config)
            config.addr = "127.0.0.1"
            run = RunDir(tmp_path)
            election.ensure_joined(config, run, stack)
            made = Cluster(config, run, 1, "127.0.0.1")
            return stack.enter_context(contextlib.closing(made))

        yield node


def form(*nodes):
    """Returns each node's place in the group, and the group's size."""
    futures = [start_forming(node) for node in nodes]
    groups = [future.result().group for future in futures]
    return sorted((group.group_rank, group.group_world_size) for group in groups)


def start_forming(node):
    return in_background(lambda: node.form_group(assign, wait))


def test_many_nodes_do_not_keep_one_another_from_meeting(monkeypatch):
    monkeypatch.setattr(rendezvous, "JOIN_TIMEOUT_S", 60)
    nodes = 64
    memory = dist.HashStore()
    store = Store(lambda prefix: dist.PrefixStore(prefix, memory))

    def join(number):
        round_ = Round(store, 0, RestartPlan(), invited_only=False)
        me = Node(f"id-{number}", f"node-{number}", "127.0.0.1", 0, 1)
        return rendezvous.join(round_, me, LaunchConfig(nnodes=str(nodes)), assign).formed.group

    with ThreadPoolExecutor(nodes) as pool:
        groups = list(pool.map(join, range(nodes)))
    assert sorted(group.group_rank for group in groups) == list(range(nodes))


def test_a_node_dies_just_as_the_rendezvous_completes(node):
    dead = threading.Event()

    def assign_and_die(handler):
        assign(handler)
        dead.set()
        threading.Event().wait()

    def wait_or_die():
        return threading.Event().wait() if dead.is_set() else wait()

    doomed = node("x", "2:3")
    in_background(lambda: doomed.form_group(assign_and_die, wait_or_die))
    assert form(node("a", "2:3"), node("b", "2:3")) == [(0, 2), (1, 2)]
    assert dead.is_set()


def test_a_spare_takes_over_when_every_member_is_gone(node, tmp_path, monkeypatch):
    monkeypatch.setattr(membership, "HEARTBEAT_TIMEOUT_S", 1)
    members = [node(name, "1:2") for name in "ab"]
    form(*members)
    for member in members:
        member.close()
    assert form(node("s", "1:2", last_call=0.1)) == [(0, 1)]
    assert sorted(row["node"] for row in RunDir(tmp_path).events("failure")) == ["a", "b"]


def test_a_spare_starts_no_second_group_when_the_store_is_lost(node, tmp_path, monkeypatch):
    members = [node(name, "1:2") for name in "ab"]
    form(*members)
    monkeypatch.setattr(rendezvous, "JOIN_TIMEOUT_S", 0)
    spare = start_forming(node("s", "1:2", last_call=0.1))
    (folder,) = tmp_path.glob("rendezvous/*")
    for loss in range(2):
        while not (folder / "0" / "waiting-0@1").exists():
            assert not spare.done()
            wait()
        folder.rename(tmp_path / f"lost-{loss}")
    assert len(Store.in_folder(tmp_path / "lost-1").read("0/members")) == len(members)


def test_a_node_that_waits_for_more_saves_before_it_leaves(node):
    a = node("a", "2")
    b = node("b", "2")
    form(a, b)
    b.close()
    assert a.attribute_failure(NodeReport, wait).invited == [a.me]

    def wait_and_leave():
        wait()
        return True

    assert a.form_group(assign, wait_and_leave).group.group_world_size == 1
    assert a.save_only


def test_news_reaches_nodes_that_no_longer_poll_the_folder(node, monkeypatch):
    monkeypatch.setattr(node_monitor.StorePoll.__init__, "__defaults__", (1e9,))
    monkeypatch.setattr(node_monitor, "_QUIET_POLL_WAITING_EVERY_S", 1e9)
    members = [node(name, "2:3", last_call=0.1) for name in "ab"]
    form(*members)
    first = next(member for member in members if member.me == member._members[0])
    while first._monitor._waiting_poll._last_look < 0:
        wait()

    start_forming(node("c", "2:3"))
    while not first.wants_regroup():
        wait()
    a, b = members
    while b._monitor._end_poll.is_due():  # until c's wake has worn off
        wait()
    plan = in_background(lambda: a.attribute_failure(NodeReport, wait))
    while not b.ended_elsewhere():
        wait()
    assert len(b.attribute_failure(NodeReport, wait).invited) == 3
    assert not plan.result().events


def test_a_process_that_does_not_run_does_not_answer():
    with contextlib.closing(network.PingServer("127.0.0.1")) as server:
        live = Node(server.id, "a", "127.0.0.1", server.port, 1)
        assert network.ping(live)
        assert not network.ping(live._replace(id="the launcher that had the port before"))
    assert not network.ping(live)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        assert not network.ping(live._replace(port=frozen.getsockname()[1]))

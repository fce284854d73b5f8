"""Forming a group: with many nodes, and with nodes that die at the worst moments.

Each node is a thread.
"""

import contextlib
import socket
import time

import pytest

from ft import LaunchConfig, RunDir
from ft.launcher.attribution import NodeReport, RestartPlan
from ft.launcher.cluster import election, membership, node_monitor
from ft.launcher.cluster.folder_store import FolderStore
from ft.launcher.cluster.membership import Cluster
from ft.launcher.cluster.pings import Pings
from ft.launcher.cluster.rounds import Round
from ft.launcher.cluster.signing import Signer
from ft.launcher.cluster.store import Store
from ft.launcher.cluster.tcp_store import in_background
from ft.launcher.coordinator import LaunchEnded
from ft.launcher.node import Node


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
            with election.elect_first_node(config, run, {}, stack):
                pass
            made = Cluster(config, run, 1, "127.0.0.1")
            return stack.enter_context(contextlib.closing(made))

        yield node


def form(*nodes):
    """Returns each node's place in the group, and the group's size."""
    futures = [start_forming(node) for node in nodes]
    groups = [future.result().members for future in futures]
    assert groups == groups[:1] * len(nodes)
    return sorted((groups[0].index(node.me), len(groups[0])) for node in nodes)


def start_forming(node):
    return in_background(lambda: node.form_group(wait))


def test_the_first_of_the_chosen_nodes_dies_before_it_opens_the_round(node, monkeypatch):
    monkeypatch.setattr(membership, "_OPEN_TIMEOUT_S", 0.2)
    doomed = node("a", "2:3")
    doomed._round.arrive(doomed.me)
    assert form(*(node(name, "2:3", last_call=0.2) for name in "bc")) == [(0, 2), (1, 2)]
    assert doomed.me in doomed._round.chosen()


def test_a_node_that_leaves_while_it_waits_is_not_counted(node):
    with pytest.raises(LaunchEnded):
        node("a", "2").form_group(lambda: True)
    assert form(node("b", "2"), node("c", "2")) == [(0, 2), (1, 2)]


def test_a_new_node_is_not_charged_for_the_takeovers_of_the_past(node):
    old = node("a", "1:2")
    for number in range(3):
        takeover = RestartPlan(events=[{"event": "failure", "raised": "Superseded"}])
        Round(old._store, number, RestartPlan(), invited_only=False).propose_plan(takeover)
    new = node("b", "1:2", last_call=0.1)
    form(new)
    assert new._takeovers.left() == membership._MOST_TAKEOVERS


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
    monkeypatch.setattr(membership, "JOIN_TIMEOUT_S", 0)
    spare = start_forming(node("s", "1:2", last_call=0.1))
    (folder,) = tmp_path.glob("rendezvous/*")
    for loss in range(2):
        while not (folder / "0" / "waiting-0").exists():
            assert not spare.done()
            wait()
        folder.rename(tmp_path / f"lost-{loss}")
    assert len(
        Store(FolderStore(tmp_path / "lost-1"), Signer(tmp_path), folder.name).read("0/members")
    ) == len(members)


def test_a_node_that_waits_for_more_saves_before_it_leaves(node):
    a = node("a", "2")
    b = node("b", "2")
    form(a, b)
    b.close()
    assert a.attribute_failure(NodeReport, wait).invited == [a.me]

    def wait_and_leave():
        wait()
        return True

    assert a.form_group(wait_and_leave).members == [a.me]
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


def test_only_a_running_launcher_of_this_job_gets_and_gives_an_answer(tmp_path):
    (tmp_path / "other").mkdir()
    with (
        contextlib.closing(Pings("127.0.0.1", Signer(tmp_path))) as pings,
        contextlib.closing(Pings("127.0.0.1", Signer(tmp_path / "other"))) as stranger,
    ):
        live = Node(pings.id, "a", "127.0.0.1", pings.port, 1)
        assert pings.ping(live)
        assert not pings.ping(live._replace(id="the launcher that had the port before"))
        assert not stranger.ping(live)
        stranger.id = live.id
        assert not pings.ping(live._replace(port=stranger.port))
    assert not pings.ping(live)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        assert not pings.ping(live._replace(port=frozen.getsockname()[1]))

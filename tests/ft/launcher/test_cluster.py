"""The protocol with real stores, sockets and threads. Each node is a thread."""

import contextlib
import socket
import time

import pytest

from ft import LaunchConfig, RunDir
from ft.launcher.attribution import NodeReport
from ft.launcher.cluster import election, node_monitor
from ft.launcher.cluster.cluster import Cluster
from ft.launcher.cluster.pings import Pings
from ft.launcher.cluster.signing import Signer
from ft.launcher.cluster.tcp_store import in_background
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


def test_news_reaches_nodes_that_no_longer_poll_the_folder(node, monkeypatch):
    monkeypatch.setattr(node_monitor.StorePoll.__init__, "__defaults__", (1e9, True))
    monkeypatch.setattr(node_monitor, "_QUIET_POLL_WAITING_EVERY_S", 1e9)
    monkeypatch.setattr(node_monitor, "_AWAKE_S", 0.5)
    a, b = (node(name, "2:3", last_call=0.1) for name in "ab")
    assert form(a, b) == [(0, 2), (1, 2)]
    while a._protocol.monitor._waiting_poll._last_look < 0:
        wait()

    joining = start_forming(node("c", "2:3"))
    while not a.wants_regroup():
        wait()
    while b._protocol.monitor._end_poll.is_due():  # until c's wake has worn off
        wait()
    plan = in_background(lambda: a.attribute_failure(NodeReport, wait))
    while not b.ended_elsewhere():
        wait()
    assert len(b.attribute_failure(NodeReport, wait).invited) == 3
    assert not plan.result().events
    assert form(a, b) == [(0, 3), (1, 3)]
    assert len(joining.result().members) == 3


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

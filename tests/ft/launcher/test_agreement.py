"""How long the launchers wait for one another's reports. Time passes only while they wait."""

from types import SimpleNamespace

import pytest

from ft import LaunchConfig, RunDir
from ft.launcher.attribution import NodeReport, RestartPlan
from ft.launcher.cluster import agreement
from ft.launcher.cluster.folder_store import FolderStore
from ft.launcher.cluster.rounds import Round
from ft.launcher.cluster.signing import Signer
from ft.launcher.cluster.store import Store
from ft.launcher.node import Node

NODES = [Node(str(number), str(number), "127.0.0.1", 0, 1) for number in range(12)]
PINGS = SimpleNamespace(
    lacking_folder=lambda nodes: set(), ping_all=lambda nodes: {node.id: True for node in nodes}
)


def first_round(folder):
    store = Store(FolderStore(folder / "store"), Signer(folder), "launch")
    return Round(store, 0, RestartPlan(), invited_only=False)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    fake_time = SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now)
    monkeypatch.setattr(agreement, "time", fake_time)
    return clock


@pytest.mark.parametrize("me", [NODES[0], NODES[7]])  # the second plans only if the first does not
@pytest.mark.parametrize(("silent", "seconds"), [(0, 11), (1, 12.5)])
def test_nobody_is_lost_while_reports_keep_coming(tmp_path, clock, me, silent, seconds):
    round_ = first_round(tmp_path)
    reporters = NODES[: len(NODES) - silent]

    def report_one_each_second():
        if clock.now % 1 == 0 and clock.now < len(reporters):
            reaches = {node.id: True for node in NODES}
            round_.write_report(reporters[int(clock.now)], NodeReport(reaches=reaches))

    def wait():
        clock.now += 0.5
        report_one_each_second()

    report_one_each_second()
    config = LaunchConfig(nnodes="2:12")
    plan = agreement.agree_on_plan(round_, NODES, me, config, RunDir(tmp_path), wait, 0.0, PINGS)
    assert plan.invited == reporters
    assert clock.now == seconds


def test_the_loss_of_the_first_nodes_delays_no_plan(tmp_path, clock):
    round_ = first_round(tmp_path)
    left = NODES[5:]
    for member in left:
        round_.write_report(member, NodeReport(reaches={node.id: node in left for node in NODES}))

    def wait():
        clock.now += 0.5

    config = LaunchConfig(nnodes="2:12")
    plan = agreement.agree_on_plan(
        round_, NODES, NODES[-1], config, RunDir(tmp_path), wait, 0.0, PINGS
    )
    assert plan.invited == left
    assert clock.now == 0


def test_a_member_that_is_slow_to_report_is_not_lost_while_it_answers(tmp_path, clock):
    round_ = first_round(tmp_path)
    fast, slow = members = NODES[:2]
    report = NodeReport(reaches={fast.id: True, slow.id: True})
    round_.write_report(fast, report)
    round_.promise_report(slow)

    def wait():
        clock.now += 0.5
        if clock.now == 20:
            round_.write_report(slow, report)

    config = LaunchConfig(nnodes="1:2")
    plan = agreement.agree_on_plan(
        round_, members, fast, config, RunDir(tmp_path), wait, 0.0, PINGS
    )
    assert (plan.invited, plan.blamed) == (members, [])

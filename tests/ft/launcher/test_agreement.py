"""How long the launchers wait for one another's reports. Time passes only while they wait."""

from types import SimpleNamespace

import pytest

from ft import LaunchConfig, RunDir
from ft.launcher.attribution import NodeReport, RestartPlan
from ft.launcher.cluster import agreement
from ft.launcher.cluster.rounds import Round
from ft.launcher.cluster.store import Store
from ft.launcher.node import Node

NODES = [Node(str(number), str(number), "127.0.0.1", 0, 1) for number in range(12)]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    fake_time = SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now)
    monkeypatch.setattr(agreement, "time", fake_time)
    return clock


@pytest.mark.parametrize("me", [NODES[0], NODES[7]])  # the second plans only if the first does not
@pytest.mark.parametrize(("silent", "seconds"), [(0, 11), (1, 12.5)])
def test_nobody_is_lost_while_reports_keep_coming(
    tmp_path, monkeypatch, clock, me, silent, seconds
):
    monkeypatch.setattr(agreement.network, "lacking_folder", lambda nodes: set())
    round_ = Round(Store.in_folder(tmp_path / "store"), 0, RestartPlan(), invited_only=False)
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
    plan = agreement.agree_on_plan(round_, NODES, me, config, RunDir(tmp_path), wait, 0.0)
    assert plan.invited == reporters
    assert clock.now == seconds


def test_the_loss_of_the_first_nodes_delays_no_plan(tmp_path, clock):
    round_ = Round(Store.in_folder(tmp_path / "store"), 0, RestartPlan(), invited_only=False)
    left = NODES[5:]
    for member in left:
        round_.write_report(member, NodeReport(reaches={node.id: node in left for node in NODES}))

    def wait():
        clock.now += 0.5

    config = LaunchConfig(nnodes="2:12")
    plan = agreement.agree_on_plan(round_, NODES, NODES[-1], config, RunDir(tmp_path), wait, 0.0)
    assert plan.invited == left
    assert clock.now == 0

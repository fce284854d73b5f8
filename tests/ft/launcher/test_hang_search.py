"""Finding the node behind hangs in which all ranks look alike."""

import json
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ft.launcher.attribution import NodeReport, RestartPlan, RoundSummary, Symptom, plan_restart
from ft.launcher.hang_search import HANGS_BEFORE_SEARCH, LEAVE_OUT_S
from ft.launcher.node import Node
from ft.watchdog import hang_dump


class Job:
    """The plans of a job on `count` nodes, whose groups end as the test says."""

    def __init__(self, count, min_nodes):
        self.nodes = [Node(str(number), str(number), "", 0, 1) for number in range(count)]
        self.plan = RestartPlan(self.nodes)
        self.now = 1e9
        self._min_nodes = min_nodes

    def end_group(self, after_s, **fields):
        self.now += after_s
        members = self.plan.invited
        reaches = {node.id: True for node in self.nodes}
        reports = {node.id: NodeReport(reaches=reaches, **fields) for node in members}
        waiting = {node: False for node in self.nodes if node not in members}
        summary = RoundSummary(members, reports, waiting, False, self.plan.search, self.now)
        plan = plan_restart(summary, self._min_nodes, len(self.nodes))
        self.plan = RestartPlan(**json.loads(json.dumps(asdict(plan))))
        assert len(self.plan.invited) >= self._min_nodes
        assert not self.plan.blamed

    def hang(self, after_s=60, symptom=Symptom.WAITING):
        event = {"event": "hang", "rank": 0, "cause": "hung"}
        self.end_group(after_s, suspects=[([symptom, 7], event)], stalled=True)

    def hangs_until_without(self, node, **options):
        hangs = 0
        while node in self.plan.invited:
            self.hang(**options)
            hangs += 1
            assert hangs < 100
        return hangs


@settings(max_examples=40)
@given(st.data(), st.integers(3, 16), st.sampled_from([Symptom.WAITING, Symptom.NOT_WAITING]))
def test_the_bad_node_is_left_out_and_in_the_end_no_other(data, count, symptom):
    can_spare = data.draw(st.integers(1, count - 2))
    job = Job(count, count - can_spare)
    bad = data.draw(st.sampled_from(job.nodes))
    turns = max(4, -(-count // can_spare))
    assert job.hangs_until_without(bad, symptom=symptom) < HANGS_BEFORE_SEARCH + turns

    job.end_group(after_s=60, status=76)  # a regroup does not let it back in
    assert bad not in job.plan.invited
    for _ in range(3):
        job.end_group(after_s=LEAVE_OUT_S, status=76)
        assert len(job.plan.invited) == count
        assert job.hangs_until_without(bad, symptom=symptom) <= 3
    assert set(job.nodes) - set(job.plan.invited) == {bad}


@pytest.mark.parametrize(("min_nodes", "after_s"), [(4, 60), (2, 3 * LEAVE_OUT_S)])
def test_no_node_is_left_out_if_all_are_needed_or_the_hangs_are_far_apart(min_nodes, after_s):
    job = Job(4, min_nodes)
    for _ in range(6):
        job.hang(after_s)
        assert job.plan.invited == job.nodes
        assert [event["event"] for event in job.plan.events] == ["hang"]


def test_only_the_hangs_before_the_search_cost_a_restart():
    job = Job(16, 15)
    costs = []
    while job.nodes[-1] in job.plan.invited:
        job.hang()
        costs.append(job.plan.costs_a_restart)
    assert costs == [True] * (HANGS_BEFORE_SEARCH - 1) + [False] * 16


def test_all_nodes_come_back_if_the_hang_is_in_every_group():
    job = Job(4, 2)
    sizes = []
    for _ in range(7):
        job.hang()
        sizes.append(len(job.plan.invited))
    assert sizes == [4, 4, 3, 3, 3, 3, 4]


def dump_of(monkeypatch, *states, timing=True):
    """The hang dump of a rank whose NCCL collectives have these states."""
    entries = [
        {
            "pg_id": 0,
            "process_group": ["0", "default_pg"],
            "time_created_ns": 1,
            "collective_seq_id": number,
            "profiling_name": f"nccl:all_gather {number}",
            "state": state,
            "retired": state == "completed",
            "time_discovered_started_ns": 5 if timing and state != "scheduled" else 0,
        }
        for number, state in enumerate(states, start=1)
    ]
    monkeypatch.setattr(hang_dump, "_flight_recorder", lambda: {"nccl": {"entries": entries}})
    return hang_dump.HangDump.collect()


def test_a_gpu_that_never_starts_its_collective_is_not_one_of_those_that_wait(monkeypatch):
    hung = dump_of(monkeypatch, "completed", "scheduled", "scheduled")
    waiting = dump_of(monkeypatch, "completed", "started", "scheduled")
    assert (hung.waiting_in, waiting.waiting_in) == (None, "nccl:all_gather 2")
    assert hung.entered == waiting.entered - 1
    # Without timing, "scheduled" may mean started too.
    untimed = dump_of(monkeypatch, "completed", "scheduled", "scheduled", timing=False)
    assert untimed.waiting_in == "nccl:all_gather 2"

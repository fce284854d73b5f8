"""A simulation of 2 to 64 nodes that come to one round, die, and disagree about the time."""

import random

import pytest

from ft.launcher.cluster.meeting import ARRIVAL_TIMEOUT_S, Meeting
from ft.launcher.node import Node

TICK_S = 0.25
LAST_CALL_S = 3


@pytest.mark.parametrize("seed", range(10))
def test_a_round_forms_in_time_and_waits_for_those_that_come_in_time(seed):
    rng = random.Random(seed)
    for _ in range(30):
        nodes = [Node(str(n), str(n), "", 0, 1) for n in range(rng.randint(2, 64))]
        least = rng.randint(1, len(nodes))
        most = rng.randint(least, len(nodes))
        invited = rng.sample(nodes, rng.randint(0, most))
        invited_only = len(invited) >= least
        may_come = invited if invited_only else nodes
        comes_at = {node: rng.uniform(0, 6) for node in may_come if rng.random() < 0.9}
        dies_at = {node: rng.uniform(0, 60) for node in list(comes_at)[1:]}
        clocks = {node: rng.uniform(-1e6, 1e6) for node in comes_at}
        meetings = {n: Meeting(invited, invited_only, least, most, LAST_CALL_S) for n in comes_at}

        members, now = None, 0.0
        while not members and now < 6 + ARRIVAL_TIMEOUT_S + LAST_CALL_S + 1:
            now += TICK_S
            arrived = {node for node in comes_at if comes_at[node] <= now}
            for node in sorted(arrived):
                if now < dies_at.get(node, 1e9):
                    members = members or meetings[node].members(arrived, now + clocks[node])

        if len(comes_at) < least:
            assert members is None
            continue
        assert least <= len(members) == min(len(arrived), most)
        assert arrived.intersection(invited) <= set(members) <= arrived
        is_full = len(members) == (len(invited) if invited_only else most)
        assert is_full or now >= sorted(comes_at.values())[least - 1] + LAST_CALL_S

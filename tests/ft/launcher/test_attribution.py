"""Who is blamed when a group ends, and which nodes are invited to the next one."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ft import Exit
from ft.launcher.attribution import NodeReport, RoundSummary, Symptom, plan_restart
from ft.launcher.node import Node


def node(name):
    return Node(name, name, "127.0.0.1", 0, 2)


def attribute(
    members,
    min_nodes,
    max_nodes,
    *,
    lost="",
    cuts=(),
    waiting="",
    unfit="",
    save_only=False,
    **fields,
):
    """Returns the plan, and the names of the invited nodes as one string.

    Each letter is a node of two ranks. `cuts` has the pairs that cannot reach each other. `fields`
    has, by node, the other fields of its report.
    """

    def reaches(source, target):
        return target not in lost and source + target not in cuts and target + source not in cuts

    reports = {}
    for name in members:
        if name not in lost:
            others = (members + waiting).replace(name, "")
            own = {"failures_left": 0 if name in unfit else 3, **fields.get(name, {})}
            reports[name] = NodeReport(
                **own, reaches={other: reaches(name, other) for other in others}
            )
    waiting_nodes = {node(name): name in unfit for name in waiting}
    summary = RoundSummary([node(name) for name in members], reports, waiting_nodes, save_only)
    plan = plan_restart(summary, min_nodes, max_nodes)
    return plan, "".join(invited.name for invited in plan.invited)


def suspects(rank, *key, cause="hung", stalled=True, raised=None):
    """The fields of a report that names this rank as its suspect."""
    event = {"event": "hang", "rank": rank, "cause": cause, "raised": raised}
    return {"suspects": [(list(key), event)], "stalled": stalled}


def named(plan):
    return [event["rank"] for event in plan.events]


@pytest.mark.parametrize(
    "culprit",
    [
        (Symptom.FAILED,),
        (Symptom.FROZEN, 99),
        (Symptom.UNRESPONSIVE, 99),
        (Symptom.NOT_WAITING, 7),
        (Symptom.WAITING, 6),
    ],
)
def test_the_rank_that_others_wait_for_is_named_on_whichever_node(culprit):
    waits = (Symptom.WAITING, 7)
    reports = {"a": suspects(0, *waits), "b": suspects(3, *culprit), "c": suspects(4, *waits)}
    plan, invited = attribute("abc", 1, 3, **reports)
    assert (named(plan), invited) == ([3], "abc")


def silent(*ranks, then=None):
    """The fields of a report with ranks that do not answer, and perhaps one that does."""
    found = [suspects(rank, Symptom.UNRESPONSIVE, 9) for rank in ranks] + [then] * bool(then)
    return {"suspects": [fields["suspects"][0] for fields in found], "stalled": True}


@pytest.mark.parametrize(
    ("a", "b", "rank", "blamed"),
    [
        (silent(0, 1), suspects(3, Symptom.NOT_WAITING, 7), 3, ["b"]),
        (silent(0), silent(2, then=suspects(3, Symptom.NOT_WAITING, 7)), 3, ["b"]),
        (silent(0, 1), silent(2, 3), 0, []),
        (suspects(0, Symptom.WAITING, 7), silent(2, 3), 2, []),
    ],
)
def test_several_silent_ranks_count_as_waiting(a, b, rank, blamed):
    plan, _ = attribute("ab", 1, 2, a=a, b=b)
    assert (named(plan), plan.blamed) == ([rank], blamed)


def test_a_node_without_its_gpu_is_not_invited_even_to_make_up_the_minimum():
    b = {**suspects(2, Symptom.FAILED), "lost_gpu": True}
    plan, invited = attribute("ab", 2, 2, b=b)
    assert (plan.status, named(plan), invited) == (None, [2], "a")


def test_nobody_is_blamed_for_a_few_missed_pings():
    plan, invited = attribute("ab", 1, 2, a=suspects(0, Symptom.NOT_WAITING, stalled=False))
    assert (plan.events, plan.blamed, invited) == ([], [], "ab")


def test_an_error_that_every_node_raises_counts_against_none():
    a = suspects(0, Symptom.FAILED, cause="raised ValueError", raised="ValueError")
    b = suspects(2, Symptom.FAILED, cause="raised ValueError", raised="ValueError")
    plan, _ = attribute("ab", 1, 2, a=a, b=b)
    assert (named(plan), plan.blamed) == ([0], [])


def test_a_member_that_could_not_start_comes_back_as_a_waiting_node():
    reports = {"a": NodeReport(reaches={"b": True})}
    plan = plan_restart(RoundSummary([node("a"), node("b")], reports, {node("b"): False}), 1, 2)
    assert (named(plan), plan.invited) == ([2], [node("a"), node("b")])


def test_after_a_failure_nodes_hand_their_shards_over_before_they_leave():
    leaves = {"leaving": True}
    assert attribute("abc", 1, 3, a=leaves, b=leaves, c=suspects(4, Symptom.FROZEN))[1] == "abc"


def test_a_lost_node_is_blamed_and_not_those_that_miss_it():
    plan, invited = attribute("abc", 1, 3, lost="b", a=suspects(0, Symptom.NOT_WAITING))
    assert (named(plan), invited) == ([2], "ac")
    assert plan.events[0]["cause"] == "was lost with node b"


@pytest.mark.parametrize(
    ("members", "cuts", "expected"),
    [
        ("abc", ["ab", "ac"], "bc"),
        ("abc", ["ab"], "ac"),
        ("ab", ["ab"], "a"),
        ("abcde", [x + y for x in "ab" for y in "cde"], "cde"),
    ],
)
def test_the_larger_side_of_a_partition_goes_on(members, cuts, expected):
    plan, invited = attribute(members, 1, 5, cuts=cuts)
    assert invited == expected
    assert all("cut off" in event["cause"] for event in plan.events)


def test_a_spare_takes_only_a_free_place():
    assert attribute("ab", 2, 2, waiting="st")[1] == "ab"
    assert attribute("ab", 2, 2, waiting="st", lost="a")[1] == "bs"
    assert attribute("ab", 2, 2, waiting="st", lost="as")[1] == "bt"


def test_a_node_that_keeps_failing_is_left_out_only_if_the_others_are_enough():
    third_time = {"b": {**suspects(2, Symptom.FAILED), "failures_left": 1}}
    assert attribute("abc", 2, 3, **third_time)[1] == "ac"
    assert attribute("abc", 3, 3, **third_time)[1] == "acb"
    assert attribute("abc", 3, 3, waiting="s", **third_time)[1] == "acs"
    assert attribute("ab", 2, 3, waiting="s", unfit="s")[1] == "ab"
    assert attribute("ab", 2, 3, waiting="s", unfit="s", lost="a")[1] == "bs"


def test_a_signalled_node_leaves_alone_or_stops_all():
    saved = {"a": {"leaving": True, "status": Exit.STOPPED}}
    plan, invited = attribute("abc", 2, 3, **saved)
    assert (plan.status, plan.failed, invited) == (None, False, "bc")
    assert attribute("abc", 3, 3, **saved)[0].status == Exit.STOPPED
    assert attribute("abc", 3, 3, waiting="s", **saved)[1] == "bcs"


def test_a_stop_that_was_not_saved_gets_a_round_only_to_save():
    stuck = {"a": {"leaving": True, "out_of_restarts": True}}
    plan, invited = attribute("abc", 3, 3, lost="c", **stuck)
    assert (plan.save_only, plan.status, invited) == (True, None, "ab")
    plan, _ = attribute("ab", 3, 3, save_only=True, **stuck)
    assert (plan.status, plan.failed) == (Exit.STOPPED, True)


def test_all_nodes_give_up_together_and_only_at_a_failure():
    assert attribute("ab", 1, 2, b={"out_of_restarts": True})[0].status == Exit.GAVE_UP
    assert (
        attribute("ab", 1, 2, b={"out_of_restarts": True, "status": Exit.REGROUP})[0].status is None
    )
    plan, _ = attribute("ab", 1, 2, b={"status": Exit.BAD_INPUT, "refusal": "no"})
    assert (plan.status, plan.message) == (Exit.BAD_INPUT, "no")


@given(
    lost=st.sets(st.sampled_from("abcdest")),
    unfit=st.sets(st.sampled_from("abcdest")),
    cuts=st.sets(st.sampled_from([a + b for a in "abcde" for b in "abcdest" if a < b])),
    sizes=st.tuples(st.integers(1, 5), st.integers(5, 7)),
)
def test_those_invited_are_live_reach_one_another_and_fit_the_range(lost, unfit, cuts, sizes):
    _, invited = attribute("abcde", *sizes, lost=lost, cuts=cuts, waiting="st", unfit=unfit)
    assert not set(invited) & lost
    assert not {a + b for a, b in itertools.permutations(invited, 2)} & cuts
    assert len(invited) <= sizes[1]
    assert not set(invited) & unfit or len(invited) <= sizes[0]
    assert invited or lost >= set("abcde")

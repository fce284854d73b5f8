"""Which faults a trial draws, and at which steps."""

import collections
import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ft import InputError
from ft.chaos.faults import AFTER_SDC, KINDS
from ft.chaos.schedule import draw, steps_needed
from ft.chaos.settings import TrialSettings

DEFAULT = TrialSettings(
    min_nodes=1,
    max_nodes=3,
    nproc=1,
    memory_every=1,
    disk_every=4,
    keep=3,
    spike_guard=True,
    audit_every=10,
)


@st.composite
def any_settings(draw):
    min_nodes, max_nodes = draw(st.sampled_from([(1, 1), (1, 2), (1, 3), (2, 2)]))
    return TrialSettings(
        min_nodes,
        max_nodes,
        nproc=draw(st.integers(1, 2)),
        memory_every=draw(st.integers(0, 3)),
        disk_every=draw(st.integers(0, 9)),
        keep=draw(st.integers(1, 2)),
        spike_guard=draw(st.booleans()),
        audit_every=draw(st.integers(0, 9)),
        fixed_batch=draw(st.booleans()),
        own_loop=draw(st.booleans()),
        wrapped=draw(st.booleans()),
    )


@given(any_settings(), st.integers(), st.integers(1, 60), st.none() | st.integers(0, 300))
def test_every_fault_has_what_it_needs(settings, seed, count, spare):
    steps = None if spare is None else 4 + 4 * count + spare
    schedule = draw(settings, seed, count, steps)
    assert schedule == draw(settings, seed, count, steps)
    assert len(schedule.faults) == count
    assert schedule.steps == (steps or schedule.steps)
    assert sum(fault.needs_bad_data for fault in schedule.faults) <= 1
    nodes = settings.first_nodes
    free_from = 4
    for before, fault in zip([None, *schedule.faults], schedule.faults, strict=False):
        assert KINDS[fault.kind].needs in settings.provides(nodes)
        if before and before.meets_next:
            assert (before.kind, fault.kind in AFTER_SDC) == ("sdc", True)
            assert before.step < fault.step <= before.step + settings.audit_every
        else:
            assert fault.step >= free_from
        nodes = max(nodes + KINDS[fault.kind].node_change, settings.min_nodes)
        free_from = fault.step + steps_needed(fault.kind, settings)
        assert settings.min_nodes <= nodes <= settings.max_nodes
    assert free_from <= schedule.steps


def test_kinds_come_about_equally_often():
    schedules = [draw(DEFAULT, seed, 14).faults for seed in range(200)]
    assert min(len({fault.kind for fault in faults}) for faults in schedules) >= 10
    counts = collections.Counter(fault.kind for faults in schedules for fault in faults)
    assert counts.keys() == KINDS.keys()
    assert min(counts.values()) > 200 * 14 / len(KINDS) / 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_chosen_kind_comes_first_and_others_only_make_room(kind):
    drawn = [fault.kind for fault in draw(DEFAULT, 0, 5, kinds=[kind]).faults]
    assert drawn[0] == kind
    assert set(drawn) <= {kind, "join-node", "lose-node", "kill-forward"}


def test_what_cannot_be_injected_is_refused():
    with pytest.raises(InputError, match=r"do not fit into train\.steps=20"):
        draw(DEFAULT, 0, 14, steps=20)
    native = dataclasses.replace(DEFAULT, min_nodes=2, max_nodes=2)
    with pytest.raises(InputError, match="join-node cannot happen"):
        draw(native, 0, 1, kinds=["join-node"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["train.stepz=3"], "did you mean train.steps"), (["train.steps=9"], "do not fit")],
)
def test_bad_overrides_are_refused_before_anything_is_made(ftgpt, tmp_path, arguments, cause):
    assert cause in ftgpt("chaos", f"run.dir={tmp_path}/a", *arguments, status=2)
    assert not list(tmp_path.iterdir())

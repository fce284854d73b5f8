"""The decisions behind a restart's proof, as pure functions."""

from hypothesis import given
from hypothesis import strategies as st

import ft
from ft.checkpoint.catalog import Candidate, Copy, Proof, choose, needs_storage
from ft.guard.first_times import Conditions, Setup, comparable
from ft.guard.recompute import first_dispute
from ft.guard.repeats import steps_to_rehearse
from ft.records import fingerprints
from ft.records.fingerprints import FirstTime
from ft.records.history import History

SETUP = Setup("code", "launch")


def rows(steps, history=None, generation=1):
    conditions = Conditions(SETUP, history or History())
    return [FirstTime(n, f"loss {n}", conditions.of(n), "2", "launch", generation) for n in steps]


def steps_compared(made, restored, decisions=(), setup=SETUP, saved_by=1):
    conditions = Conditions(setup, History(list(decisions)))
    return [row.step for row in comparable(reversed(made), conditions, restored, saved_by)]


def test_only_like_is_compared_with_like():
    made = rows(range(1, 9))
    assert steps_compared(made, 5) == [6, 7, 8]
    assert steps_compared(made, 5, setup=Setup("code", "another launch")) == [6, 7, 8]
    assert steps_compared(made, 5, setup=Setup("edited", "launch")) == []
    for kind in "settings", "resize", "skip", "audit":
        assert steps_compared(made, 5, [{"kind": kind, "step": 8}]) == [6, 7]
    for kind in "triage", "discard", "settle":
        assert steps_compared(made, 5, [{"kind": kind, "step": 6}]) == [6, 7, 8]
    assert steps_compared(made, 5, [{"kind": "discard", "step": 7, "corrupt": True}]) == [6]
    assert steps_compared(made, 2, [{"kind": "mismatch", "step": 3, "sound_until": 4}]) == [3, 4]


def test_nothing_is_compared_across_a_gap_or_with_another_way_to_the_checkpoint():
    assert steps_compared(rows([1, 2, 3, 5, 6]), 1) == [2, 3]
    made_again = rows([1, 2]) + rows([3, 4, 5, 6], generation=2)
    assert steps_compared(made_again, 4, saved_by=2) == [5, 6]
    assert steps_compared(made_again, 4, saved_by=1) == []


def test_a_row_replaces_the_later_ones_and_damage_hides_all_before_it(tmp_path):
    run = ft.RunDir(tmp_path)
    appender = fingerprints.Appender(run)
    for row in rows([1, 2, 3, 4]) + rows([3], generation=2):
        appender.append(row)
    assert [row[::5] for row in fingerprints.newest_first(run)] == [(3, 2), (2, 1), (1, 1)]

    whole = run.fingerprints_file.read_bytes()
    intact = list(fingerprints.newest_first(run))
    for offset in range(len(whole) - 1):
        damaged = bytearray(whole)
        damaged[offset] ^= 1
        run.fingerprints_file.write_bytes(damaged)
        found = list(fingerprints.newest_first(run))
        assert found == intact[: len(found)]


def test_the_file_keeps_its_newest_rows_and_does_not_grow_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_KEPT_BYTES", 2000)
    run = ft.RunDir(tmp_path)
    appender = fingerprints.Appender(run)
    for row in rows(range(1, 101)):
        appender.append(row)
        fingerprints.trim(run)
        assert run.fingerprints_file.stat().st_size <= 4000
    assert [row.step for row in fingerprints.newest_first(run)][:9] == list(range(100, 91, -1))


def in_ram(*steps):
    return [Candidate(step, 1, [[Copy(0, "slot")]]) for step in steps]


def stored(*steps):
    return [Candidate(step) for step in steps]


def first_choice(candidates, *proof):
    return choose(candidates, proof=Proof(*proof))[0].step


def test_a_restart_repeats_two_steps_if_ram_allows_it_and_one_in_any_case():
    assert first_choice(in_ram(20, 19, 18) + stored(20, 10), 20, 0) == 18
    assert first_choice(in_ram(20, 19) + stored(10), 20, 0) == 19
    assert first_choice(in_ram(900, 800, 700), 900, 0) == 800
    assert first_choice(in_ram(900, 899, 700), 900, 0) == 899
    assert first_choice(in_ram(20) + stored(20, 10), 20, 0) == 10
    assert first_choice(stored(19, 10), 20, 0) == 19
    assert first_choice(stored(20, 10), 20, 20) == 20  # an audit has vouched for it
    assert first_choice(stored(19, 10), 20, 20, 20) == 10
    assert first_choice(in_ram(20, 18, 17) + stored(10), 20, 20, 18) == 10
    assert first_choice(in_ram(22, 21, 18), 20, 0) == 22  # its fingerprints are lost


def test_a_proof_from_ram_leaves_storage_alone():
    proof = Proof(20, 0)
    assert not needs_storage(choose(in_ram(20, 19, 18), proof=proof), 20, proof)
    assert needs_storage(choose(in_ram(20), proof=proof), 20, proof)


@given(st.integers(0, 12), st.integers(0, 6), st.integers(0, 12), st.integers(0, 12))
def test_a_dry_run_lies_inside_its_session_and_begins_where_wanted(snapshot, more, restored, count):
    session = range(restored + 1, restored + 1 + count)
    dry = steps_to_rehearse(snapshot, snapshot + more, session)
    assert bool(dry) == (count >= 2 and snapshot <= session[-1])
    if dry:
        assert dry.start - 1 in session
        assert dry[-1] in session
    if snapshot in session and snapshot + max(more, 2) in session:
        assert dry == range(snapshot + 1, snapshot + max(more, 2) + 1)


def test_a_dispute_is_between_two_ranks_of_one_stack():
    results = [(0, 0, "a"), (0, 1, "a"), (0, 2, "b"), (1, 1, "c"), (1, 0, "c")]
    assert first_dispute(results, "xxx") == (0, {0: "a", 2: "b"})
    assert first_dispute(results, "xxy") is None

"""The decision log, the generations that fence it, and the JSON-lines files under both."""

import fcntl
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ft import InputError, RunDir
from ft.records import jsonl
from ft.records.decisions import read_history
from ft.records.generations import Generation, Superseded
from ft.records.history import Wish

FIRST = {"a": 0, "b": 0}


class OneRank:
    """Takes the place of a Group."""

    def lead(self, action):
        return action()


def decide(generation, step, **changes):
    generation.grant(OneRank(), FIRST, Wish(FIRST | changes), step - 1)


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 2), st.integers(0, 2)), max_size=6))
def test_a_change_rewrites_the_future_and_never_the_past(tmp_path_factory, resumes):
    run = RunDir(tmp_path_factory.mktemp("run"))
    expected = dict.fromkeys(range(1, 8), FIRST)
    last_change = 1
    for step, a, b in resumes:
        decide(Generation.claim(run), step, a=a, b=b)
        wanted = {"a": a, "b": b}
        if wanted != expected[7]:
            last_change = max(last_change, step)  # an earlier choice stays at its step
            expected |= dict.fromkeys(range(last_change, 8), wanted)
    log = read_history(run)
    assert {step: log.settings(FIRST, step) for step in expected} == expected
    for step in expected:
        until = min(log.unchanged_until(step) or 7, 7)
        assert until >= step
        assert all(expected[later] == expected[step] for later in range(step, until + 1))


def test_a_superseded_writer_is_stopped_or_else_ignored(tmp_path):
    run = RunDir(tmp_path)
    old = Generation.claim(run)
    decide(old, 2, a=1)
    new = Generation.claim(run)
    with pytest.raises(Superseded, match="taken over"):
        decide(old, 3, a=2)
    old.check = lambda: None  # as if it froze between its check and its write
    decide(old, 3, a=2)
    decide(new, 5, a=1, b=1)
    assert [row["step"] for row in read_history(run).in_force()] == [2, 5]


def test_a_half_written_decision_is_dropped(tmp_path):
    run = RunDir(tmp_path)
    Generation.claim(run)
    run.decisions_file.write_text('{"time": 1.5, "generation": 1, "kind": "sett')
    decide(Generation.claim(run), 4, b=1)
    assert [row["settings"] for row in read_history(run).in_force()] == [{"b": 1}]


def test_a_decision_that_a_kill_left_without_a_copy_gets_one(tmp_path):
    run = RunDir(tmp_path)
    Generation.claim(run)
    jsonl.append(run.decisions_file, {"generation": 1, "kind": "discard", "step": 2, "spike": 3})
    assert len(Generation.claim(run).history.decisions) == 1
    run.decisions_file.write_text(run.decisions_file.read_text().replace("3", "7"))
    with pytest.raises(InputError, match="Put back line 1"):
        read_history(run)


def test_a_lost_last_decision_is_refused_with_advice_that_works(tmp_path):
    run = RunDir(tmp_path)
    generation = Generation.claim(run)
    decide(generation, 2, a=1)
    first_line = run.decisions_file.read_text()
    decide(generation, 3, b=1)
    run.decisions_file.write_text(first_line)
    with pytest.raises(InputError, match="Put back line 2") as refusal:
        Generation.claim(run)
    run.decisions_file.write_text(first_line + str(refusal.value).partition("it: ")[2] + "\n")
    assert Generation.claim(run).history == generation.history


def test_no_flipped_bit_or_cut_in_a_record_changes_what_is_read(tmp_path):
    run = RunDir(tmp_path)
    run.create({"seed": 1}, {"data": {"fingerprint": "3f"}})
    decide(Generation.claim(run), 2, a=1)
    decide(Generation.claim(run), 3, b=1)

    def read():
        return read_history(run), run.claims.read_all(), run.environment(), run.first_config()

    expected = read()
    for file in [path for path in tmp_path.rglob("*.*") if path != run.events_file]:
        whole = file.read_bytes()
        for at in range(len(whole)):
            flipped = [whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :] for bit in (1, 128)]
            for content in whole[:at], *flipped:
                file.write_bytes(content)
                try:
                    assert read() == expected, content
                except InputError as refusal:
                    assert file.name in str(refusal)
        file.write_bytes(whole)


def test_a_replaced_writers_rows_are_skipped_but_one_damaged_generation_hides_nothing(tmp_path):
    log = tmp_path / "log"
    for number, generation in enumerate([1, 9, 1, 2, 2, 1, 2]):
        jsonl.append(log, {"number": number, "generation": generation})
    assert [row["number"] for row in jsonl.read(log)] == [0, 1, 2, 3, 4, 6]


def test_a_log_stays_usable_when_a_row_is_cut_at_any_byte(tmp_path):
    log = tmp_path / "log"
    row = json.dumps({"step": 2, "text": "}{"})
    for length in range(len(row)):
        log.write_text('{"step": 1}\n' + row[:length])
        follower = jsonl.Follower(log)
        assert follower.read() == [{"step": 1}]
        jsonl.append(log, {"step": 3, "loss": float("nan")})
        assert follower.read() == [{"step": 3, "loss": None}]


def test_a_frozen_writer_does_not_block_a_log(tmp_path):
    log = tmp_path / "log"
    with log.open("w") as frozen:
        fcntl.flock(frozen, fcntl.LOCK_EX)
        jsonl.append(log, {"step": 1})
    assert jsonl.read(log) == [{"step": 1}]


def test_a_restart_reads_few_claims_however_many_there_are(tmp_path, monkeypatch):
    run = RunDir(tmp_path)
    decide(Generation.claim(run), 2, a=1)
    for _ in range(30):
        Generation.claim(run)
    read, numbers = run.claims.read, set()
    monkeypatch.setattr(run.claims, "read", lambda number: numbers.add(number) or read(number))
    assert Generation.claim(run).history.settings(FIRST) == {"a": 1, "b": 0}
    assert numbers == {2, 31}


def test_a_generation_writes_nothing_to_the_empty_folder_that_an_unmounted_one_leaves(tmp_path):
    (folder := tmp_path / "run").mkdir()
    generation = Generation.claim(RunDir(folder))
    folder.rename(tmp_path / "away")
    folder.mkdir()
    with pytest.raises(OSError, match="claim is gone"):
        generation.record(kind="leave", step=1)
    assert not list(folder.iterdir())

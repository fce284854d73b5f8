"""Repeating a command: unchanged, and with other settings."""

import pytest
from support import BLOCKING, field, inject, write_text

from ft import RunDir, harness
from ft.base import checksums
from ft.records import jsonl

pytestmark = pytest.mark.job

DIES_AT_8 = ["launch.max_restarts=0", BLOCKING, inject(("kill", 0, 8, "update"))]


def test_a_finished_run_says_so_and_is_left_alone(run):
    first = run().run
    before = first.events_file.read_bytes(), first.metrics_file.read_bytes()
    assert "already finished at step 12" in run("launch.nproc=2", "eval.every=1").output
    assert (first.events_file.read_bytes(), first.metrics_file.read_bytes()) == before
    assert "optim.lr was 0.003 and is now 0.1" in run("optim.lr=0.1", status=2).output
    assert "is at step 12" in run("train.steps=11", status=2).output


def test_fixed_keys_and_another_corpus_are_refused_by_name(run, reference, tmp_path):
    begun = run(*DIES_AT_8, status=1).run
    other = write_text(tmp_path / "other.txt", seed=1)
    for change in [
        "seed=1",
        "model.n_layer=3",
        "model.block_size=12",
        "data.shuffle=false",
        "data.tokenizer=char",
        f"data.path={other}",
    ]:
        assert f"{change.partition('=')[0]} was" in run(change, status=2).output
    assert len(begun.events("start")) == 1

    run(f"data.path={write_text(tmp_path / 'moved.txt')}")  # the same text in another place
    assert harness.first_difference(reference, begun.path) is None
    assert jsonl.read(begun.decisions_file) == []


def test_a_changed_setting_holds_from_the_step_after_the_restore(run, reference):
    run(*DIES_AT_8, status=1)
    outcome = run("optim.lr=0.006")
    (decision,) = jsonl.read(outcome.run.decisions_file)
    assert (decision["step"], decision["settings"]) == (8, {"optim.lr": 0.006})
    assert "from step 8: optim.lr=0.006" in outcome.output
    assert outcome.run.first_config()["optim"]["lr"] == 0.003
    plain, changed = RunDir(reference).steps(), outcome.run.steps()
    assert [changed[s]["lr"] / plain[s]["lr"] for s in range(1, 13)] == [1] * 7 + [2] * 5


def test_another_stack_is_said_once(run):
    begun = run(*DIES_AT_8, status=1).run
    checksums.write(begun.stack_file, checksums.read(begun.stack_file) | {"torch": "2.0.0"})
    output = run().output
    assert "torch was 2.0.0" in output
    assert "bits may differ" in output
    assert "bits may differ" not in run("train.steps=13").output


def test_the_records_of_a_run_cannot_be_edited_or_lost_unnoticed(run):
    begun = run(*DIES_AT_8, status=1).run
    recorded = begun.config_file.read_text()
    begun.config_file.write_text(recorded.replace("seed: 0", "seed: 5"))
    assert "was edited" in run("seed=5", status=2).output
    begun.config_file.write_text(recorded)
    begun.metrics_file.unlink()
    assert field(run().run, "restore") == [6]

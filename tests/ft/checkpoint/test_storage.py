"""Resuming from storage that is damaged, out of reach, or another run's."""

import functools
import json
import shutil

import pytest
from support import BLOCKING, DISK_ONLY, NO_REWIND, field, flip_bit, inject

from ft import RunDir, harness
from ft.records import jsonl
from ft.session.step_gate import StepGate

pytestmark = pytest.mark.job

DIES_AT_8 = ["launch.max_restarts=0", inject(("kill", 0, 8))]


@pytest.fixture
def run(run):
    """Without snapshots in RAM, which would hide what happens to the stored checkpoints."""
    return functools.partial(run, *DISK_ONLY)


def folder(run, step):
    return run.path / "checkpoints" / f"step-{step:08d}"


def shard(run, step):
    return sorted(folder(run, step).glob("*.safetensors"))[-1]


@pytest.mark.parametrize(
    "changes",
    [
        ["train.steps=18"],
        ["train.steps=15", "model.dropout=0", "train.global_batch=6", "train.micro_batch=3"],
    ],
)
def test_steps_that_are_run_again_follow_the_decisions(run, reference, tmp_path, changes):
    run(name="calm")
    shutil.copytree(tmp_path / "calm", tmp_path / "run")
    calm = run(*changes, name="calm").run

    hurt = run(*changes, "launch.max_restarts=0", inject(("kill", 0, 14)), status=1).run
    flip_bit(shard(hurt, 12))
    output = run(*changes, "launch.nproc=2").output
    assert "steps up to 12 keep their first settings: " in output
    assert field(hurt, "restore")[:2] == [12, 9]
    assert len(jsonl.read(hurt.decisions_file)) == 1
    assert hurt.steps()[11]["lr"] == RunDir(reference).steps()[11]["lr"]
    assert harness.first_difference(calm.path, hurt.path) is None


def test_a_checkpoint_of_an_abandoned_timeline_is_never_resumed(run, tmp_path):
    hurt = run(*DIES_AT_8, status=1).run
    flip_bit(shard(hurt, 6))
    run("optim.lr=0.006", "launch.max_restarts=0", inject(("kill", 0, 5)), status=1)
    flip_bit(shard(hurt, 6))  # whole again, but made with the old learning rate
    run("optim.lr=0.006", "checkpoint.every=5", "checkpoint.keep=9")
    assert field(hurt, "restore") == [3, 3]
    assert not folder(hurt, 6).exists()


DAMAGE = {
    "shard missing": lambda run: shard(run, 6).unlink(),
    "shard cut short": lambda run: shard(run, 6).write_bytes(shard(run, 6).read_bytes()[:-1]),
    "shard bit": lambda run: flip_bit(shard(run, 6)),
    "manifest missing": lambda run: (folder(run, 6) / "manifest.json").unlink(),
    "manifest bit": lambda run: flip_bit(folder(run, 6) / "manifest.json", 11),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_all_ranks_fall_back_together_and_save_the_step_again(run, reference, damage):
    hurt = run(*DIES_AT_8, status=1).run
    DAMAGE[damage](hurt)
    output = run("launch.nproc=2").output
    assert f"passing over a checkpoint: {folder(hurt, 6)}/" in output
    assert field(hurt, "restore") == [3]
    manifest = json.loads((folder(hurt, 6) / "manifest.json").read_text())
    listed = {file["name"] for file in manifest["files"]}
    assert {path.name for path in folder(hurt, 6).glob("*.safetensors")} == listed
    assert harness.first_difference(reference, hurt.path) is None


def test_never_starts_again_from_step_0_in_silence(run, reference):
    hurt = run(*DIES_AT_8, "checkpoint.keep=1", NO_REWIND, status=1).run
    flip_bit(shard(hurt, 6))
    assert f"no checkpoint is usable: {shard(hurt, 6)} fails" in run(status=1).output
    folder(hurt, 6).rename(folder(hurt, 7))
    (folder(hurt, 7) / "manifest.json").unlink()  # all that is left is a save that was cut short
    assert "has none, but step 6 was saved" in run(status=1).output
    assert "starting again from step 0" in run("checkpoint.start_over=true").output
    assert harness.first_difference(reference, hurt.path) is None


def test_a_finished_run_makes_a_damaged_last_checkpoint_again(run, reference):
    hurt = run().run
    flip_bit(shard(hurt, 12))
    run()
    assert field(hurt, "restore") == [9]
    assert harness.first_difference(reference, hurt.path) is None


def test_a_failed_save_is_loud_and_only_the_last_is_fatal(run, tmp_path):
    begun = run("launch.max_restarts=0", inject(("kill", 0, 5)), status=1).run
    for step in 6, 12:
        folder(begun, step).write_text("a file in the folder's place")
    output = run(status=1).output
    assert "step 6 was not saved" in output
    assert "error: cannot save step 12" in output
    assert field(begun, "checkpoint") == [3, 9]
    assert not begun.events("finish")


def test_another_runs_checkpoints_are_not_touched(run, tmp_path):
    shared = f"checkpoint.dir={tmp_path / 'shared'}"
    run(shared, NO_REWIND, name="first")
    assert "another run" in run(shared, status=2).output
    run(*DIES_AT_8, status=1)
    assert "another run" in run(shared, status=2).output
    assert len(list(tmp_path.glob("shared/*/manifest.json"))) == 3


def test_a_forgotten_or_mistyped_checkpoint_dir_loses_nothing(run, ftgpt, tmp_path):
    done = run(f"checkpoint.dir={tmp_path / 'elsewhere'}").run
    refusal = ftgpt(
        "resume", done.path, f"checkpoint.dir={tmp_path}/typo", "train.steps=13", status=2
    )
    assert f"step 12 was saved in {tmp_path / 'elsewhere'}" in refusal
    assert not (tmp_path / "typo").exists()
    assert field(run("train.steps=13").run, "restore") == [12]


def test_storage_that_is_unmounted_is_an_outage(run, start, reference, tmp_path):
    """A folder that is renamed, with an empty one in its place, is what an unmount leaves."""
    share = tmp_path / "share"
    settings = [f"checkpoint.dir={share}/saves", "checkpoint.memory_every=1", BLOCKING]
    gate = StepGate(until=4)
    gate.write(RunDir(tmp_path / "run"))
    with start(*settings) as job:
        job.wait_for("held")
        share.rename(tmp_path / "unmounted")
        share.mkdir()
        StepGate.path(job.run).unlink()
        assert job.wait() == 75, job.output()
        assert "run-id.txt is not there. Is it mounted?" in job.output()
    run(*settings, "checkpoint.memory_every=1", status=75)
    assert (
        "Is it mounted?"
        in run(*settings, f"checkpoint.memory_dir={tmp_path}/none", status=75).output
    )
    assert not list(share.iterdir())

    (tmp_path / "unmounted").replace(share)
    run(*settings)
    assert job.run.events("restore")[-1]["step"] == 12
    assert harness.first_difference(reference, job.run.path) is None


def test_a_run_does_not_go_past_a_milestone_that_it_cannot_save(run, ftgpt, reference):
    settings = ["checkpoint.milestone_every=5", "checkpoint.memory_every=1"]
    begun = run(*settings, "launch.max_restarts=0", inject(("kill", 0, 4)), status=1).run
    folder(begun, 5).write_text("a file in the folder's place")
    for _ in "as it trains", "as it resumes from RAM":
        assert "error: cannot save step 5" in run(*settings, status=1).output
        assert max(begun.steps()) == 5
    folder(begun, 5).unlink()
    run(*settings)
    assert ftgpt("checkpoints", begun.path).count("ok, milestone") == 2
    assert harness.first_difference(reference, begun.path) is None

    shutil.rmtree(folder(begun, 5))
    assert "missing: it was a milestone" in ftgpt("checkpoints", begun.path, status=1)


def test_checkpoints_that_were_only_out_of_reach_are_not_deleted(run, tmp_path):
    done = run("checkpoint.keep=9").run
    hidden = [shard(done, step) for step in (6, 9, 12)]
    for file in hidden:
        file.rename(file.with_suffix(".away"))
    run(
        "checkpoint.every=1",
        "checkpoint.keep=1",
        "launch.max_restarts=0",
        inject(("kill", 0, 5)),
        status=1,
    )
    for file in hidden:
        file.with_suffix(".away").rename(file)
    assert field(run().run, "restore") == [3, 12]


def test_a_second_run_or_a_copy_cannot_share_a_checkpoint_dir(run, tmp_path):
    shared = f"checkpoint.dir={tmp_path / 'shared'}"
    run(shared, "launch.max_restarts=0", inject(("kill", 0, 1)), status=1)  # it has saved nothing
    assert "is another run's" in run(shared, name="second", status=2).output
    run(shared).run.path.rename(tmp_path / "renamed")
    for name in "copy", "run":
        shutil.copytree(tmp_path / "renamed", tmp_path / name)
        assert "is a copy of" in run(shared, "train.steps=13", name=name, status=2).output
    shutil.rmtree(tmp_path / "run")
    shutil.copytree(tmp_path / "shared", tmp_path / "own")
    assert field(run(shared, "train.steps=13", name="renamed").run, "restore") == [12]

    # Both pieces of advice work. But a copy cannot go back to the original's storage.
    run(f"checkpoint.dir={tmp_path / 'own'}", "train.steps=14", name="copy")
    run(shared, "train.steps=15", name="copy", status=2)
    shutil.copytree(tmp_path / "renamed", tmp_path / "moved")
    (tmp_path / "shared/run-id.txt").unlink()
    assert field(run(shared, "train.steps=14", name="moved").run, "restore") == [12, 13]


def test_a_copy_cannot_take_the_checkpoints_inside_the_original(run, tmp_path):
    original = run("train.steps=2", "launch.nproc=1").run
    shutil.copytree(original.path, tmp_path / "copy")
    inside = f"checkpoint.dir={original.path}/checkpoints"
    assert "is a copy of" in run(inside, name="copy", status=2).output

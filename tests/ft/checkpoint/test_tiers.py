"""The asynchronous saves of a whole run, and its node's memory."""

import errno
import itertools
import os
import shutil
import sys
import time

import pytest
from support import (
    BLOCKING,
    DISK_ONLY,
    FTGPT,
    NO_REWIND,
    TRAIN,
    UNCHECKED,
    field,
    flip_bit,
    inject,
    private_namespace,
    saves,
)

from ft import RunDir, harness
from ft.checkpoint.tiers import memory
from ft.records import jsonl
from ftgpt import cli

pytestmark = pytest.mark.job


@pytest.fixture
def ram(tmp_path):
    return tmp_path / "ram"


@pytest.fixture
def every_step(ram):
    """Overrides for a snapshot at every step, in a RAM folder that only this test uses."""
    return ["checkpoint.memory_every=1", f"checkpoint.memory_dir={ram}"]


def repeats(run):
    """Return how many steps each restart had to run again."""
    steps = [row["step"] for row in jsonl.read(run.metrics_file)]
    return [a - b + 1 for a, b in itertools.pairwise(steps) if b <= a]


def test_the_defaults_choose_their_intervals_and_say_why(run, reference, ram):
    auto = ["checkpoint.every=auto", "checkpoint.memory_every=auto"]
    outcome = run(*auto, f"checkpoint.memory_dir={ram}", inject(("kill", 1, 11)))
    assert harness.first_difference(reference, outcome.run.path) is None
    assert "saving to disk every " in outcome.output
    choices = [row for row in outcome.run.events("interval") if row["tier"] == "memory"]
    assert (choices[0]["failures"], choices[0]["mtbf_s"]) == (0, 10800)
    assert choices[-1]["failures"] == 1
    assert choices[-1]["mtbf_s"] < 10800


def test_a_killed_worker_costs_two_steps_at_most(run, reference, every_step, ram):
    faults = [("kill", 0, 4, "forward"), ("kill", 1, 6, "update"), ("kill", 1, 9, "snapshot")]
    hurt = run(*every_step, inject(*faults, ("kill", 0, 12, "backward"))).run
    assert field(hurt, "restore", "source") == ["memory"] * 4
    assert max(repeats(hurt)) <= 2
    assert harness.first_difference(reference, hurt.path) is None
    assert not list(ram.iterdir())


def test_snapshots_outlive_five_launches_and_do_not_pile_up(run, reference, every_step, ram):
    faults = inject(*[("kill", 0, step) for step in (3, 5, 7, 9, 11)])
    for ranks in 2, 4, 3, 1, 2:
        run(*every_step, faults, "launch.max_restarts=0", f"launch.nproc={ranks}", status=1)
        held = sum(file.stat().st_size for file in ram.glob("*/*.safetensors"))
        whole = sum(f.stat().st_size for f in reference.glob("checkpoints/*/*.safetensors"))
        # One rank holds exactly one copy if it is killed before it has allocated its second slot.
        assert whole <= held < 4.5 * whole
    hurt = run(*every_step, faults).run
    assert field(hurt, "restore", "source") == ["memory"] * 5
    assert harness.first_difference(reference, hurt.path) is None
    assert not list(ram.iterdir())


@pytest.mark.parametrize("pattern", ["*/*.safetensors", "*/*.json"])
def test_damaged_memory_is_named_and_storage_takes_over(run, reference, every_step, ram, pattern):
    dies = [BLOCKING, "launch.max_restarts=0", inject(("kill", 0, 9))]
    run(*every_step, *dies, status=1)
    for file in ram.glob(pattern):
        flip_bit(file)
    outcome = run(*every_step)
    assert f"passing over a checkpoint: {ram}" in outcome.output
    assert [(row["step"], row["source"]) for row in outcome.run.events("restore")] == [(6, "disk")]
    assert harness.first_difference(reference, outcome.run.path) is None


def test_a_run_that_dies_in_its_last_flush_saves_from_memory(run, reference, every_step):
    hurt = run(*every_step, "checkpoint.every=0", UNCHECKED, inject(("kill", 0, 12, "save"))).run
    assert [(row["step"], row["source"]) for row in hurt.events("restore")] == [(12, "memory")]
    assert harness.first_difference(reference, hurt.path) is None


def test_a_copy_of_a_run_does_not_resume_the_originals_later_snapshots(run, every_step, tmp_path):
    dies = [*every_step, BLOCKING, "launch.max_restarts=0"]
    run(*dies, inject(("kill", 0, 5)), status=1)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    run(*dies, inject(("kill", 0, 9)), "optim.lr=0.1", status=1)
    (tmp_path / "run").rename(tmp_path / "renamed")
    copy = run(*every_step, name="copy").run
    assert [(row["step"], row["source"]) for row in copy.events("restore")] == [(3, "disk")]
    assert (
        field(run(*every_step, name="renamed").run, "restore")[-1] == 6
    )  # and it has left them alone


def test_the_memory_of_a_run_that_is_away_stays_for_a_week(run, every_step, ram, tmp_path):
    dies = [*every_step, "launch.nproc=1", "launch.max_restarts=0", inject(("kill", 0, 3))]
    folders = {}
    for name in "old", "old and gone", "away":
        run_id = run(*dies, name=name, status=1).run.environment()["run_id"]
        folders[name] = ram / f"ftgpt-{run_id}"
    for name in "old and gone", "away":
        (tmp_path / name).rename(tmp_path / f"{name}, elsewhere")
    for name in "old", "old and gone":
        os.utime(folders[name], (0, time.time() - memory.ORPHAN_AFTER_S - 60))
    run(*every_step, "launch.nproc=1", "train.steps=1")
    assert set(ram.iterdir()) == {folders["old"], folders["away"]}


@pytest.mark.parametrize("flaw", ["open to others", "a link", "another user's"])
def test_a_folder_that_is_not_private_is_neither_read_nor_written(run, every_step, ram, flaw):
    settings = [*every_step, BLOCKING, "launch.nproc=1"]
    run(*settings, "launch.max_restarts=0", inject(("kill", 0, 6)), status=1)
    (folder,) = ram.iterdir()
    if flaw == "open to others":
        folder.chmod(0o777)
    elif flaw == "a link":
        folder.symlink_to(folder.rename(ram / "target"))
    elif os.geteuid() == 0:
        os.chown(folder, 65534, 65534)
    else:
        pytest.skip("only root can give a folder away")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    outcome = run(*settings)
    assert "it is not a folder of this user's alone" in outcome.output
    assert [(row["step"], row["source"]) for row in outcome.run.events("restore")] == [(3, "disk")]
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def small_disk(folder, size):
    """Return a command prefix under which `folder` is a file system of only `size`."""
    folder.mkdir()
    return private_namespace("--mount", f"mount -t tmpfs -o size={size} tmpfs {folder}")


def test_too_little_shared_memory_is_named_and_disk_is_used(start, reference, every_step, ram):
    hurt = [BLOCKING, inject(("kill", 1, 8))]
    with start(*every_step, *hurt, command=[*small_disk(ram, "270k"), *TRAIN]) as job:
        assert job.wait() == 0, job.output()
        assert f"they need 0.5 MB, and {ram} has 0.3 MB" in job.output()
    assert field(job.run, "restore", "source") == ["disk"]
    assert harness.first_difference(reference, job.run.path) is None


def test_a_full_disk_is_reported_and_the_older_checkpoint_stays(start, every_step, tmp_path):
    disk = tmp_path / "disk"
    settings = [*every_step, f"checkpoint.dir={disk}", BLOCKING, "train.steps=9"]
    # The mount exists only in its namespace, so the checkpoints must be listed from inside it.
    then_list = f'"$@"; echo status $?; {FTGPT} checkpoints {tmp_path / "run"}'
    with start(
        *settings, command=[*small_disk(disk, "270k"), "sh", "-c", then_list, "-", *TRAIN]
    ) as job:
        assert job.wait() == 0, job.output()
        output = job.output()
    assert f"step 6 was not saved: {disk}/step-00000006: [Errno {errno.ENOSPC}]" in output
    assert "error: cannot save step 9" in output
    assert output.split("status ")[1].split() == f"1 {disk} step shards MB state 3 2 0.2 ok".split()


def test_retention_keeps_the_last_the_milestones_and_one_to_rewind_to(run):
    settings = [
        *DISK_ONLY,
        "checkpoint.every=1",
        "checkpoint.keep=2",
        "checkpoint.milestone_every=5",
        NO_REWIND,
    ]
    begun = run(*settings, "launch.max_restarts=0", inject(("kill", 0, 8)), status=1).run
    (begun.path / "checkpoints" / "step-00000007" / "notes.txt").write_text("mine")
    run(*settings, "checkpoint.milestone_every=0", "spike.enabled=true", "spike.rewind=3")
    whole = sorted(int(f.parent.name[5:]) for f in begun.path.glob("checkpoints/*/manifest.json"))
    assert whole == [5, 9, 10, 11, 12]
    assert [f.name for f in begun.path.glob("checkpoints/step-00000007/*")] == ["notes.txt"]


def test_a_milestone_waits_for_a_slow_writer_and_is_not_skipped(run):
    slow = "inject=[{kind: slow, rank: 1, step: 1, phase: save, seconds: 2, steps: 1}]"
    settings = ["checkpoint.every=1", "checkpoint.milestone_every=2"]
    assert set(saves(run(*settings, slow).run, "disk")) >= {2, 4, 6, 8, 10, 12}


def test_a_milestone_outlives_a_kill_in_its_flush(run, every_step):
    settings = ["checkpoint.every=0", "checkpoint.milestone_every=5", UNCHECKED]
    # On one rank the snapshot is whole before its flush begins. Another rank's may not be.
    hurt = run(*every_step, *settings, "launch.nproc=1", inject(("kill", 0, 5, "save"))).run
    assert field(hurt, "restore") == [5]
    assert saves(hurt, "disk") == [5, 10, 12]


def test_a_snapshot_beyond_the_last_step_is_refused(run, every_step):
    dies = ["checkpoint.every=0", "launch.max_restarts=0", inject(("kill", 0, 9, "update"))]
    assert saves(run(*every_step, *dies, status=1).run, "memory")[-1] == 7
    assert "is at step 8" in run(*every_step, "train.steps=7", status=2).output


def test_init_from_takes_the_weights_and_then_the_runs_own_checkpoints_win(
    run, reference, tmp_path
):
    source = run(BLOCKING, name="source").run.path
    frozen = run(f"run.init_from={source}", "optim.lr=0", "launch.nproc=2", name="frozen").run
    weights, theirs = harness.final_state(frozen.path), harness.final_state(source)
    assert all(weights[n].equal(theirs[n]) for n in weights if n.startswith("model."))

    earlier = f"run.init_from={source / 'checkpoints' / 'step-00000009'}"
    assert "h.1.attn" in run(earlier, "model.n_layer=3", name="calm", status=2).output
    outcome = run(earlier, name="calm")
    calm = outcome.run
    assert f"parameters from step 9 in {source}" in outcome.output
    assert calm.steps()[1]["loss"] < RunDir(reference).steps()[1]["loss"] - 0.3
    run(earlier, "launch.max_restarts=0", inject(("kill", 0, 5)), status=1)
    shutil.rmtree(source)
    assert harness.first_difference(calm.path, run(earlier).run.path) is None


def test_ftgpt_checkpoints_lists_and_verifies(run, monkeypatch, capsys):
    def listing(folder):
        monkeypatch.setattr(sys, "argv", ["ftgpt", "checkpoints", str(folder)])
        return cli.main(), [line.split() for line in capsys.readouterr().out.splitlines()[2:]]

    done = run(BLOCKING, NO_REWIND).run
    assert listing(done.path) == (0, [[step, "2", "0.2", "ok"] for step in ("6", "9", "12")])
    shard = next(done.path.glob("checkpoints/step-00000009/*.safetensors"))
    flip_bit(shard)
    status, rows = listing(done.path)
    assert status == 1
    assert rows[1][3:5] == ["damaged:", str(shard)]
    shutil.rmtree(done.path / "checkpoints")
    assert [row[:4] for row in listing(done.path)[1]] == [["12", "-", "-", "missing:"]]
    assert listing(done.path / "logs") == (2, [])


def test_a_folder_in_ram_names_its_run_as_earlier_releases_expect(run, every_step, ram):
    hurt = run(*every_step, "launch.max_restarts=0", inject(("kill", 0, 3)), status=1).run
    (file,) = ram.glob("*/run-dir.txt")
    assert file.read_text() == str(hurt.path)

"""`ftgpt resume`, `ftgpt branch`, and making a run again from its folder."""

import shutil

import pytest
from support import BLOCKING, ROOT, field, flip_bit, inject, write_text

import ft
from ft import harness
from ft.checkpoint.tiers.storage import Storage
from ft.records import jsonl
from ft.records.decisions import read_history

pytestmark = pytest.mark.job

ONE = "launch.nproc=1"


@pytest.fixture
def parent(run, ftgpt):
    """A run of 12 steps that skips some data, and whose rate was changed from step 9."""
    first = [ONE, "train.steps=8", "optim.schedule=wsd", "checkpoint.milestone_every=4"]
    parent = run(*first, "spike.skip=[[25,32]]", BLOCKING).run
    ftgpt("resume", parent.path, "train.steps=12", "optim.lr=0.001")
    return parent


def test_resume_needs_no_overrides_from_any_folder(ftgpt, small, reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text(tmp_path / "text.txt")
    relative = ["data.path=text.txt", "data.cache_dir=cache", "checkpoint.dir=saves", "run.dir=run"]
    ftgpt("train", *small, *relative, ONE, "launch.time_limit=0.001", status=75)
    ftgpt(
        "train",
        *small,
        *relative,
        "launch.nproc=2",
        "eval.every=5",
        "launch.time_limit=0.001",
        status=75,
    )

    monkeypatch.chdir(tmp_path / "cache")
    ftgpt("resume", "../run", "launch.time_limit=null")
    run = ft.RunDir(tmp_path / "run")
    assert not run.events("warning", "decision")
    assert field(run, "start", "world_size")[-1] == 2
    assert "val_loss" in run.steps()[5]
    assert harness.first_difference(reference, run.path) is None
    assert "already finished at step 12" in ftgpt("resume", run.path)

    for override in "experiment=gpt2", "run.dir=other", "model=llama":
        assert "cannot be used here" in ftgpt("resume", run.path, override, status=2)
    assert "seed was 0 and is now 1" in ftgpt("resume", run.path, "seed=1", status=2)
    assert "not a run's folder" in ftgpt("resume", tmp_path / "nothing", status=2)

    # The data moves, and the cache is cleared.
    (tmp_path / "text.txt").rename(tmp_path / "moved.txt")
    assert "step 12: loss" in ftgpt("eval", run.path)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree("cache")
    assert "found no files" in ftgpt("eval", run.path, status=2)
    assert "step 12: loss" in ftgpt("eval", run.path, "data.path=moved.txt")
    assert "cannot be set here" in ftgpt("eval", run.path, "optim.lr=1", status=2)
    ftgpt("resume", run.path, "data.path=moved.txt", "train.steps=13", ONE)
    assert "every step from 1 to 13 matched" in ftgpt("replay", run.path)


def test_train_keeps_the_settings_that_its_command_leaves_out(run, tmp_path):
    (tmp_path / "experiment").mkdir()
    preset = tmp_path / "experiment/mine.yaml"
    preset.write_text("# @package _global_\noptim: {lr: 0.02, beta1: 0.8, eps: 1e-6}")
    mine = [ONE, "experiment=mine", "--config-dir", tmp_path]
    run("train.steps=2", "optim.schedule=wsd", "checkpoint.keep=9", "optim.lr=0.002", *mine)

    # An edit takes effect, even to the default. But not for a key that a command has named.
    preset.write_text("# @package _global_\noptim: {lr: 0.03, beta1: 0.9}")
    for steps in 3, 4:
        outcome = run(f"train.steps={steps}", *mine)
        kept = "optim.lr=0.002 optim.schedule=wsd optim.eps=1.0e-06 checkpoint.keep=9"
        assert f"keeps {kept}. To change" in outcome.output
    changes = [row["settings"] for row in jsonl.read(outcome.run.decisions_file)]
    assert changes == [{"train.steps": 3, "optim.beta1": 0.9}, {"train.steps": 4}]

    output = run("train.steps=5", "optim.schedule=cosine", *mine).output
    assert "optim.schedule=wsd" not in output
    assert jsonl.read(outcome.run.decisions_file)[-1]["settings"]["optim.schedule"] == "cosine"


def test_a_branch_and_an_export_begin_again_if_the_parent_deletes_their_checkpoint(
    ftgpt, run, tmp_path, monkeypatch
):
    settings = [ONE, BLOCKING, "checkpoint.keep=1", "spike.enabled=false", "audit.every=0"]
    parent = run(*settings, "train.steps=1").run
    read = Storage.read

    def train_first(*arguments):
        monkeypatch.setattr(Storage, "read", read)
        run(*settings, f"train.steps={parent.saved_step() + 1}")
        return read(*arguments)

    monkeypatch.setattr(Storage, "read", train_first)
    assert "has step 2 of" in ftgpt("branch", parent.path, tmp_path / "branch")
    monkeypatch.setattr(Storage, "read", train_first)
    assert "step 3 is in" in ftgpt("export", parent.path, tmp_path / "out")


def test_branches_follow_their_parent_until_they_are_changed(ftgpt, parent, tmp_path):
    same, cooldown, again = (ft.RunDir(tmp_path / name) for name in ("same", "cooldown", "again"))
    ftgpt("branch", parent.path, same.path, "--step", 4)
    ftgpt("branch", parent.path, cooldown.path, "--step", 4, "--checkpoint-dir", tmp_path / "saves")
    assert "is a run's folder" in ftgpt("train", "--config-dir", parent.path, status=2)
    assert "The runs are equal" in ftgpt("replay", parent.path, "--into", again.path, "--nproc", 2)
    parent_id = parent.environment()["run_id"]
    kept = ft.RunDir(parent.path.rename(tmp_path / "elsewhere"))

    ftgpt("resume", same.path, "launch.nproc=2", inject(("kill", 1, 5)))
    assert field(same, "restore")[:2] == [4, 4]
    assert same.environment()["run_id"] != parent_id
    assert same.environment()["parent"] == {
        "run_id": parent_id,
        "folder": str(parent.path),
        "step": 4,
        "reached": 12,
    }
    for copy in same, again:
        assert harness.first_difference(kept.path, copy.path) is None

    # The parent's rate of 0.001 came later than this branch, which never gets it.
    ftgpt(
        "resume", cooldown.path, "train.steps=6", "optim.decay_fraction=1", "optim.min_lr_ratio=0"
    )
    assert [cooldown.steps()[step]["lr"] for step in (4, 5, 6)] == [0.003, 0.0015, 0]
    assert "already finished at step 6" in ftgpt("resume", cooldown.path)
    assert (tmp_path / "saves/step-00000006").exists()


def test_a_changed_branch_has_its_own_steps_settings_and_the_overrides(ftgpt, parent, tmp_path):
    def rates(name, step, *overrides):
        ftgpt("branch", parent.path, tmp_path / name, "--step", step)
        ftgpt("resume", tmp_path / name, *overrides)
        branch = ft.RunDir(tmp_path / name)
        assert not branch.events("warning")
        return [row["lr"] for row in branch.steps().values()]

    # The parent has these very settings, but only from step 9.
    assert rates("earlier", 4, "train.steps=12", "optim.lr=0.001")[3:5] == [0.003, 0.001]
    assert rates("at the change", 8, "train.steps=20")[8] == 0.003


def test_a_branch_keeps_its_parents_batch_sizes_on_any_ranks(run, ftgpt, tmp_path):
    first = ["elastic.batch=per_rank", "train.steps=4", "checkpoint.milestone_every=2"]
    parent = run(*first, "launch.nproc=2").run
    ftgpt("resume", parent.path, ONE, "train.steps=6", "optim.lr=0.001")
    assert "The runs are equal" in ftgpt("replay", parent.path, "--into", tmp_path / "again")

    changed = ft.RunDir(tmp_path / "changed")
    ftgpt("branch", parent.path, changed.path, "--step", 2)
    ftgpt("resume", changed.path, "optim.lr=0.002")
    sizes = [(row["step"], row["world_size"]) for row in read_history(changed).resizes()]
    assert sizes == [(1, 2), (3, 1)]


def test_a_branch_that_cannot_be_made_leaves_nothing(ftgpt, parent, tmp_path):
    new = tmp_path / "branches/new"
    (tmp_path / "branches").mkdir()
    for arguments, message in [
        ([parent.path, new, "--step", 5], "no checkpoint of step 5"),
        ([parent.path, new, "--step", -1], "no checkpoint of step -1"),
        ([parent.path, tmp_path / "branches"], "exists; name a new folder"),
        ([parent.path, parent.path / "inside"], "could not outlive it"),
        ([tmp_path / "branches", new], "not a run's folder"),
        ([parent.path, new, "--checkpoint-dir", parent.path / "checkpoints"], "holds checkpoints"),
    ]:
        assert message in ftgpt("branch", *arguments, status=2)
    flip_bit(next(parent.path.glob("checkpoints/step-00000012/rank-*")))
    saves = tmp_path / "saves"
    output = ftgpt("branch", parent.path, new, "--checkpoint-dir", saves, status=2)
    assert "fails its checksum" in output
    assert not list(saves.iterdir())
    assert not list((tmp_path / "branches").iterdir())


def test_chaos_tests_a_resume_on_two_branches(ftgpt, parent, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    flags = ["--from", parent.path, "--step", 4, "--faults", 2, "--kinds", "kill-update,lose-node"]
    place = f"run.dir={tmp_path / 'trials'}"
    assert "do not fit into train.steps=12" in ftgpt("chaos", *flags, place, status=2)
    assert "PASSED: after 2 faults" in ftgpt("chaos", *flags, place, "train.steps=16")
    hurt = ft.RunDir(tmp_path / "trials/seed-0/hurt")
    assert field(hurt, "restore")[0] == 4
    assert set(field(hurt, "start", "world_size")) == {1, 2}

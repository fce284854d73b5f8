"""Real runs in which two features meet, and the logs are no help."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import BLOCKING, DISK_ONLY, ROOT, TRAIN, field, inject, private_namespace, write_text

import ft
from ft import harness
from ft.records.decisions import read_history

pytestmark = pytest.mark.job
ONE = "launch.nproc=1"


def delete_logs(run):
    shutil.rmtree(run.path / "logs")
    for name in "events.jsonl", "events.index", "metrics.jsonl":
        (run.path / name).unlink(missing_ok=True)


def test_the_decisions_of_a_first_launch_that_made_no_step_are_void(run, reference):
    first = ["elastic.batch=per_rank", "elastic.ranks=2", "spike.skip=[[0,7]]"]
    run(ONE, *first, "launch.max_restarts=0", inject(("kill", 0, 1)), status=1)
    assert harness.first_difference(reference, run(ONE).run.path) is None


def test_a_rollback_in_an_extended_branch_leaves_its_parents_change_where_it_was(
    run, ftgpt, tmp_path
):
    parent = run(ONE, "train.steps=6", "optim.min_lr_ratio=1", "checkpoint.milestone_every=2").run
    ftgpt("resume", parent.path, "train.steps=8", "optim.lr=0.001")
    branch = ft.RunDir(tmp_path / "branch")
    ftgpt("branch", parent.path, branch.path, "--step", 2)
    ftgpt("resume", branch.path)
    ftgpt("resume", branch.path, "train.steps=10", inject(("nan", 0, 10)))
    ftgpt("resume", parent.path, "train.steps=10")
    assert field(branch, "restore")[:4] == [2, 6, 8, 2]
    assert harness.first_difference(parent.path, branch.path) is None


def test_a_fault_in_a_branch_leaves_its_parents_skip_in_force(run, ftgpt, tmp_path):
    spike = ["optim.lr=0.02", "spike.patience=1", "spike.rewind=4", "spike.skip_ahead=2"]
    settings = [ONE, *spike, "train.steps=36", "eval.every=0", "checkpoint.milestone_every=24"]
    parent = run(*settings, inject(("bad_batch", 0, 32))).run
    assert field(parent, "rollback")[0] == 28
    branch = ft.RunDir(tmp_path / "branch")
    ftgpt("branch", parent.path, branch.path, "--step", 24)
    ftgpt("resume", branch.path, "spike.rise=5", inject(("nan", 0, 26)))
    assert field(branch, "corruption") == [26]
    assert harness.first_difference(parent.path, branch.path) is None


def test_a_branch_of_a_branch_follows_the_first_runs_batch_without_any_logs(run, ftgpt, tmp_path):
    parent = run(ONE, "train.steps=4", "elastic.batch=per_rank").run
    (digest,) = field(parent, "finish", "digest")
    delete_logs(parent)
    ftgpt("branch", parent.path, tmp_path / "child", "--step", 0)
    ftgpt("branch", tmp_path / "child", tmp_path / "grandchild", "--step", 0)
    assert f"step 4, digest {digest}" in ftgpt("resume", tmp_path / "grandchild", "launch.nproc=2")


@pytest.mark.parametrize("command", ["train", "resume"])
def test_a_changed_branch_does_not_get_its_parents_later_settings(run, ftgpt, tmp_path, command):
    settings = [ONE, "train.steps=4", "optim.min_lr_ratio=1", "checkpoint.milestone_every=2"]
    parent = run(*settings, name="parent").run
    ftgpt("resume", parent.path, "train.steps=5", "optim.lr=0.001")
    branch = ft.RunDir(tmp_path / "run")
    ftgpt("branch", parent.path, branch.path, "--step", 2)
    if command == "train":
        run(*settings, "optim.beta1=0.8")
    else:
        ftgpt("resume", branch.path, "optim={beta1: 0.8}")
    (change,) = [row for row in read_history(branch).in_force() if row["kind"] == "settings"]
    assert (change["step"], change["settings"]) == (3, {"optim.beta1": 0.8})


def test_a_skip_falls_with_the_steps_that_an_audit_finds_corrupt(run_loop):
    spike, audit = ft.SpikeConfig(rewind=2, skip_ahead=0), ft.AuditConfig(every=100)
    calm = run_loop(loop_with_a_stuck_bit, ranks=1, name="calm", spike=spike, audit=audit).run
    hurt = run_loop(loop_with_a_stuck_bit, ranks=2, spike=spike, audit=audit).run
    assert field(hurt, "rollback", "spike") == [5]
    assert not read_history(hurt).ranges("skip")
    assert harness.first_difference(calm.path, hurt.path) is None


def loop_with_a_stuck_bit(session):
    """Until its process is replaced, rank 1 is a little wrong, and very wrong on one sample."""
    model = torch.nn.Linear(3, 2)
    session.shard(model)
    optimizer = torch.optim.AdamW(model.parameters())
    session.restore({"model": model, "optim": optimizer})
    is_faulty = session.group.rank == 1 and session.run.generation == 1
    for step in session.steps(8):
        for _ in step.micro_batches(2):
            error = (torch.nan if step.position == 9 else 1.001) if is_faulty else 1
            step.backward(model(torch.randn(4, 3)).square().mean() * error)
        step.synchronize()
        if step.is_spike:
            return session.roll_back()
        optimizer.step()
        step.log()
        session.checkpoint()
    return session.finish()


@pytest.mark.parametrize("is_killed", [False, True], ids=["waits", "is killed as it waits"])
def test_an_audit_that_fails_while_the_run_folder_is_full(start, reference, tmp_path, is_killed):
    (folder := tmp_path / "run").mkdir()
    own_disk = private_namespace("--mount", f"mount -t tmpfs -o size=4m tmpfs {folder}")
    stored = tmp_path / "stored"
    faults = "inject=[{kind: sdc, step: 5}, {kind: freeze, step: 7}]"
    settings = [ONE, BLOCKING, "audit.every=4", f"checkpoint.dir={stored}", faults]
    with start(*settings, command=[*own_disk, *TRAIN]) as job:
        inside = ft.RunDir(f"/proc/{job.process.pid}/root{folder}")
        job.wait_until(lambda: len(inside.events("inject")) == 2, "the freeze")
        worker = next(p for p in job.processes() if p.pid == inside.events("inject")[-1]["pid"])
        job.wait_until(lambda: worker.status() == "stopped", "the freeze")
        subprocess.run(["cp", "/dev/zero", inside.path / "filler"], capture_output=True)
        worker.resume()
        job.wait_until(lambda: not (stored / "step-00000006").exists(), "the end of step 6")
        if is_killed:
            worker.kill()
            job.wait_until(lambda: "waits for run.dir" in job.output(), "the outage")
        (inside.path / "filler").unlink()
        assert job.wait() == 0, job.output()
        (digest,) = field(ft.RunDir(reference), "finish", "digest")
        assert f"digest {digest}" in job.output()


def test_a_refused_launch_leaves_the_status_as_it_was(run, ftgpt):
    stopped = run(ONE, "train.steps=3").run
    ftgpt("resume", stopped.path, "train.steps=9", "launch.time_limit=0.001", status=75)
    ftgpt("resume", stopped.path, "train.steps=2", "launch.time_limit=null", status=2)
    assert re.search(r'"state": "stopped"', ftgpt("status", stopped.path, "--json"))


def test_without_its_logs_a_run_knows_its_storage_and_that_it_has_finished(run, ftgpt, tmp_path):
    done = run(ONE, *DISK_ONLY, "train.steps=3", f"checkpoint.dir={tmp_path}/first").run
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    ftgpt("resume", done.path, "train.steps=5", f"checkpoint.dir={tmp_path}/second")
    delete_logs(done)
    assert '"state": "finished"' in ftgpt("status", done.path, "--json")
    assert "step 5 is in" in ftgpt("export", done.path, tmp_path / "out")
    assert "already finished at step 5" in ftgpt("resume", done.path)
    assert "cannot resume: seed" in ftgpt("resume", done.path, "seed=1", status=2)


def test_a_phase_begins_with_its_step_in_a_fork_that_ramps_its_batch(small, tmp_path):
    source = (ROOT / "train.py").read_text()
    usual = "count = trainer.batches.micro_batches(stream.taken)"
    assert usual in source
    (fork := tmp_path / "fork.py").write_text(source.replace(usual, "count = step.number"))
    command = [
        sys.executable,
        fork,
        *(s for s in small if not s.startswith(("data=", "data.path"))),
    ]
    for seed, name in enumerate("ab"):
        text = write_text(Path(tmp_path, f"{name}.txt"), seed=seed)
        command += [f"+data.mix.{name}.path={text}", f"+data.mix.{name}.weight={1 - seed}"]
    command += ["data=mix", "data.phases=[{step: 7, weights: {a: 0, b: 1}}]", ONE]
    command += [inject(("kill", 0, 4)), f"run.dir={tmp_path}/run"]
    with harness.Job(command, tmp_path / "run") as job:
        assert job.wait() == 0, job.output()
    assert min(step for step, row in job.run.steps().items() if row.get("tokens/b")) == 7

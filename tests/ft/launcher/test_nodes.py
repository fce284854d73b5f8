"""Several launchers on loopback, each with a folder of its own for snapshots."""

import shutil
import sys

import pytest
from support import BLOCKING, ROOT, field, flip_bit, inject, saves

from ft import harness

pytestmark = pytest.mark.job


def finish(jobs):
    for job in jobs:
        assert job.wait() == 0, job.output()
    return jobs[0].run


def test_a_lost_node_is_restored_from_its_peer_on_three_nodes_and_on_two(
    nodes, reference, tmp_path
):
    settings = [inject(("hang", 0, 10))]
    jobs = nodes("abc", *settings)
    jobs[0].wait_for("inject")
    for job in jobs:
        job.kill_all()
    replicated = saves(jobs[0].run, "peer")[-1]
    shutil.rmtree(tmp_path / "ram" / "b")
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    for folder in "run", "ram":
        shutil.copytree(tmp_path / folder, tmp_path / "after-the-loss" / folder)

    for names in "adc", "ca":
        for folder in "run", "ram":
            shutil.rmtree(tmp_path / folder)
            shutil.copytree(tmp_path / "after-the-loss" / folder, tmp_path / folder)
        run = finish(nodes(names, *settings))
        (restore,) = run.events("restore")
        assert (restore["source"], restore["step"] >= replicated) == ("peer", True)
        assert field(run, "start", "world_size") == [3, len(names)]
        assert harness.first_difference(reference, run.path) is None
        assert not list(tmp_path.glob("ram/*/*"))


def test_a_worker_dies_then_a_node_is_replaced_while_the_other_lives(nodes, reference, tmp_path):
    faults = inject(("kill", 1, 4, "send"), ("hang", 0, 9))
    settings = ["launch.nnodes=2", BLOCKING, faults, "wandb.mode=offline", "wandb.timeout=500"]
    (a,) = nodes("a", *settings, "launch.nproc=2")
    (b,) = nodes("b", *settings)
    hung_pid = a.wait_for("inject", 2)["pid"]
    (mismatched,) = nodes("x", *settings, "eval.every=5")
    assert mismatched.wait() == 2
    assert "eval.every is 5 here, and 4 on the nodes" in mismatched.output()

    lost, survivor = (a, b) if hung_pid in [p.pid for p in a.processes()] else (b, a)
    lost.kill_all()
    shutil.rmtree(tmp_path / "ram" / ("a" if lost is a else "b"))
    run = finish([survivor, *nodes("c", *settings)])
    died, was_lost = run.events("failure")
    assert (died["rank"], was_lost["node"]) == (1, "a" if lost is a else "b")
    assert field(run, "restore", "source") == ["memory", "peer"]
    assert field(run, "restore")[1] == 7
    assert harness.first_difference(reference, run.path) is None
    assert len(list(run.path.glob("wandb/offline-run-*"))) == 1


def test_a_damaged_shard_comes_from_its_peer(nodes, reference, tmp_path):
    hold = inject(("hang", 0, 9))
    jobs = nodes("ab", BLOCKING, hold)
    jobs[0].wait_for("inject")
    for job in jobs:
        job.kill_all()
    for file in tmp_path.glob("ram/a/*/own-*.safetensors"):
        flip_bit(file)
    run = finish(nodes("ab", hold))
    assert [(row["step"], row["source"]) for row in run.events("restore")] == [(7, "peer")]
    assert any("fails its checksum" in text for text in field(run, "warning", "message"))
    assert harness.first_difference(reference, run.path) is None


def test_too_few_nodes_wait_and_then_stop(run):
    outcome = run("launch.addr=127.0.0.1", "launch.nnodes=2", "launch.timeout=0.5", status=75)
    assert "too few nodes for launch.nnodes=2" in outcome.output


def test_nodes_whose_clocks_are_a_day_apart_train_together(nodes, reference):
    ahead = "import time; now = time.time; time.time = lambda: now() + 86400"
    program = f"{ahead}; import sys, train; sys.exit(train.main())"
    (a,) = nodes("a", "launch.nnodes=2", inject(("kill", 0, 5)))
    (b,) = nodes("b", "launch.nnodes=2", command=[sys.executable, "-c", program], cwd=ROOT)
    for node in a, b:
        assert node.wait() == 0, node.output()
    assert harness.first_difference(reference, a.run.path) is None

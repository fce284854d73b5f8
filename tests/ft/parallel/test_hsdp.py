"""HSDP: several replicas, each of which is sharded."""

import functools
import shutil

import pytest
import torch
from support import BLOCKING, UNITS, field, flip_bit, inject
from torch import nn

import ft
from ft import RunDir, harness
from ft.guard.state_watch import differing_replicas
from ft.parallel.sharding import local_rows
from ft.records.decisions import read_history
from ft.session.step_gate import StepGate

pytestmark = pytest.mark.job

NATIVE = ["parallel.reduce=native", "parallel.replicas=2", "launch.nproc=4", UNITS]


def test_torchs_own_hsdp_resumes_exactly_and_its_checkpoints_fit_any_layout(run, reference):
    calm = run(*NATIVE, name="calm").run
    for step, row in RunDir(reference).steps().items():
        for key in "loss", "grad_norm":
            assert calm.steps()[step][key] == pytest.approx(row[key], rel=1e-4)

    faults = inject(("kill", 3, 5, "backward"), ("nan", 2, 8))
    hurt = run(*NATIVE, faults).run
    assert field(hurt, "restore", "source")[0] == "memory"
    assert field(hurt, "corruption") == [8]
    assert harness.first_difference(calm.path, hurt.path) is None

    before = harness.final_state(calm.path)
    for steps, layout in (13, ["launch.nproc=3", "parallel.replicas=1"]), (14, NATIVE):
        run(*layout, f"train.steps={steps}", "optim.lr=0")
        after = harness.final_state(hurt.path)
        assert all(after[name].equal(before[name]) for name in before if name.startswith("model."))


def test_under_the_native_sum_a_change_of_the_replicas_is_a_decision(run, ftgpt):
    made = run("parallel.reduce=native", "parallel.replicas=2", "train.stop_at=4").run
    ftgpt("resume", made.path, "parallel.replicas=1", "train.stop_at=8")
    assert field(made, "decision", "settings") == [{"parallel.replicas": 1}]
    assert "every step from 1 to 8 matched" in ftgpt("replay", made.path, "--nproc=2")
    ftgpt("resume", made.path, "parallel.reduce=ordered", "parallel.replicas=2")
    assert len(list(made.path.glob("checkpoints/step-00000012/rank-*"))) == 1


def test_under_hsdp_a_hung_rank_is_named(run):
    hang = ["watchdog.timeout=auto", "train.steps=6", inject(("hang", 3, 5, "backward"))]
    assert field(
        run("parallel.replicas=2", "launch.nproc=4", UNITS, *hang).run, "hang", "rank"
    ) == [3]


def test_a_run_goes_from_one_rank_to_fsdp_to_hsdp_and_back(run, ftgpt, reference):
    hurt = run("launch.nproc=1", "train.stop_at=2").run
    ftgpt("resume", hurt.path, "launch.nproc=3", "train.stop_at=4")
    kill = inject(("kill", 2, 7))
    ftgpt("resume", hurt.path, "launch.nproc=4", "parallel.replicas=2", kill, "train.stop_at=8")
    assert len(list(hurt.path.glob("checkpoints/step-00000008/rank-*"))) == 2
    ftgpt("resume", hurt.path, "launch.nproc=2", "train.stop_at=10")  # it keeps its two replicas
    assert len(list(hurt.path.glob("checkpoints/step-00000010/rank-*"))) == 1
    ftgpt("resume", hurt.path, "launch.nproc=1", "parallel.replicas=1")
    assert not read_history(hurt).decisions
    assert harness.first_difference(reference, hurt.path) is None


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_two_nodes_lose_one_and_get_it_back(nodes, run, tmp_path, optimizer):
    """Of a step's five micro-batches, each node adds a group of two, and the fifth is shared."""
    common = [f"optim.name={optimizer}", "parallel.sum_group=2", UNITS, "audit.every=4"]
    calm = run(*common, "launch.nproc=1", name="calm").run
    hurt = RunDir(tmp_path / "run")
    hurt.path.mkdir()
    gate = StepGate(until=0)
    gate.write(hurt)
    common += ["parallel.replicas=per_node", "launch.nproc=2", "launch.nnodes=1:2", BLOCKING]
    common += ["checkpoint.every=0", "launch.last_call=1"]

    def go_on(job, ranks, until):
        """Let the ranks wait at the gate in a group of this size, and then make more steps."""
        job.wait_until(lambda: field(job, "start", "world_size")[-1:] == [ranks], "a group")
        gate.until = until
        gate.write(hurt)
        job.wait_for("held", step=until + 1)

    a, b = nodes("ab", *common)
    go_on(b, ranks=4, until=5)
    assert not list(tmp_path.glob("ram/*/*/replica-*"))
    a.kill_all()
    shutil.rmtree(tmp_path / "ram" / "a")
    go_on(b, ranks=2, until=7)
    restore = b.events("restore")[-1]
    assert (restore["source"], restore["step"] >= 3) == ("memory", True)
    (a,) = nodes("a", *common)  # the order to regroup lets b's ranks through the gate
    go_on(b, ranks=4, until=11)
    StepGate.path(hurt).unlink()
    assert [a.wait(), b.wait()] == [0, 0]
    assert [hurt.steps()[step]["world_size"] for step in (3, 8, 9)] == [4, 2, 4]
    assert harness.first_difference(calm.path, hurt.path) is None


def test_a_damaged_snapshot_comes_from_the_other_replica(nodes, reference, tmp_path):
    settings = ["parallel.replicas=per_node", inject(("hang", 0, 8)), BLOCKING, "audit.every=0"]
    jobs = nodes("ab", *settings)
    jobs[0].wait_for("inject")
    for job in jobs:
        job.kill_all()
    for shard in tmp_path.glob("ram/a/*/*.safetensors"):
        flip_bit(shard)
    jobs = nodes("ab", *settings)
    assert [job.wait() for job in jobs] == [0, 0]
    assert field(jobs[0], "restore") == [7]
    assert harness.first_difference(reference, jobs[0].run.path) is None


def test_the_ranks_outside_the_majority_are_the_suspects():
    assert differing_replicas(["a", "b", "a", "b"], shards=2) == []
    assert differing_replicas(["a", "b", "c"], shards=3) == []
    assert differing_replicas(["a", "b", "a", "x"], shards=2) == [1, 3]
    assert differing_replicas(["a", "b", "x", "b", "a", "b"], shards=2) == [2]


def wrong_update_on_rank_1(session, once):
    model = nn.Linear(3, 3)
    session.shard(model)
    optimizer = torch.optim.AdamW(model.parameters())
    session.restore({"model": model, "optim": optimizer})
    for step in session.steps(8):
        for _ in step.micro_batches(3):
            step.backward(model(torch.randn(3)).square().sum())
        step.synchronize()
        optimizer.step()
        if (step.number, session.group.rank) == (7, 1) and once.exists():
            once.unlink()
            # No gradient depends on a moment, so only the other replicas can show this.
            local_rows(optimizer.state[model.weight]["exp_avg"]).add_(1e-6)
        step.log()
        session.checkpoint()
    return session.finish()


def test_an_audit_finds_the_replica_whose_update_was_wrong(run_loop, tmp_path):
    train = functools.partial(wrong_update_on_rank_1, once=tmp_path / "once")
    calm = run_loop(train, ranks=1, name="calm").run
    (tmp_path / "once").touch()
    hurt = run_loop(train, ranks=3, parallel=ft.ParallelConfig(replicas=3)).run
    (finding,) = hurt.events("corruption")
    assert (finding["rank"], "replicas" in finding["cause"]) == (1, True)
    assert harness.first_difference(calm.path, hurt.path) is None


def test_nodes_of_two_sizes_share_one_replica():
    config = ft.ParallelConfig(replicas="per_node")
    assert [config.replicas_on(nodes) for nodes in ([0, 0], [0, 0, 1, 1], [0, 0, 1])] == [1, 2, 1]

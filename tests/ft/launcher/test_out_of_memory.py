"""Running out of memory counts against the node, unless no step has ever fitted."""

from types import SimpleNamespace

import pytest
from support import field, inject

from ft import Exit, RunDir, harness
from ft.launcher.local import host_memory, out_of_memory
from ft.launcher.progress import LaunchProgress
from ft.session.step_gate import StepGate


@pytest.mark.job
def test_a_model_that_does_not_fit_gets_advice_and_no_retry(run):
    outcome = run(f"model.vocab_size={2**50}", status=2)  # more than any address space
    assert "ran out of memory" in outcome.output
    assert "Lower train.micro_batch" in outcome.output
    assert len(outcome.run.events("start")) == 1


@pytest.mark.job
def test_so_does_a_rank_that_the_kernel_kills_for_memory(run, tmp_path, monkeypatch):
    """The kill is real. The kernel's count of such kills is a stand-in."""
    monkeypatch.setattr(host_memory, "oom_kills", lambda: len(list(tmp_path.glob("*/injected/*"))))
    outcome = run(inject(("kill", 1, 1)), status=2)
    assert "the kernel killed rank 1 for memory. Lower train.micro_batch" in outcome.output
    assert len(outcome.run.events("start")) == 1


@pytest.mark.job
def test_a_spare_replaces_a_node_that_runs_out_of_memory(nodes, reference, tmp_path):
    settings = ["launch.max_node_failures=1", inject(("oom", 1, 6))]
    run = RunDir(tmp_path / "run")
    gate = StepGate(until=3)
    gate.write(run)
    jobs = nodes("abc", *settings, "launch.nnodes=2")
    spare = jobs[0].wait_for("waiting", reason="spare")["node"]
    StepGate.path(run).unlink()
    assert [job.wait() for job in jobs] == [Exit.FINISHED] * 3, jobs[0].output()

    [failure] = run.events("failure")
    assert failure["cause"].startswith("ran out of memory")
    last_group = [worker["node"] for worker in run.events("start")[-1]["workers"]]
    assert spare in last_group
    assert failure["node"] not in last_group
    assert harness.first_difference(reference, run.path) is None


@pytest.mark.job
def test_a_later_step_that_never_fits_ends_with_the_advice_too(run, tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "oom_kills", lambda: len(list(tmp_path.glob("*/injected/*"))))
    faults = inject(("kill", 0, 4), ("oom", 0, 4), ("oom", 0, 4))
    settings = ["launch.nproc=1", "launch.max_restarts=1", "checkpoint.memory_every=0"]
    outcome = run(*settings, "checkpoint.every=0", faults, status=2)
    first, second = field(outcome.run, "failure", "cause")
    assert first == "was killed by the kernel for memory"
    assert f"rank 0 {second}. Lower train.micro_batch" in outcome.output


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'", True),
        ("NCCL error: unhandled cuda error\nLast error:\nFailed to CUDA calloc 1024 bytes", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_a_failed_allocation_is_recognised_outside_torchs_allocator(message, expected):
    assert out_of_memory.caused(RuntimeError(message)) == expected


def test_steps_under_older_settings_say_nothing_of_what_fits(tmp_path):
    run = RunDir(tmp_path)
    assert not LaunchProgress(run, 8, lambda: None).has_made_a_step()
    run.log_metrics(step=7)
    progress = LaunchProgress(RunDir(tmp_path), 8, lambda: None)
    assert progress.has_made_a_step()
    run.log_event("decision", kind="settings", step=8, settings={"train.micro_batch": 64})
    progress.record_step(7)
    assert not progress.has_made_a_step()
    run.log_metrics(step=8)
    assert progress.has_made_a_step()


V1_COUNTS = "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n"
V2_COUNTS = "low 0\nhigh 0\nmax 9\noom 5\noom_kill 3\noom_group_kill 0\n"


@pytest.mark.parametrize(
    ("own_cgroups", "files", "kills"),
    [
        ("0::/job/7\n", {"job/7/memory.events": V2_COUNTS, "memory.events": "oom_kill 8"}, 3),
        ("0::/job/7\n", {"memory.events": V2_COUNTS}, 3),
        ("5:cpu:/\n4:memory:/job\n0::/\n", {"memory/job/memory.oom_control": V1_COUNTS}, 3),
        ("0::/job/7\n", {}, 0),
    ],
    ids=["v2", "v2-in-a-container", "v1", "no-memory-controller"],
)
def test_the_kernels_count_is_read_from_our_cgroup(
    monkeypatch, tmp_path, own_cgroups, files, kills
):
    for name, content in {"own": own_cgroups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    assert host_memory.oom_kills() == kills


def test_an_old_kill_for_memory_explains_nothing(monkeypatch):
    machine = SimpleNamespace(time=0, kills=0)
    monkeypatch.setattr(out_of_memory, "time", SimpleNamespace(monotonic=lambda: machine.time))
    monkeypatch.setattr(host_memory, "oom_kills", lambda: machine.kills)
    recent_kills = out_of_memory.RecentOomKills()
    seen = []
    for machine.time, machine.kills in (5, 0), (6, 1), (11, 1), (22, 1):
        recent_kills.tick()
        seen.append(bool(recent_kills))
    assert seen == [False, True, True, False]

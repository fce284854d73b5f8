"""What a job does when a GPU's driver, a pretend one, fails or is called too early."""

import os
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, field

import ft
from bench.workspace import environment_with
from ft import harness
from ft.entry import node_checks
from ft.parallel import device
from ft.session.step_gate import StepGate

HERE = Path(__file__).parent
TRAIN = [sys.executable, "-c", "import pretend_driver, sys, train; sys.exit(train.main())"]
EAGER = ["parallel.compile=false", "parallel.loss=plain"]


def with_driver(broken_by):
    env = environment_with(HERE) | {"BROKEN_DRIVER": str(broken_by)}
    return {"command": TRAIN, "env": env}


@pytest.mark.job
@pytest.mark.parametrize("asked", ["cuda", "auto"])
def test_a_broken_driver_costs_one_node(nodes, reference, tmp_path, asked):
    run = ft.RunDir(tmp_path / "run")
    StepGate(until=5).write(run)
    settings = [*EAGER, f"train.device={asked}", "launch.nnodes=1:2", "launch.last_call=0.1"]
    (good,) = nodes("a", *settings, **with_driver(tmp_path / "never"))
    good.wait_for("start")
    (tmp_path / "from the start").touch()
    (late,) = nodes("c", *settings, **with_driver(tmp_path / "from the start"))
    assert late.wait() == 75
    assert "the driver is broken" in late.output()

    (bad,) = nodes("b", *settings, **with_driver(tmp_path / "broken"))
    good.wait_for("start", world_size=2)
    (tmp_path / "broken").touch()
    good.signal_worker(0)
    assert bad.wait() == 75
    assert "node b stops: a rank has lost its GPU" in bad.output()
    StepGate.path(run).unlink()
    assert good.wait() == 0, good.output()
    assert field(run, "failure", "node") == ["a", "b"]
    assert field(run, "start", "world_size") == [1, 2, 1]
    assert harness.first_difference(reference, run.path) is None


@pytest.mark.job
def test_a_run_on_gpus_moves_to_the_cpu_only_if_asked(start, run, ftgpt, tmp_path):
    settings = [*EAGER, "train.device=auto", "launch.nproc=1", "inject=[{kind: hang, step: 5}]"]
    with start(*settings, **with_driver(tmp_path / "broken")) as job:
        job.wait_for("inject")
        (tmp_path / "broken").touch()
        job.signal_worker(0)
        assert job.wait() == 75
        assert "has lost its GPU (torch sees no GPU: the driver is broken)" in job.output()
    with start(*settings, **with_driver(tmp_path / "broken")) as job:
        assert job.wait() == 75
        assert "trains on GPUs, and torch sees none here" in job.output()
    assert max(job.run.steps()) == 4
    if not torch.cuda.is_available():
        assert "only a GPU can repeat the bits" in ftgpt("replay", job.run.path, status=2)
    assert run(*settings, "train.device=cpu").run.events("finish")


def test_a_node_with_unusable_gpus_cannot_start_a_job_of_several_on_the_cpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(device, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    run = ft.RunDir(tmp_path)
    assert node_checks.choose_device("auto", ft.LaunchConfig(), run) == "cpu"
    with pytest.raises(ft.Fatal, match="this node cannot train") as caught:
        node_checks.choose_device("auto", ft.LaunchConfig(nnodes="1:2"), run)
    assert caught.value.status == 75


@pytest.mark.job
def test_a_script_may_ask_for_a_gpu_before_it_calls_ft_run(cold_job, tmp_path):
    script = (ROOT / "tests/own_loop.py").read_text().partition("if __name__")[0]
    script += f"""
import pretend_driver

assert pretend_driver.is_available()

if __name__ == "__main__":
    parallel = ft.ParallelConfig(compile=False, loss="plain")
    checkpoint = ft.CheckpointConfig(memory_dir={str(tmp_path)!r})
    options = dict(parallel=parallel, checkpoint=checkpoint, inject=[ft.Fault("kill", 5)])
    sys.exit(ft.run(train, "run", wandb=ft.WandbConfig(mode="disabled"), **options))
"""
    (tmp_path / "loop.py").write_text(script)
    command = [sys.executable, "loop.py"]
    with cold_job(command, tmp_path / "run", cwd=tmp_path, env=environment_with(HERE)) as job:
        assert job.wait() == 0, job.output()
    assert field(job.run, "failure", "cause") == ["was killed by SIGKILL"]


@pytest.mark.parametrize("lacks", ["the compiler g++", "Python's header"])
def test_a_node_that_cannot_compile_is_refused_before_the_launch(run, tmp_path, monkeypatch, lacks):
    monkeypatch.delenv("CXX", raising=False)
    if "compiler" in lacks:
        monkeypatch.setenv("PATH", os.devnull)
    else:
        monkeypatch.setattr(node_checks.sysconfig, "get_path", lambda *_: str(tmp_path))
    outcome = run("parallel.loss=fused", status=2)
    assert f"torch.compile needs {lacks}" in outcome.output
    assert not outcome.run.path.exists()


@pytest.mark.job
def test_such_a_node_does_not_end_a_job_that_others_have_begun(reference, monkeypatch):
    monkeypatch.setenv("CXX", "/no/compiler")
    with pytest.raises(ft.Fatal, match="needs the compiler") as caught:
        node_checks.check_compiler("cpu", ft.LaunchConfig(nnodes="1:2"), ft.RunDir(reference))
    assert caught.value.status == 75


def test_a_card_that_another_process_fills_is_that_nodes_failure(monkeypatch):
    def set_device(_):
        raise RuntimeError("CUDA error: out of memory\nMore advice")

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.set_device", set_device)
    monkeypatch.setattr("torch.use_deterministic_algorithms", lambda _: None)
    with pytest.raises(device.NoGpuError, match=r"cannot use GPU 0: CUDA error: out of memory$"):
        device.claim("cuda", 0)

"""Standbys: they take over after a failure, and nothing that happens to them hurts the run."""

import functools
import importlib
import os
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from support import ENDLESS, field
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ft
from ft import WatchdogConfig, harness
from ft.launcher import agent
from ft.launcher.local import host_memory
from ft.parallel import device
from ft.parallel.group import Group
from ft.records import run_lock
from ft.session import standby
from ft.watchdog import hang_dump

pytestmark = pytest.mark.job

ON = "launch.standby=true"


def pids_of(start):
    return [worker["pid"] for worker in start["workers"]]


def stop(job):
    job.process.terminate()
    assert job.wait() == ft.Exit.STOPPED  # which also waits for every standby to be gone


def test_standbys_take_over_and_one_in_trouble_costs_only_a_cold_start(
    start, ends_as_if_undisturbed
):
    with start(*ENDLESS, ON, "launch.nproc=2") as job:
        ready = job.wait_for("standby")["pids"]
        job.signal_worker(0)
        assert pids_of(job.wait_for("start", 2)) == ready

        # The next set comes by itself. A frozen standby is passed over.
        frozen, well = job.wait_for("standby", 2)["pids"]
        os.kill(frozen, signal.SIGSTOP)
        job.signal_worker(1)
        assert pids_of(job.wait_for("start", 3))[1] == well
        job.wait_until(lambda: not psutil.pid_exists(frozen), "the frozen standby's end")

        # A stop signal that is sent to a standby ends only that standby.
        signalled, well = job.wait_for("standby", 3)["pids"]
        os.kill(signalled, signal.SIGTERM)
        job.wait_until(lambda: "was killed by SIGTERM" in job.output(), "the warning")
        job.signal_worker(0)
        assert pids_of(job.wait_for("start", 4))[1] == well
        job.wait_for("standby", 4)
        os.killpg(job.process.pid, signal.SIGINT)  # as Ctrl-C does
        assert job.wait() == ft.Exit.STOPPED
        assert "does not answer" in job.output()
    assert len(job.events("failure")) == 3
    assert len(job.events("leaving")) == 1
    assert sum("lost a standby" in message for message in field(job.run, "warning", "message")) == 2
    ends_as_if_undisturbed(job.run)


def test_a_standby_dies_with_its_launcher(start):
    with start(*ENDLESS, ON, "launch.nproc=1") as job:
        (pid,) = job.wait_for("standby")["pids"]
        assert psutil.Process(pid) in job.processes()
        job.process.kill()
        job.wait()


def test_a_spare_node_keeps_standbys_and_joins_with_them(nodes, ends_as_if_undisturbed):
    settings = *ENDLESS, ON, "launch.nnodes=2"
    a, b = nodes("ab", *settings)
    a.wait_for("start")
    (spare,) = nodes("c", *settings)
    ready = [a.wait_for("standby", node=name)["pids"][0] for name in "ac"]
    b.kill_all()
    assert sorted(pids_of(a.wait_for("start", 2))) == sorted(ready)
    a.wait_for("restore")
    spare.process.terminate()
    stop(a)
    ends_as_if_undisturbed(a.run)


# A loop of one's own


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x.square().mean()


def build(session):
    with torch.device("meta"):
        model = Model()
    session.shard(model, model.layers, init=lambda name, tensor: tensor.normal_())
    return model


def frames_compiled():
    return importlib.import_module("torch._dynamo.utils").counters["frames"]["total"]


def train(session, until=None, set_up=lambda: None):
    """With `until`, the first group's rank 0 waits in step 4 for such an event, and then dies."""
    set_up()
    compiled_before = frames_compiled()
    model = build(session)
    optimizer = torch.optim.AdamW(model.parameters())
    session.restore({"model": model, "optim": optimizer})
    for step in session.steps(6):
        if until and step.number == 4 and len(session.run.events("start")) == 1:
            while not session.run.events(until):
                threading.Event().wait(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in step.micro_batches(2):
            step.backward(model(torch.randn(3, 5)))
        step.synchronize()
        optimizer.step()
        step.log()
        session.checkpoint()
    session.run.log_event("compiled", frames=frames_compiled() - compiled_before)
    session.run.log_event("niceness", value=os.getpriority(os.PRIO_PROCESS, 0))
    return session.finish()


def warm_up(standby, rows=3):
    print("niceness", os.getpriority(os.PRIO_PROCESS, threading.get_native_id()))
    model = build(standby)
    assert len(model.layers) == 2
    model(torch.zeros(rows, 5)).backward()
    dist.all_reduce(torch.zeros(1))
    torch.optim.AdamW(model.parameters()).step()


def change_a_setting():
    importlib.import_module("torch._inductor.config").pattern_matcher = False


def allow_two_compilations():
    importlib.import_module("torch._dynamo").config.recompile_limit = 2


def warm_up_with_another_shape(standby):
    allow_two_compilations()
    warm_up(standby, rows=7)


@pytest.fixture
def compiled(run_loop):
    parallel = ft.ParallelConfig(min_unit_mb=0, compile=True)
    return functools.partial(run_loop, ranks=1, parallel=parallel)


def test_after_a_warm_up_nothing_is_compiled_and_no_bit_differs(compiled):
    calm = compiled(train, name="calm", launch=ft.LaunchConfig(nproc=1, standby=False)).run
    run = compiled(functools.partial(train, until="standby"), warm_up=warm_up).run
    assert field(calm, "compiled", "frames") == [2]
    assert field(run, "compiled", "frames") == [0]
    assert harness.first_difference(calm.path, run.path) is None

    usual = os.getpriority(os.PRIO_PROCESS, 0)
    (log,) = run.path.glob("logs/standby-*")
    assert f"niceness {min(usual + 10, 19)}" in log.read_text()
    assert field(run, "niceness", "value") == [usual]


def choose_attention_around_the_model():
    forward = Model.forward
    Model.forward = lambda *args: sdpa_kernel(SDPBackend.MATH)(forward)(*args)


@pytest.mark.parametrize("set_up", [change_a_setting, choose_attention_around_the_model])
def test_code_that_was_compiled_with_other_settings_is_not_used(compiled, set_up):
    loop = functools.partial(train, until="standby", set_up=set_up)
    assert field(compiled(loop, warm_up=warm_up).run, "compiled", "frames") == [2]


def test_a_warm_up_that_uses_up_the_compilations_does_not_make_training_eager(compiled):
    loop = functools.partial(train, until="standby", set_up=allow_two_compilations)
    launch = ft.LaunchConfig(nproc=1, max_restarts=2)
    outcome = compiled(loop, warm_up=warm_up_with_another_shape, launch=launch)
    assert "goes on without standbys" in outcome.output
    assert field(outcome.run, "compiled", "frames") == [2]


def test_the_thread_of_a_warm_up_does_not_end():
    threads = []
    standby._run_at_low_priority(lambda: threads.append(threading.current_thread()))
    assert threads[0].is_alive()


def raises(standby):
    raise MemoryError("on purpose")


def hangs(standby):
    threading.Event().wait()


@pytest.mark.parametrize(
    ("warm_up", "warning"),
    [
        (raises, "local rank 0 raised MemoryError: on purpose"),
        (hangs, "has not warmed up within watchdog.first_timeout"),
        (None, "has no standbys, because training leaves too little of the host's memory"),
    ],
)
def test_without_a_standby_the_restart_is_cold(run_loop, monkeypatch, warm_up, warning):
    if warm_up is None:
        monkeypatch.setattr(host_memory, "spare_bytes", lambda: 1)
    outcome = run_loop(
        functools.partial(train, until="warning"),
        warm_up=warm_up,
        launch=ft.LaunchConfig(nproc=1, standby=True),
        watchdog=ft.WatchdogConfig(timeout=500, first_timeout=1 if warm_up is hangs else 500),
    )
    assert warning in outcome.output
    assert len(outcome.run.events("start")) == 2
    assert not outcome.run.events("standby")


def test_ready_standbys_are_killed_when_the_host_runs_short(run_loop, monkeypatch, tmp_path):
    run = ft.RunDir(tmp_path / "run")
    monkeypatch.setattr(host_memory, "spare_bytes", lambda: -1 if run.events("standby") else 1e12)
    launch = ft.LaunchConfig(nproc=1, standby=True)
    outcome = run_loop(functools.partial(train, until="warning"), warm_up=warm_up, launch=launch)
    assert "has killed its standbys" in outcome.output
    assert pids_of(run.events("start")[1]) != run.events("standby")[0]["pids"]


def test_on_a_gpu_a_warm_up_is_kept_out_of_the_last_tenth_and_must_free_its_memory(monkeypatch):
    gb = 1 << 30
    card = SimpleNamespace(free=30 * gb, fraction=1.0, failures=0, kept=0)
    stand_ins = {
        "mem_get_info": lambda _: (card.free, 80 * gb),
        "get_device_properties": lambda _: SimpleNamespace(total_memory=80 * gb),
        "get_per_process_memory_fraction": lambda _: card.fraction,
        "set_per_process_memory_fraction": lambda fraction, _: setattr(card, "fraction", fraction),
        "memory_stats": lambda _: {"num_ooms": card.failures},
        "memory_reserved": lambda _: card.kept,
        "reset_peak_memory_stats": lambda _: None,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, raising=False)
    gpu = torch.device("cuda", 0)

    assert device.has_room_for_standby(gpu)
    with device.leaving_room_for_training(gpu):
        assert card.fraction == 22 / 80
    assert card.fraction == 1
    device.release_memory(gpu)

    card.free, card.failures, card.kept = 9 * gb, 1, gb
    assert not device.has_room_for_standby(gpu)
    with pytest.raises(torch.OutOfMemoryError), device.leaving_room_for_training(gpu):
        pass
    with pytest.raises(MemoryError, match="has kept 1,074 MB"):
        device.release_memory(gpu)


def entered_after_a_warm_up():
    group = Group.alone(torch.device("cpu"))
    dist.all_reduce(torch.zeros(1))
    group.close()
    before = hang_dump.HangDump.collect().entered
    hang_dump.ignore_collectives_so_far()
    return before, hang_dump.HangDump.collect().entered


def write_entered(file):
    Path(file).write_text(repr(entered_after_a_warm_up()))
    return 0


def test_a_warm_ups_collectives_do_not_count_in_a_hang_dump(tmp_path):
    with run_lock.hold(run := ft.RunDir(tmp_path)):
        agent.launch(
            ft.LaunchConfig(max_restarts=0),
            1,
            run,
            write_entered,
            tmp_path / "entered",
            watchdog=WatchdogConfig(),
        )
    assert (tmp_path / "entered").read_text() == "(1, 0)"


def test_blocks_that_cannot_be_removed_are_refused():
    model = nn.Module()
    model.first = nn.Sequential(nn.ReLU(), nn.Linear(1, 1), nn.Linear(1, 1))
    model.named = nn.ModuleDict({"a": nn.Linear(1, 1), "b": nn.Linear(1, 1)})
    model.last = nn.Linear(1, 1)
    standby._remove(model, [model.first[1], model.named["b"]])
    assert (len(model.first), list(model.named)) == (2, ["a"])
    with pytest.raises(ft.InputError, match="Build the model with fewer blocks"):
        standby._remove(model, [model.last])


@pytest.mark.parametrize(
    ("cgroup", "limit_file", "stat"),
    [
        ("0::/job/step", "job/memory.max", "anon 500\nfile 400\nshmem 100\n"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes", "total_rss 600\ntotal_shmem 0"),
    ],
)
def test_a_schedulers_limit_bounds_the_spare_memory(
    tmp_path, monkeypatch, cgroup, limit_file, stat
):
    (tmp_path / "own").write_text(cgroup)
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    limit = tmp_path / limit_file
    limit.parent.mkdir(parents=True)
    limit.with_name("memory.stat").write_text(stat)
    limit.write_text("1000\n")
    assert host_memory.spare_bytes() == 300
    limit.write_text("max\n")
    assert host_memory.spare_bytes() > 1000

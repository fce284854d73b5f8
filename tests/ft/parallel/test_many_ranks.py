"""What a step and a rank cost in collectives and connections, which matters on many ranks."""

import collections
import functools
import itertools
import os
import resource
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from support import field
from torch import nn

import ft
from ft import WatchdogConfig
from ft.checkpoint.tiers.memory import Memory
from ft.launcher import agent
from ft.parallel import cpu
from ft.parallel.group import Group, allow_many_connections
from ft.records import run_lock

pytestmark = pytest.mark.job
SMALL_COLLECTIVES = ("all_reduce", "all_gather", "broadcast", "barrier")


def loop(session, each_step):
    model = nn.Linear(3, 3)
    session.shard(model)
    optimizer = torch.optim.AdamW(model.parameters())
    session.restore({"model": model, "optim": optimizer})
    for step in session.steps(12):
        each_step(step.number)
        for _ in step.micro_batches(2):
            step.backward(model(torch.ones(3)).sum())
        step.synchronize()
        optimizer.step()
        step.log()
        session.checkpoint()
    return session.finish()


def count_collectives(session):
    calls = collections.Counter()

    def counting(name, collective):
        def call(*args, **kwargs):
            calls[name] += 1
            return collective(*args, **kwargs)

        return call

    def log_last_steps_calls(number):
        if number > 2 and session.group.rank == 0:
            session.run.log_event("calls", counts=dict(calls))
        calls.clear()

    for name in SMALL_COLLECTIVES:
        setattr(dist, name, counting(name, getattr(dist, name)))
    return loop(session, log_last_steps_calls)


def test_every_step_has_two_all_reduces_and_no_other_small_collective(run_loop, tmp_path):
    checkpoint = ft.CheckpointConfig(0, 1, memory_dir=str(tmp_path / "ram"))
    run = run_loop(count_collectives, checkpoint=checkpoint).run
    assert field(run, "calls", "counts") == [{"all_reduce": 2}] * 10


def count_connections(folder):
    os.environ["LOCAL_WORLD_SIZE"] = "1"  # as if each rank had a node of its own
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    group = Group.join("cpu", transport="gloo")
    dist.new_group(backend="gloo")  # as the peer tier does
    group.gather(None)
    connections = psutil.Process().net_connections()
    count = sum(connection.status == psutil.CONN_ESTABLISHED for connection in connections)
    (folder / f"connections-{group.rank}").write_text(str(count))
    group.gather(None)
    return 0


def test_between_nodes_a_rank_connects_only_to_those_that_it_talks_to(tmp_path):
    with run_lock.hold(run := ft.RunDir(tmp_path)):
        agent.launch(
            ft.LaunchConfig(max_restarts=0),
            8,
            run,
            count_connections,
            tmp_path,
            watchdog=WatchdogConfig(),
        )
    counts = [int(file.read_text()) for file in tmp_path.glob("connections-*")]
    assert counts == [2] * 8  # its neighbours in the ring, and not twice seven


def test_the_limit_on_open_files_is_raised():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard - 1), hard))
    try:
        allow_many_connections()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == min(hard, 1 << 16)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def wait_for_slots(session, config, has_idle_core):
    memory = Memory(config, session.run)
    cpu.has_idle_core_for_each = lambda ranks: has_idle_core
    ft.checkpoint.tier.time = SlowThreads()

    def wait_for_a_slot_ahead(number):
        # No snapshot is due before the end of step 4, and the second is that of step 8.
        while len(list(memory.path.glob("*.safetensors"))) < {1: 1, 5: 2}.get(number, 0):
            time.sleep(0.01)

    return loop(session, wait_for_a_slot_ahead)


class SlowThreads:
    """The module `time`, if each save took an hour of its thread's time."""

    monotonic = time.monotonic
    thread_time = itertools.count(step=3600).__next__


@pytest.mark.parametrize("has_idle_core", [False, True])
def test_slots_are_ready_early_and_an_idle_cores_time_is_no_cost(run_loop, tmp_path, has_idle_core):
    config = ft.CheckpointConfig(0, 4, memory_dir=str(tmp_path / "ram"))
    train = functools.partial(wait_for_slots, config=config, has_idle_core=has_idle_core)
    run = run_loop(train, ranks=1, checkpoint=config).run
    costs = {row["tier"]: row["cost_s"] >= 3600 for row in run.events("checkpoint")}
    assert costs == {"memory": not has_idle_core, "disk": True}

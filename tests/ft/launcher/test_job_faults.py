"""Signals sent to the real command from outside. An injected hang holds it at a known step."""

import ipaddress
import signal

import psutil
import pytest
from support import (
    THREE,
    TRAIN,
    assert_resumed_from_ram,
    field,
    inject,
    private_namespace,
)

from ft import harness
from ft.records.presence import OtherLauncher

pytestmark = pytest.mark.job


def test_sigkill_of_three_workers(start, reference):
    with start(THREE, inject(("hang", 0, 5), ("hang", 0, 8, "backward"), ("hang", 1, 11))) as job:
        server = psutil.Process(job.wait_for("inject")["pid"]).parent()
        for count, rank in enumerate([2, 0, 1], start=1):
            job.wait_for("inject", count)
            job.signal_worker(rank)
        job.process.wait()
        assert not server.is_running()
        assert job.wait() == 0, job.output()
    assert field(job.run, "failure", "rank") == [2, 0, 1]
    assert_resumed_from_ram(job.run, 5, 8, 11)
    assert harness.first_difference(reference, job.run.path) is None


def test_sigkill_of_the_whole_job_on_2_then_4_then_3_ranks_then_1(start, run, reference):
    holds = inject(("hang", 0, 5), ("hang", 0, 8, "snapshot"), ("hang", 0, 11, "backward"))
    for ranks in 2, 4, 3:
        with start(holds, f"launch.nproc={ranks}") as job:
            job.wait_for("inject")
            job.kill_all()
    resumed = run(holds, "launch.nproc=1").run
    assert field(resumed, "start", "world_size") == [2, 4, 3, 1]
    assert_resumed_from_ram(resumed, 5, 8, 11)
    assert harness.first_difference(reference, resumed.path) is None


def test_a_live_run_stays_on_loopback_and_dies_with_its_launcher(start, run):
    with start(inject(("hang", 0, 5)), "wandb.mode=offline") as job:
        job.wait_for("inject")
        assert f"already running (process {job.process.pid}" in run(status=2).output

        sockets = [c for process in job.processes() for c in process.net_connections()]
        assert any(c.status == psutil.CONN_LISTEN for c in sockets)
        for address in (end.ip for c in sockets for end in (c.laddr, c.raddr) if end):
            assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback

        job.signal_worker(1, signal.SIGSTOP)  # a frozen process must go too
        job.process.kill()
        assert job.wait() == -signal.SIGKILL  # returns once no descendant is left


def test_the_death_of_the_fork_server_costs_nothing(start, reference):
    with start(inject(("hang", 0, 5))) as job:
        server = psutil.Process(job.wait_for("inject")["pid"]).parent()
        workers = server.children()
        server.kill()
        workers[-1].kill()
        assert job.wait() == 0, job.output()
    assert len(job.run.events("failure")) == 1
    assert harness.first_difference(reference, job.run.path) is None


def test_a_default_run_sends_nothing_beyond_loopback(start):
    # This namespace has no routes, so the kernel counts each packet that tries to leave, even DNS.
    count = '"$@" && cat /proc/net/snmp'
    command = [*private_namespace("--net", "ip link set lo up"), "sh", "-c", count, "-", *TRAIN]
    with start("wandb.mode=offline", "wandb.timeout=500", command=command) as job:
        assert job.wait() == 0, job.output()
        names, values = (s.split() for s in job.output().splitlines() if s.startswith("Ip:"))
    assert values[names.index("OutNoRoutes")] == "0"


def test_a_launcher_that_was_taken_for_dead_stops(start):
    with start(inject(("hang", 0, 2)), "launch.nproc=1") as job:
        job.wait_for("inject")
        (file,) = job.run.path.glob("launchers/*.*")
        OtherLauncher(file).remove()
        assert job.wait() == 75
        assert "another launch has taken over" in job.output()

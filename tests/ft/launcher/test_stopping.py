"""Signals and the time limit, on one node."""

import signal

import psutil
import pytest
from support import BLOCKING, ENDLESS, field, inject, saves

from ft import harness

pytestmark = pytest.mark.job


def to_the_launcher(job):
    psutil.Process(job.wait_for("start")["workers"][0]["pid"]).parent().kill()
    job.process.send_signal(signal.SIGHUP)  # it must get through without the fork server


def to_everyone_in_turn(job):
    for process in sorted(job.processes(), key=lambda process: -process.pid):
        process.terminate()


@pytest.mark.parametrize(
    "send",
    [
        to_the_launcher,
        to_everyone_in_turn,
        lambda job: job.signal_worker(1, signal.SIGUSR1),
        lambda job: job.signal_all(signal.SIGINT),
    ],
    ids=["launcher", "everyone", "one-worker", "ctrl-c"],
)
def test_a_signal_saves_one_step_and_stops(start, ends_as_if_undisturbed, send, tmp_path):
    with start(*ENDLESS, f"checkpoint.memory_dir={tmp_path}/ram", "checkpoint.every=0") as job:
        job.wait_for("checkpoint")
        send(job)
        assert job.wait() == 75, job.output()
        assert "Traceback" not in job.output()
    assert field(job.run, "stop") == saves(job.run, "disk")
    assert len(job.run.events("start", "stop")) == 2
    assert not list(tmp_path.glob("ram/*"))
    ends_as_if_undisturbed(job.run)


@pytest.mark.parametrize("limit", ["launch.grace=20", "watchdog.timeout=8"])
def test_with_a_rank_stuck_a_snapshot_is_flushed(start, run, reference, limit):
    settings = [inject(("hang", 1, 8)), BLOCKING]
    with start(*settings, limit) as job:
        job.wait_for("inject")
        job.signal_worker(0, signal.SIGUSR2)  # it waits in a collective, where no handler runs
        assert job.wait() == 75, job.output()
    assert field(job.run, "hang", "rank") == [1]
    assert field(job.run, "stop") == saves(job.run, "disk")[-1:] == [5]  # so two steps are repeated
    assert field(run(*settings).run, "restore", "source") == ["memory", "disk"]
    assert harness.first_difference(reference, job.run.path) is None


def test_a_second_ctrl_c_does_not_wait_for_the_save(start):
    with start(
        *ENDLESS, "checkpoint.every=0", "launch.grace=500", inject(("hang", 1, 1, "save"))
    ) as job:
        job.wait_for("initialise")
        job.wait_until(job.run.has_begun, "a step")
        job.process.send_signal(signal.SIGINT)
        job.wait_for("inject")
        job.process.send_signal(signal.SIGINT)
        assert job.wait() == 75
        assert "stopped without a last save" in job.output()


def test_a_save_that_outlasts_the_grace_is_given_up(run):
    outcome = run(
        inject(("hang", 1, 1, "save")), "launch.time_limit=0.01", "launch.grace=0.01", status=75
    )
    assert "stopped without a last save" in outcome.output


def test_the_time_limit_stops_the_run(run, ends_as_if_undisturbed):
    run(*ENDLESS, "launch.max_restarts=0", inject(("kill", 0, 5)), status=1)
    stopped = run(*ENDLESS, "launch.time_limit=2", status=75).run
    assert field(stopped, "stop") == saves(stopped, "disk")[-1:]
    ends_as_if_undisturbed(stopped)

"""`launch.on_event`, `launch.health_check` and `ftgpt stop`, on real launchers."""

import json
import shlex

import pytest
from node_jobs import RUNNING, stop, training_on
from support import ENDLESS, field, inject

from ft import RunDir, harness
from ft.base import checksums

pytestmark = pytest.mark.job

ONE = "launch.nproc=1"


@pytest.fixture
def inbox(tmp_path):
    """Has the override whose command collects the events, and reads them."""

    class Inbox:
        file = tmp_path / "inbox"
        override = f"launch.on_event=cat >> {shlex.quote(str(file))} # a-secret"

        def rows(self):
            return [json.loads(line) for line in self.file.read_text().splitlines()]

        def names(self):
            return sorted(row["event"] for row in self.rows())

    return Inbox()


def test_each_event_runs_the_command_once_in_the_job(nodes, inbox, reference, tmp_path):
    name = "b; touch pwned $(touch pwned)"
    settings = [inbox.override, "checkpoint.milestone_every=6", inject(("kill", 1, 8))]
    jobs = nodes(["a", name], *settings, cwd=tmp_path)
    assert [job.wait() for job in jobs] == [0, 0]
    assert inbox.names() == ["checkpoint", "checkpoint", "failure", "finish"]
    (failure,) = (row for row in inbox.rows() if row["event"] == "failure")
    assert (failure["node"], failure["run"]) == (name, str(jobs[0].run.path))
    assert "was killed by SIGKILL" in failure["text"]
    assert not (tmp_path / "pwned").exists()
    assert harness.first_difference(reference, jobs[0].run.path) is None


def test_a_job_that_gives_up_or_lacks_nodes_tells_of_that_once(nodes, inbox, ftgpt):
    jobs = nodes("ab", inbox.override, "launch.max_restarts=0", inject(("exception", 1, 2)))
    assert [job.wait() for job in jobs] == [1, 1]
    assert inbox.names() == ["error", "failure"]
    inbox.file.unlink()
    (job,) = nodes("a", inbox.override, "launch.nnodes=2", "launch.timeout=0.1")
    assert job.wait() == 75
    (row,) = inbox.rows()
    assert (row["event"], "too few nodes" in row["message"]) == ("quit", True)
    assert "too few nodes" in ftgpt("status", job.run.path, "--check", status=1)


def test_a_stop_with_no_group_is_an_end_too(nodes, inbox, ftgpt):
    (job,) = nodes("a", inbox.override, "launch.nnodes=2", "launch.health_check=false")
    job.wait_for("unhealthy")
    assert ": stopped" in ftgpt("stop", job.run.path)
    assert (job.wait(), inbox.names()) == (0, ["quit", "unhealthy"])
    (job,) = nodes("a", "launch.nnodes=2")
    job.wait_for("launch")
    assert ": stopped" in ftgpt("stop", job.run.path)


def test_a_command_that_hangs_or_fails_does_not_hold_the_run_up(run, tmp_path):
    hangs = f"[ $FTGPT_EVENT = finish ] && exit 7; echo $FTGPT_STEP >> {tmp_path}/steps; sleep 999"
    settings = [f"launch.on_event={hangs}", "launch.on_event_timeout=2"]
    outcome = run(*settings, ONE, "checkpoint.milestone_every=12")
    assert (tmp_path / "steps").read_text() == "12\n"
    warnings = outcome.output
    assert "took more than 2 s" in warnings
    assert "ended with status 7" in warnings


def test_no_command_is_stored_or_taken_from_a_folder(run, ftgpt, inbox, tmp_path):
    made = run(inbox.override, "launch.health_check=true # a-secret", ONE, "train.stop_at=3").run
    assert inbox.names() == ["stop"]
    files = [file for file in made.path.rglob("*") if file.is_file()]
    assert not [file for file in files if b"a-secret" in file.read_bytes()]

    launch = made.last_launch()
    launch["config"]["launch"] |= dict.fromkeys(["on_event", "health_check"], f"touch {tmp_path}/x")
    checksums.write(made.last_launch_file, launch)
    ftgpt("branch", made.path, tmp_path / "branch")
    assert "on_event" not in RunDir(tmp_path / "branch").last_launch()["config"]["launch"]
    assert "the last launch had" not in ftgpt("resume", tmp_path / "branch", "train.stop_at=4")
    assert "the last launch had launch.on_event" in ftgpt("resume", made.path, "train.stop_at=4")
    assert not (tmp_path / "x").exists()


def test_a_node_stays_out_while_its_check_fails(nodes, ends_as_if_undisturbed, tmp_path):
    sick = tmp_path / "sick"
    sick.touch()
    settings = [*RUNNING, "launch.nnodes=1:2", "launch.last_call=0.1"]
    (a,) = nodes("a", *settings, "launch.health_check=true")
    (b,) = nodes("b", *settings, f"launch.health_check=test ! -e {sick}")
    b.wait_for("unhealthy", node="b")
    training_on(a, "a")
    sick.unlink()
    training_on(a, "ab")

    sick.touch()
    b.signal_worker(1)  # so that node b is blamed
    b.wait_for("unhealthy", 2, node="b")
    training_on(a, "a")
    sick.unlink()
    training_on(a, "ab")
    stop(a, b)
    assert field(a.run, "healthy", "node") == ["b", "b"]
    assert "node b stays out, as its health check ended with status 1" in a.output()
    ends_as_if_undisturbed(a.run)


def test_a_job_whose_only_node_is_unhealthy_ends_with_75(run):
    limits = "launch.health_check_timeout=0.1", "launch.timeout=0.1"
    outcome = run("launch.health_check=sleep 999", *limits, status=75)
    assert "its health check was killed, or took more than 0.1 s" in outcome.output
    assert not outcome.run.events("start")


def test_stop_ends_every_node_and_every_spare_with_0(nodes, ftgpt, ends_as_if_undisturbed):
    jobs = nodes("ab", *RUNNING)
    training_on(jobs[0], "ab")
    jobs += nodes("s", *RUNNING, "launch.nnodes=2")
    jobs[0].wait_for("waiting", reason="spare")
    folder = jobs[0].run.path
    assert ": stopped at step" in ftgpt("stop", folder)
    assert [job.wait() for job in jobs] == [0, 0, 0]
    assert json.loads(ftgpt("status", folder, "--json"))["stopped_by"] == "ftgpt stop"
    assert "is not running" in ftgpt("stop", folder)
    ends_as_if_undisturbed(jobs[0].run)


def test_a_stop_at_the_time_limit_says_so(run, ftgpt):
    outcome = run(*ENDLESS, ONE, "launch.time_limit=1", status=75)
    assert "because of launch.time_limit" in outcome.output
    assert field(outcome.run, "stop", "reason") == ["launch.time_limit"]
    assert "launch.time_limit" in ftgpt("status", outcome.run.path)


def test_status_takes_several_runs_and_check_fails_if_one_has(run, ftgpt, reference, tmp_path):
    crash = "launch.max_restarts=0", inject(("exception", 0, 2))
    failed = run(ONE, *crash, status=1).run.path
    ftgpt("status", reference, "--check")
    lines = ftgpt("status", reference, failed, "--json").splitlines()
    assert [json.loads(line)["state"] for line in lines] == ["finished", "failed"]
    ftgpt("status", reference, failed, "--check", status=1)
    assert "finished" in ftgpt("status", tmp_path / "typo", reference, "--check", status=2)

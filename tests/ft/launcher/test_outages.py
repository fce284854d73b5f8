"""A run folder that is full, read-only or away, and logs and terminals that cannot be written."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import TRAIN, field, inject, private_namespace

from ft import Exit, RunDir, harness
from ft.session.step_gate import StepGate

pytestmark = pytest.mark.job
FIFO_WAITS = ("wait_for_partner", "fifo_open", "pipe_wait")  # by the kernel's version


def in_mounts_of(job, *command):
    user = ["--user", "--preserve-credentials"] * (os.geteuid() != 0)
    subprocess.run(
        ["nsenter", f"--target={job.process.pid}", "--mount", *user, *command], check=True
    )


@contextlib.contextmanager
def covered(job, *mount):
    """Mount something over the run folder, in the job's own namespace."""
    in_mounts_of(job, "mount", *mount, job.run.path)
    yield
    in_mounts_of(job, "umount", "--lazy", job.run.path)


@contextlib.contextmanager
def filled(folder):
    with contextlib.suppress(OSError), (folder / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    yield
    (folder / "filler").unlink()


def wait_for_output(job, text):
    job.wait_until(lambda: text in job.output() or job.process.poll() is not None, text)
    assert job.process.poll() is None, job.output()


def newest_snapshot(ram):
    steps = [0]
    for path in ram.glob("*/own-*.json"):
        with contextlib.suppress(FileNotFoundError):
            steps.append(json.loads(path.read_text())["step"])
    return max(steps)


def test_short_outages_cost_no_restart_and_no_row(start, reference, tmp_path):
    folder, ram = tmp_path / "run", tmp_path / "ram"
    folder.mkdir()
    # The step gate must be there before the ranks are, so the job waits for it.
    setup = f"mount -t tmpfs -o size=8m tmpfs {folder} && touch {folder}/mounted"
    wait = ["sh", "-c", f'until [ -e {tmp_path}/go ]; do sleep 0.02; done; exec "$@"', "-"]
    command = [*private_namespace("--mount", setup), *wait, *TRAIN]
    settings = ["launch.nproc=2", "launch.max_restarts=0", f"checkpoint.memory_dir={ram}"]
    with start(*settings, "checkpoint.every=0", command=command) as job:
        inside = Path(f"/proc/{job.process.pid}/root{folder}")
        job.wait_until((inside / "mounted").exists, "the mount")
        descriptor = os.open(inside, os.O_RDONLY)  # it reaches the folder under any later mount
        run = RunDir(f"/proc/self/fd/{descriptor}")
        gate = StepGate()

        def hold_after(step):
            gate.until = step
            gate.write(run)
            (tmp_path / "go").touch()

            def is_held():
                assert job.process.poll() is None, job.output()
                return gate.serial in field(run, "held", "serial")

            job.wait_until(is_held, "the gate")

        def kill_rank_0():
            os.kill(run.events("start")[-1]["workers"][0]["pid"], signal.SIGKILL)

        hold_after(2)
        with covered(job, "--bind", "-o", "ro", folder):
            gate.until = 6
            gate.write(run)
            job.wait_until(lambda: newest_snapshot(ram) == 6, "training without the logs")
            kill_rank_0()
            wait_for_output(job, f"waits for run.dir={folder}: Read-only file system")
        hold_after(8)
        with filled(run.path):
            kill_rank_0()
            wait_for_output(job, f"waits for run.dir={folder}: No space left on device")
        hold_after(10)
        # An unmounted file system leaves an empty folder behind, which can even be written to.
        # The gate is gone with it, so the ranks train on. They must not finish in that folder.
        with covered(job, "-t", "tmpfs", "tmpfs"):
            wait_for_output(job, f"waits for run.dir={folder}: the run's files are not there")
            StepGate.path(run).unlink()
        assert job.wait() == 0, job.output()
        assert "Traceback" not in job.output()
    shutil.copytree(run.path, folder, dirs_exist_ok=True)
    os.close(descriptor)
    assert len(job.run.events("start")) == 4
    assert len(job.run.events("failure")) == 3  # none was logged in the empty folder
    assert field(job.run, "restore")[0] >= 3  # those steps were made without the logs
    assert harness.first_difference(reference, folder) is None


def test_a_lasting_outage_stops_the_job_with_its_cause(start, run, reference, tmp_path):
    """Here no rank is killed. The last save fails, which is final if the folder is not at fault."""
    command = [*private_namespace("--mount", "true"), *TRAIN]
    StepGate(until=10).write(RunDir(tmp_path / "run"))
    with start("launch.nproc=2", "launch.timeout=1", command=command) as job:
        job.wait_for("held")
        in_mounts_of(job, "mount", "--bind", "-o", "ro", job.run.path, job.run.path)
        StepGate.path(job.run).unlink()
        assert job.wait() == Exit.STOPPED, job.output()
        assert f"use run.dir={job.run.path} for 1 s: Read-only file system" in job.output()
    assert len(job.run.events("start")) == 1
    resumed = run("launch.nproc=1").run
    # The rows that the stopped job could not write are lost, so compare only the state.
    assert field(resumed, "finish", "digest") == field(RunDir(reference), "finish", "digest")


def test_a_launch_that_begins_in_an_outage_can_be_repeated(start, reference, tmp_path):
    shutil.copytree(reference, tmp_path / "run")
    (tmp_path / "new").mkdir()
    for name, status in ("run", Exit.STOPPED), ("new", Exit.BAD_INPUT):
        folder = tmp_path / name
        read_only = private_namespace("--mount", f"mount --bind -o ro {folder} {folder}")
        with start(command=[*read_only, *TRAIN], name=name) as job:
            assert job.wait() == status
            assert "Read-only file system" in job.output()


def test_two_nodes_outlive_a_folder_that_is_moved_and_one_that_only_one_loses(
    nodes, reference, tmp_path
):
    run = RunDir(tmp_path / "run")
    gate = StepGate(until=4)
    gate.write(run)
    command = [*private_namespace("--mount", "true"), *TRAIN]
    a, b = nodes("ab", "launch.max_restarts=0", "checkpoint.every=0", command=command)
    a.wait_for("held", serial=gate.serial)

    # The gate goes with the folder, so the ranks go on until they miss the run's files.
    away = run.path.rename(tmp_path / "away")
    wait_for_output(a, "the run's files are not there")
    assert not run.path.exists()
    gate.until = 11
    gate.write(RunDir(away))
    away.rename(run.path)
    a.wait_for("held", serial=gate.serial)

    # Now b cannot write its shard of the last step, nor a report that says why.
    with covered(b, "--bind", "-o", "ro", run.path):
        StepGate.path(run).unlink()
        a.wait_for("waiting", reason="too few")
    assert (a.wait(), b.wait()) == (0, 0)
    assert not [cause for cause in field(run, "failure", "cause") if "lost" in cause]
    assert harness.first_difference(reference, run.path) is None


def test_a_launcher_that_is_stuck_in_a_read_still_obeys_sigterm(start, run, reference):
    """A named pipe with no writer stands in for a file system that hangs."""
    hold = inject(("hang", 0, 5))
    with start(hold, "launch.nproc=1", "launch.grace=0.01") as job:
        job.wait_for("inject")
        metrics = job.run.metrics_file
        os.link(metrics, metrics.with_suffix(".kept"))
        os.mkfifo(metrics.with_suffix(".pipe"))
        metrics.with_suffix(".pipe").replace(metrics)
        waiting_in = Path(f"/proc/{job.process.pid}/wchan")
        job.wait_until(lambda: waiting_in.read_text() in FIFO_WAITS, "the launcher's read")
        job.process.terminate()
        assert job.wait() == Exit.STOPPED
        assert "the launcher is stuck" in job.output()
    metrics.with_suffix(".kept").replace(metrics)
    assert harness.first_difference(reference, run(hold, "launch.nproc=1").run.path) is None


MALFORMED = [
    {"event": "checkpoint"},
    {"event": "rollback", "step": "x", "time": 1},
    {"event": ["finish"], "time": "x"},
    {"event": "finish", "time": 1, "step": "x"},
    {"event": "failure", "time": 1, "generation": "x"},
    {"event": "limits", "time": 1, "workload": "", "seconds": {"step": "x"}},
    {"step": None, "time": 1},
]


def test_bad_logs_and_a_dead_terminal_change_nothing(small, reference, tmp_path):
    """stdout is a pipe that nobody reads, stderr a closed one, and a rank's log a full disk."""
    run = RunDir(tmp_path / "run")
    run.log_file("rank-0").parent.mkdir(parents=True)
    run.log_file("rank-0").symlink_to("/dev/full")
    run.log_file("rank-1").mkdir()
    unread, stdout = os.pipe()
    os.set_blocking(stdout, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(stdout, bytes(4096))
    os.set_blocking(stdout, True)
    closed, stderr = os.pipe()
    os.close(closed)

    redirect = ["bash", "-c", f'exec "$@" >&{stdout} 2>&{stderr}', "-"]
    command = [*redirect, *TRAIN, *small, f"run.dir={run.path}", "launch.nproc=2"]
    command.append(inject(("hang", 0, 4), ("hang", 0, 8)))
    for status in Exit.STOPPED, Exit.FINISHED:
        with harness.Job(command, run.path, pass_fds=[stdout, stderr]) as job:
            job.wait_for("inject")
            with run.events_file.open("a") as log:
                log.writelines(json.dumps(row) + "\n" for row in MALFORMED)
            if status == Exit.STOPPED:
                job.process.terminate()
                job.wait_for("leaving")
            job.signal_worker(1)
            assert job.wait() == status
    for descriptor in unread, stdout, stderr:
        os.close(descriptor)
    assert harness.first_difference(reference, run.path) is None


def test_closed_streams_and_logs_that_are_no_files_change_nothing(start, reference, tmp_path):
    run = RunDir(tmp_path / "run")
    run.path.mkdir()
    closing = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "-"]
    with start("launch.nproc=1", inject(("hang", 0, 5)), command=[*closing, *TRAIN]) as job:
        job.wait_for("inject")
        run.metrics_file.unlink()
        run.metrics_file.symlink_to(os.devnull)  # which cannot be synced
        job.signal_worker(0)
        assert job.wait() == 0
    assert field(run, "finish", "digest") == field(RunDir(reference), "finish", "digest")

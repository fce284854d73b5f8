"""A fork server that freezes or dies, and a TMPDIR that is long or is wiped."""

import contextlib
import ctypes
import os
import shutil
import signal

import psutil
import pytest
from support import UNCHECKED, field, inject

from ft import Exit, harness
from ft.base.errors import Stopped
from ft.launcher.local import child, fork_server

PTRACE_ATTACH = 16


@contextlib.contextmanager
def frozen_for_good(process):
    """Stop a process as a debugger does, so that SIGCONT cannot wake it."""
    if ctypes.CDLL(None).ptrace(PTRACE_ATTACH, process.pid, None, None):
        pytest.skip("needs the right to ptrace")
    os.waitpid(process.pid, 0)
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        os.waitpid(process.pid, 0)


def new_servers(job):
    found = []
    for process in psutil.Process(job.process.pid).children():
        with contextlib.suppress(psutil.Error):
            if "multiprocessing.forkserver" in " ".join(process.cmdline()):
                found.append(process)
    return found


@pytest.mark.job
def test_a_run_outlives_its_tmpdir_and_its_fork_servers(start, run, reference, tmp_path):
    tmpdir = tmp_path / ("long" * 30)
    tmpdir.mkdir()
    holds = inject(*[("hang", 0, step) for step in (3, 5, 7, 9)])
    with start(holds, UNCHECKED, env=os.environ | {"TMPDIR": str(tmpdir)}) as job:
        job.wait_for("inject")
        server = job.worker(0).parent()
        shutil.rmtree(tmpdir)
        job.signal_worker(1)

        job.wait_for("inject", 2)
        server.suspend()
        job.signal_worker(1)

        job.wait_for("inject", 3)
        assert job.worker(0).parent() == server, "it has the code that the run was launched with"
        worker = job.worker(1)
        server.kill()
        worker.kill()
        job.wait_until(lambda: new_servers(job), "a new fork server")
        new_servers(job)[0].kill()  # the launcher is waiting for it to start a worker

        job.wait_for("inject", 4)
        with frozen_for_good(job.worker(0).parent()):
            job.signal_worker(1)
            job.process.send_signal(signal.SIGTERM)
            job.wait_until(lambda: job.process.poll() is not None, "the launcher's exit")
        assert job.wait() == Exit.STOPPED, job.output()
        assert "Traceback" not in job.output()
    assert field(job.run, "failure", "rank") == [1, 1, 1, 1]
    assert field(job.run, "failure", "cause")[:2] == ["was killed by SIGKILL"] * 2
    assert field(job.run, "stop") in ([7], [8])

    run(holds, "launch.nproc=1")
    assert harness.first_difference(reference, job.run.path) is None


def test_a_server_that_never_works_ends_the_launch_with_its_cause(monkeypatch, tmp_path):
    def cannot_fork():
        raise BlockingIOError(11, "Resource temporarily unavailable")

    monkeypatch.setattr(fork_server, "ensure_running", cannot_fork)
    monkeypatch.setattr(fork_server, "kill", lambda: None)
    with pytest.raises(Stopped, match=r"cannot start a process.*temporarily unavailable"):
        child.Child(print, [], tmp_path / "log")

"""Real launchers on a shared folder whose locks are local to each node, and what they ask of it."""

import contextlib
import os
import shutil
import subprocess
import time

import pytest
from node_jobs import RUNNING, stop, training_on
from support import field, inject

from bench.folder_calls import calls_per_second
from ft.launcher.cluster import network
from ft.records import polling

pytestmark = pytest.mark.job


@pytest.fixture
def mount(tmp_path):
    """Mounts `tmp_path` once more, for one node. A lock on one FUSE mount is not seen on others."""
    if os.geteuid() or not shutil.which("bindfs"):
        pytest.skip("needs root and bindfs, to make a file system with local locks")
    with contextlib.ExitStack() as stack:

        def mount(name):
            (point := tmp_path / f"mount-{name}").mkdir()
            no_cache = "attr_timeout=0,entry_timeout=0"
            subprocess.run(["bindfs", "-o", no_cache, tmp_path / "run", point], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", point])
            return f"run.dir={point}"

        (tmp_path / "run").mkdir()
        yield mount


def test_nodes_that_cannot_see_each_others_locks_form_one_group(
    mount, nodes, run, ends_as_if_undisturbed
):
    settings = [*RUNNING, "launch.nnodes=1:2", "launch.last_call=500"]
    settings += ["wandb.mode=offline", "wandb.timeout=500"]
    a, b = (nodes(name, *settings, mount(name))[0] for name in "ab")
    training_on(a, "ab")
    assert "is already running (process" in run(*RUNNING, status=2).output
    stop(a, b)
    assert len(a.events("launch")) == 1
    assert len(list(a.run.path.glob("wandb/offline-run-*"))) == 1
    assert field(a.run, "failure", "cause") == []
    ends_as_if_undisturbed(a.run)


@pytest.mark.skipif(os.geteuid() or not shutil.which("strace"), reason="needs root and strace")
def test_quiet_launchers_make_few_calls_on_the_folder(nodes):
    """A slow machine makes fewer calls in a second, and never more."""
    server = network.serve_store("127.0.0.1")
    jobs = []
    for name, endpoint in ("folder", "null"), ("tcp", f"127.0.0.1:{server.port}"):
        settings = ["launch.nnodes=1:2", "launch.last_call=0.1", f"launch.endpoint={endpoint}"]
        # With room for a second node, the first has the most to look for. Its rank is held still.
        jobs += nodes("a", *settings, inject(("hang", 0, 2)), name=name)
    for job in jobs:
        job.wait_for("inject")
    # This one waits outside, because the rank that is held cannot make way for a new group.
    jobs += nodes("b", "launch.nnodes=1:2", "launch.last_call=0.1", name="folder")
    jobs[-1].wait_for("waiting")
    time.sleep(polling.SETTLE_S + 1)

    member, member_with_endpoint, waiting = calls_per_second(jobs, 10)
    assert 0 < member < 10
    assert 0 < waiting < 10
    assert 0 < member_with_endpoint < 2

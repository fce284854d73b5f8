"""Real launchers on a shared folder whose locks are local to each node."""

import contextlib
import os
import shutil
import subprocess

import pytest
from node_jobs import RUNNING, stop, training_on
from support import field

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

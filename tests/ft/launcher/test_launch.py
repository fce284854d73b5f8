"""`ft.launch` and `fork_now`, as a user's own script calls them."""

import subprocess
import sys

import pytest
import torch

from ft import harness
from ft.parallel import device

SCRIPT = """
import sys
from pathlib import Path

import ft

with open("imports", "a") as file:
    print(__name__, file=file)


def work():
    group = ft.Group.join("cpu")
    Path(f"rank-{group.rank}").write_text(str(group.gather(group.rank)))
    group.gather(None)
    return ft.Exit.FINISHED


if __name__ == "__main__":
    ft.launcher.fork_now()
    run = ft.RunDir("run")
    config = ft.LaunchConfig(nnodes="2", addr="127.0.0.1", node=sys.argv[1])
    with run.lock(shared=True):
        sys.exit(ft.launch(config, 1, run, work))
"""


@pytest.mark.job
def test_a_script_runs_on_two_launchers_and_no_worker_reads_it_again(tmp_path):
    (tmp_path / "loop.py").write_text(SCRIPT)

    def start(name):
        return harness.Job([sys.executable, "./loop.py", name], tmp_path / "run", cwd=tmp_path)

    with start("a") as a, start("b") as b:
        assert a.wait() == 0, a.output()
        assert b.wait() == 0, b.output()
    assert [(tmp_path / f"rank-{rank}").read_text() for rank in (0, 1)] == ["[0, 1]", "[0, 1]"]
    assert (tmp_path / "imports").read_text().split() == ["__main__", "__main__"]


PROGRESS_BAR_SCRIPT = """
import sys

from tqdm import tqdm

import ft


def work():
    tqdm(disable=True)  # as torch.compile does
    return ft.Exit.FINISHED


if __name__ == "__main__":
    ft.launcher.fork_now()
    run = ft.RunDir("run")
    with run.lock():
        sys.exit(ft.launch(ft.LaunchConfig(), 1, run, work))
"""


@pytest.mark.job
def test_a_progress_bar_in_a_worker_leaks_no_semaphore(tmp_path):
    (tmp_path / "loop.py").write_text(PROGRESS_BAR_SCRIPT)
    # This also waits for multiprocessing's resource tracker, which shares the pipes.
    done = subprocess.run([sys.executable, "loop.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "leaked" not in done.stderr


def test_the_probe_for_cuda_which_stands_on_a_private_call_of_torch():
    assert isinstance(torch.cuda._is_in_bad_fork(), bool)
    assert torch.backends.cuda.is_built() or not device.breaks_forked_children()

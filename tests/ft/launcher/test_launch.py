"""`ft.launch` and `fork_now`, as a user's own script calls them."""

import subprocess
import sys

import pytest
import torch

from ft.parallel import device

SCRIPT = """
import sys
from pathlib import Path

import ft

with open("imports", "a") as file:
    print(__name__, file=file)


def train(session):
    group = session.group
    Path(f"rank-{group.rank}").write_text(str(group.gather(group.rank)))
    group.gather(None)
    raise ft.Fatal("both have met")


if __name__ == "__main__":
    config = ft.LaunchConfig(nproc=1, nnodes="2", addr="127.0.0.1", node=sys.argv[1])
    sys.exit(ft.run(train, "run", launch=config, wandb=ft.WandbConfig(mode="disabled")))
"""


@pytest.mark.job
def test_a_script_runs_on_two_launchers_and_no_worker_reads_it_again(cold_job, tmp_path):
    (tmp_path / "loop.py").write_text(SCRIPT)

    def start(name):
        return cold_job([sys.executable, "./loop.py", name], tmp_path / "run", cwd=tmp_path)

    with start("a") as a, start("b") as b:
        for job in a, b:
            assert job.wait() == 1
            assert "both have met" in job.output()
    assert [(tmp_path / f"rank-{rank}").read_text() for rank in (0, 1)] == ["[0, 1]", "[0, 1]"]
    assert (tmp_path / "imports").read_text().split() == ["__main__", "__main__"]


PROGRESS_BAR_SCRIPT = """
import sys

from tqdm import tqdm

import ft


def train(session):
    tqdm(disable=True)  # as torch.compile does
    raise ft.Fatal("it has made a bar")


if __name__ == "__main__":
    sys.exit(ft.run(train, "run", wandb=ft.WandbConfig(mode="disabled")))
"""


@pytest.mark.job
def test_a_progress_bar_in_a_worker_leaks_no_semaphore(tmp_path):
    (tmp_path / "loop.py").write_text(PROGRESS_BAR_SCRIPT)
    # This also waits for multiprocessing's resource tracker, which shares the pipes.
    done = subprocess.run([sys.executable, "loop.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "it has made a bar" in done.stderr
    assert "leaked" not in done.stderr


def test_the_probe_for_cuda_which_stands_on_a_private_call_of_torch():
    assert isinstance(torch.cuda._is_in_bad_fork(), bool)
    assert torch.backends.cuda.is_built() or not device.breaks_forked_children()

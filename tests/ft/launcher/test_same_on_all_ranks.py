"""Ranks that have different code, or different run folders, must not train together."""

import shutil
import sys

import pytest
from support import ROOT, TORCHRUN, private_namespace

from ft import harness

pytestmark = pytest.mark.job


def test_a_node_with_other_code_is_refused_and_the_job_goes_on(nodes, reference, tmp_path):
    (copy := tmp_path / "copy").mkdir()
    for package in "configs", "data", "ft", "ftgpt", "gpt":
        shutil.copytree(ROOT / package, copy / package)
    shutil.copy(ROOT / "train.py", copy)
    with (copy / "gpt/loss.py").open("a") as file:
        file.write("# an edit\n")

    (first,) = nodes("a", "launch.nnodes=2")
    first.wait_for("launch")
    (other,) = nodes("b", "launch.nnodes=2", command=[sys.executable, str(copy / "train.py")])
    assert other.wait() == 2
    assert "the code of gpt/loss.py is" in other.output()
    nodes("c", "launch.nnodes=2")
    assert first.wait() == 0, first.output()
    assert harness.first_difference(reference, first.run.path) is None


def test_ranks_of_torchrun_that_stamp_their_own_folders_are_refused(small, tmp_path):
    command = [*private_namespace("--net", "ip link set lo up"), *TORCHRUN]
    command.insert(-1, "--max-restarts=0")
    folder = f"run.dir={tmp_path}/${{now:%H-%M-%S-%f}}"
    with harness.Job([*command, *small, folder], tmp_path) as job:
        assert job.wait() != 0
        assert "error: run.dir is" in job.output()

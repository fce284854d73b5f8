"""Hydra's `--multirun`."""

import pytest
from support import field, inject

from ft import RunDir, harness

pytestmark = pytest.mark.job


def test_each_point_of_a_sweep_is_a_run_that_resumes(run, reference, tmp_path):
    sweep = [
        "seed=0,1",
        "launch.nproc=1",
        "launch.max_restarts=0",
        inject(("kill", 0, 5, "update")),
    ]
    sweep += [f"hydra.sweep.dir={tmp_path}", "--multirun"]
    run(*sweep, status=1)
    run(*sweep)
    first, second = (RunDir(tmp_path / "run" / f"seed={seed}") for seed in (0, 1))
    assert field(first, "restore") == field(second, "restore") == [3]
    assert harness.first_difference(reference, first.path) is None
    assert harness.first_difference(reference, second.path).startswith("step 1: loss")

"""HSDP: several replicas, each of which is sharded."""

import pytest
from support import UNITS, field, inject

from ft import RunDir, harness

pytestmark = pytest.mark.job

HSDP = ["parallel.reduce=native", "parallel.replicas=2", "launch.nproc=4", UNITS]


def test_hsdp_resumes_exactly_and_its_checkpoints_fit_any_layout(run, reference):
    calm = run(*HSDP, name="calm").run
    for step, row in RunDir(reference).steps().items():
        for key in "loss", "grad_norm":
            assert calm.steps()[step][key] == pytest.approx(row[key], rel=1e-4)

    faults = inject(("kill", 3, 5, "backward"), ("nan", 2, 8))
    hurt = run(*HSDP, faults).run
    assert field(hurt, "restore", "source")[0] == "memory"
    assert field(hurt, "corruption") == [8]
    assert harness.first_difference(calm.path, hurt.path) is None

    before = harness.final_state(calm.path)
    for steps, layout in (13, ["launch.nproc=3", "parallel.replicas=1"]), (14, HSDP):
        run(*layout, f"train.steps={steps}", "optim.lr=0")
        after = harness.final_state(hurt.path)
        assert all(after[name].equal(before[name]) for name in before if name.startswith("model."))


def test_under_hsdp_a_hung_rank_is_named(run):
    hang = ["watchdog.timeout=auto", "train.steps=6", inject(("hang", 3, 5, "backward"))]
    assert field(run(*HSDP, *hang).run, "hang", "rank") == [3]

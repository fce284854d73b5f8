"""The commands know which steps have passed an audit."""

import json

import pytest
from support import DISK_ONLY, inject

pytestmark = pytest.mark.job
SETTINGS = [*DISK_ONLY, "launch.nproc=1", "launch.max_restarts=0", "checkpoint.every=2"]


def test_a_crashed_run_gives_its_newest_audited_step(run, ftgpt, tmp_path):
    crashed = run(*SETTINGS, "audit.every=5", inject(("kill", 0, 9)), status=1).run.path
    chosen = "step 4 is the newest checkpoint that has passed an audit"
    for command, *rest in ("export", tmp_path / "out"), ("branch", tmp_path / "b"), ("eval",):
        assert chosen in ftgpt(command, crashed, *rest)
    named = ftgpt("eval", crashed, "--step", 8)
    assert "step 8: loss" in named
    assert "warning: step 8 has not passed an audit" in named

    rows = [line.split(maxsplit=3) for line in ftgpt("checkpoints", crashed).splitlines()[2:]]
    assert [row[0] for row in rows if row[3] == "ok, not audited yet"] == ["6", "8"]
    assert json.loads(ftgpt("status", crashed, "--json"))["audited_step"] == 4

    run(*SETTINGS, "audit.every=5")
    assert ftgpt("eval", crashed).startswith("step 12: loss")
    assert "audit" not in ftgpt("eval", crashed) + ftgpt("checkpoints", crashed).partition("\n")[2]
    assert "up to step 12" in ftgpt("status", crashed)


@pytest.mark.parametrize("every", [100, 0])
def test_with_no_audited_step_it_gives_its_newest(run, ftgpt, every):
    crashed = run(*SETTINGS, f"audit.every={every}", inject(("kill", 0, 5)), status=1).run.path
    output = ftgpt("eval", crashed)
    assert output.startswith("step 4: loss")
    assert ("has not passed an audit" in output) == bool(every)

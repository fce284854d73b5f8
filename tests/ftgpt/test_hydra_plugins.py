"""Hydra's launcher and sweeper plugins are refused, since they would train nothing."""

import pytest


@pytest.mark.parametrize("kind", ["launcher", "sweeper"])
@pytest.mark.parametrize("sweep", ["--multirun", "hydra.mode=MULTIRUN"])
def test_a_plugin_is_refused_by_name(ftgpt, tmp_path, kind, sweep):
    group = tmp_path / "hydra" / kind
    group.mkdir(parents=True)
    (group / "other.yaml").write_text("_target_: hydra_plugins.other.Plugin\n")
    overrides = [f"hydra/{kind}=other", f"run.dir={tmp_path / 'run'}", sweep]
    output = ftgpt("train", "--config-dir", tmp_path, *overrides, status=2)
    assert f"Hydra's {kind} hydra_plugins.other.Plugin" in output

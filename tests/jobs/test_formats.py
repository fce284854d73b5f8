"""What users have stored must open in every later version. Never regenerate these fixtures."""

import shutil

from support import ROOT, call_train, field

import ft
from configs import keys
from ft import harness
from ft.checkpoint.storage import Storage

DIGEST = "42725804bceadbc2f84b195fc37d3ffcb58ea453e20b683b3c46c0306c1da5de"


def test_a_run_a_checkpoint_and_a_corpus_of_format_1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format1", tmp_path / "copy"))
    run = ft.RunDir("run")
    fixed = keys.stored_values(run.first_config(), keys.Kind.FIXED)
    command = [f"{key}={value}" for key, value in fixed.items() if value is not None]
    command += ["run.dir=run", "data=tokens", "data.path=corpus", "train.device=cpu"]
    command += ["eval.every=0", "eval.sample_tokens=0", "wandb.mode=disabled"]
    command += ["launch.nproc=3", f"checkpoint.memory_dir={tmp_path}"]
    assert call_train([*command, "train.steps=2"]) == 0
    assert field(run, "finish", "digest")[-1] == Storage.last_used_by(run).digest(2) == DIGEST
    stored = harness.final_state(run.path)

    # With no learning rate the weights must come through as they are, on any processor.
    assert call_train([*command, "train.steps=3", "optim.lr=0"]) == 0
    resumed = harness.final_state(run.path)
    assert all(resumed[name].equal(stored[name]) for name in stored if name.startswith("model."))
    assert resumed["optim.state.wte.weight.step"] == 3
    assert run.steps()[3]["tokens"] == 3 * 16 * 4

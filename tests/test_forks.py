"""What a fork does: its own model, state and loop, and edits in the middle of a run."""

import collections
import importlib
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from support import ROOT, field, inject, on_ranks, resume

import ft
from ft import harness
from ft.checkpoint.format.state import State
from ft.entry.own_loop import OVERRIDES

pytestmark = pytest.mark.job


def copy_of_the_repository(folder):
    ignored = shutil.ignore_patterns(".*", "runs", "tests", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, folder, ignore=ignored)


def follow_recipes(page, folder, *titles):
    """Write each code block that begins with `# FILE` to that file, or apply it if it is a diff.

    With `titles`, only the sections whose headings begin with one of them are followed.
    """
    manual = (ROOT / "docs" / page).read_text()
    if titles:
        sections = [text for text in manual.split("\n## ") if text.startswith(titles)]
        assert len(sections) == len(titles)
        manual = "\n".join(sections)
    blocks = re.findall(r"```(\w+)\n# (\S+\.(?:py|yaml))\n(.*?)```", manual, re.DOTALL)
    for language, name, text in blocks:
        file = folder / name
        file.write_text(patched(file.read_text(), text) if language == "diff" else text)


def patched(source, diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before = "".join(line[1:] for line in lines if not line.startswith("+"))
        after = "".join(line[1:] for line in lines if not line.startswith("-"))
        assert source.count(before) == 1, hunk
        source = source.replace(before, after)
    return source


def test_the_manuals_ema_its_key_and_the_mixture_of_experts_survive_a_kill(start, tmp_path):
    """They share their jobs, as a fork's own config needs a launcher with its own imports."""
    fork = copy_of_the_repository(tmp_path / "fork")
    follow_recipes("forking.md", fork, "Add state", "Add a config key", "Add a mixture of experts")
    # With so many experts, some get no token.
    settings = ["model=moe", "model.n_embd=20", "model.n_expert=16", "model.document_mask=true"]

    def train(*overrides, name):
        command = [sys.executable, fork / "train.py"]
        with start(*settings, "train.ema_decay=0.5", *overrides, command=command, name=name) as job:
            assert job.wait() == 0, job.output()
        return job.run

    # The hurt run evaluates more often, so this also checks that the swap leaves no trace.
    calm = train("launch.nproc=1", "eval.every=12", name="calm")
    hurt = train(inject(("kill", 1, 8)), name="hurt")
    assert hurt.events("restore")
    assert not hurt.events("warning")
    assert harness.first_difference(calm.path, hurt.path) is None
    last = hurt.steps()[12]
    assert last["ema_val_loss"] != last["val_loss"]
    assert sum(last[f"load/0/{expert}"] for expert in range(16)) == pytest.approx(1)
    assert 0.5 < last["balance_loss"] < 16
    state = harness.final_state(hurt.path)
    assert not torch.equal(state["ema.norm.weight"], state["model.norm.weight"])
    assert state["optim.state.layers.0.mlp.router.weight.exp_avg"].any()

    train("launch.nproc=1", "train.steps=13", "train.ema_decay=0.9", name="hurt")
    assert hurt.events("decision")[-1]["settings"]["train.ema_decay"] == 0.9

    export = [sys.executable, "-m", "ftgpt", "export", hurt.path, tmp_path / "out"]
    refused = subprocess.run(export, cwd=fork, capture_output=True, text=True)
    assert refused.returncode == 2
    assert "LlamaForCausalLM has no place for model.layers.0.mlp.router" in refused.stderr


@pytest.fixture
def train_py_with(small, tmp_path, monkeypatch):
    """Follows recipes that change only train.py, and checks that the result survives a kill.

    This process is the launcher, which saves the imports. Returns the run that was hurt.
    """

    def train_py_with(*titles):
        shutil.copy(ROOT / "train.py", tmp_path)
        follow_recipes("forking.md", tmp_path, *titles)
        (tmp_path / "train.py").rename(tmp_path / "forked_train.py")
        monkeypatch.syspath_prepend(tmp_path)
        fork = importlib.import_module("forked_train")
        calm, hurt = tmp_path / "calm", tmp_path / "hurt"
        for folder, setting in (calm, "launch.nproc=1"), (hurt, inject(("kill", 1, 8))):
            monkeypatch.setattr(sys, "argv", ["train.py", *small, f"run.dir={folder}", setting])
            assert fork.main() == 0
        assert ft.RunDir(hurt).events("restore")
        assert harness.first_difference(calm, hurt) is None
        return ft.RunDir(hurt)

    yield train_py_with
    sys.modules.pop("forked_train", None)


def test_the_manuals_optimizer_survives_a_kill(train_py_with):
    run = train_py_with("Use another optimizer")
    assert not run.events("warning")
    assert run.steps()[12]["loss"] < run.steps()[1]["loss"]
    assert "optim.state.wte.weight.mu_product" in harness.final_state(run.path)


def test_the_manuals_masked_targets_survive_a_kill(train_py_with):
    run = train_py_with("Mask some targets")
    assert not run.events("spike")
    counts = {row["counted_tokens"] for row in run.steps().values()}
    assert len(counts) > 1 and max(counts) < 10 * 13


def test_the_manuals_own_loop_with_all_its_additions_survives_a_kill(tmp_path):
    follow_recipes("own-loop.md", tmp_path)

    def start_loop(name, overrides):
        overrides |= {"wandb.mode": "disabled", "checkpoint.memory_dir": str(tmp_path / "ram")}
        env = os.environ | {OVERRIDES: json.dumps(overrides), "PYTHONPATH": str(ROOT)}
        command = [sys.executable, tmp_path / "my_loop.py", tmp_path / name]
        return harness.Job(command, tmp_path / name, env=env)

    kill = {"inject": [{"kind": "kill", "step": 70, "rank": 1}], "checkpoint.memory_every": 1}
    with (
        start_loop("calm", {"launch.nproc": 1}) as calm,
        start_loop("hurt", {"launch.nproc": 3, **kill}) as hurt,
    ):
        for job in calm, hurt:
            assert job.wait() == 0, job.output()
    assert hurt.run.events("restore")
    assert not hurt.run.events("warning")
    assert harness.first_difference(calm.run.path, hurt.run.path) is None
    assert "ema.layers.0.weight" in harness.final_state(hurt.run.path)
    steps = hurt.run.steps()
    assert steps[100]["val_loss"] < steps[1]["loss"] / 2
    assert steps[100]["input/0"] > 1 and steps[100]["counted_tokens"] < 5 * 16


def test_the_manuals_model_in_an_installed_fork_that_is_edited_as_it_runs(start, tmp_path):
    """One job for all of this, as each pays for its imports."""
    fork, site = copy_of_the_repository(tmp_path / "fork"), tmp_path / "site"
    follow_recipes("forking.md", fork, "Add a model")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-index", "--no-compile", "--target", site, fork], check=True)
    assert (site / "ft/report/templates/report.html").exists()

    for decoy in "train.py", "data/__init__.py", "configs/__init__.py":
        (tmp_path / decoy).parent.mkdir(exist_ok=True)
        (tmp_path / decoy).write_text("raise SystemExit('the wrong module')")
    settings = ["model=bag", "launch.nproc=2", inject(("hang", 0, 5, "update"))]
    where = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    script, original = site / "train.py", (site / "train.py").read_text()
    with start(*settings, command=[sys.executable, script], **where) as job:
        job.wait_for("inject")
        script.write_text("half of an edit")
        job.signal_worker(0)
        assert job.wait() == 0, job.output()
    assert field(job.run, "restore") == [3]
    assert not job.run.events("code_changed")

    script.write_text(original + "# an edit\n")
    with start(*settings, "train.steps=13", command=[site / "bin/ftgpt", "train"], **where) as job:
        assert job.wait() == 0, job.output()
        assert "the code has changed (train.py)" in job.output()


class Tally:
    def __init__(self):
        self.seen, self.total = {}, torch.zeros(2)

    def state_dict(self):
        return {"seen": self.seen, "total": self.total}

    def load_state_dict(self, state):
        self.seen, self.total = state["seen"], state["total"]


def tally_one_step(group, folder):
    config = ft.CheckpointConfig(memory_every=0)
    found, checkpoints = resume(group, folder, config, {"tally": (tally := Tally())})
    tally.seen[f"step {found.step + 1}"] = [0.1, None]
    tally.total = tally.total + 1
    checkpoints.finish(found.step + 1)
    return tally.seen, tally.total.tolist()


def test_a_forks_own_state_reaches_every_rank(tmp_path):
    on_ranks(1, tally_one_step, tmp_path)
    seen = {"step 1": [0.1, None], "step 2": [0.1, None]}
    assert on_ranks(2, tally_one_step, tmp_path) == [[seen, [2, 2]]] * 2


@pytest.mark.parametrize("value", [b"bytes", [range(3)], collections.deque()])
def test_state_that_would_come_back_as_something_else_is_refused(value):
    (tally := Tally()).seen = value
    with pytest.raises(ft.InputError, match=r"cannot save tally\.seen"):
        State({"tally": tally}).frozen_values()

"""`ftgpt chaos -- COMMAND`: a trial of a user's own loop."""

import re
import shlex
import sys

import psutil
import pytest
import warm_server
from support import ROOT, TRAIN

import ft
from ft.chaos import own_loop
from ft.chaos.settings import TrialSettings

EXAMPLE = [sys.executable, ROOT / "examples/regression.py"]
UNSAVED = [sys.executable, ROOT / "tests/ft/chaos/unsaved_loop.py"]
PYTHON = [sys.executable, "-c"]


@pytest.fixture
def trial(ftgpt, tmp_path, monkeypatch):
    """Runs a trial and returns its output. It checks that no process or snapshot is left."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def trial(*arguments, status=0):
        output = ftgpt("chaos", f"checkpoint.memory_dir={tmp_path}/ram", *arguments, status=status)
        for process in psutil.process_iter(["cmdline"]):
            assert str(tmp_path) not in " ".join(process.info["cmdline"] or [])
        assert not warm_server.survivors()
        assert not list(tmp_path.glob("ram/*"))
        return output

    return trial


@pytest.mark.job
def test_a_correct_loop_passes(trial, tmp_path):
    folder = "my $trials; *"  # a shell would take this apart
    flags = ["--faults=3", "--kinds=nan,kill-launcher,kill-update", f"run.dir={folder}"]
    command = [*map(str, EXAMPLE), "{run}", "--steps", "24"]
    output = trial(*flags, "--", *command)
    assert "PASSED: after 3 faults" in output
    assert "all 24 steps" in output
    assert "never restored" not in output
    hurt = ft.RunDir(tmp_path / folder / "seed-0/hurt")
    assert {row["world_size"] for row in hurt.events("start")} == {1, 2}
    repeat = shlex.split(output.rpartition("To repeat this schedule: ")[2])
    assert repeat[repeat.index("--") + 1 :] == command


@pytest.mark.job
def test_a_loop_with_unsaved_state_fails(trial, tmp_path):
    wrapper = ["sh", "-c", '"$@"; exit 0', "sh"]  # which even hides the program's exit status
    output = trial(
        "launch.nnodes=1", "--seed=10", "--faults=1", "--", *wrapper, *UNSAVED, "{run}", status=1
    )
    [restore] = ft.RunDir(tmp_path / "runs/chaos/seed-10/hurt").events("restore")
    # The first step after the restore has the right loss, and then a wrong update.
    assert f"FAILED: the runs differ at step {restore['step'] + 2}: loss is " in output
    assert "pass it to session.restore" in output
    assert re.search(r"Left out, as they need bad data.*: kill-rollback, bad-batch", output)
    assert re.search(r"not a wrapper around it: kill-launcher, preempt-job", output)
    assert re.search(r"need a loop of \d+ steps: .*damaged-disk", output)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--"], "must contain {run}"),
        (["--", *EXAMPLE, "runs/mine"], "must contain {run}"),
        (["--", "no-such-program", "{run}"], "cannot find a program called 'no-such-program'"),
        (["--", "python loop.py {run}"], "No shell is used"),
        (["--", sys.executable, "-m", "torch.distributed.run", "{run}"], "leave out torchrun"),
        (["--", *PYTHON, "exit('no data')", "{run}"], "any fault was injected:\nno data"),
        (["--", *PYTHON, "pass", "{run}"], "ended with status 0, but it finished no run"),
        (
            ["watchdog.first_timeout=0.1", "--", *PYTHON, "import signal; signal.pause()", "{run}"],
            "has not called ft.run",
        ),
        (["--kinds=bad-batch", "--", *EXAMPLE, "{run}"], "bad-batch cannot happen: it needs bad"),
        (["train.steps=9", "--", *EXAMPLE, "{run}"], "cannot use 'train.steps=9' with a command"),
        (["launch.nproc=two", "--", *EXAMPLE, "{run}"], "launch.nproc must be from 1 to 256"),
        (["--", "train.stepz=3"], "did you mean train.steps"),  # overrides, and not a command
    ],
)
def test_bad_use_is_refused(trial, tmp_path, arguments, cause):
    assert cause in trial(*arguments, status=2)
    assert not list(tmp_path.glob("runs/chaos/*"))


@pytest.mark.job
def test_a_program_that_ignores_the_folder_is_refused_before_it_trains(trial, tmp_path):
    output = trial("--", *UNSAVED, "runs/mine", "{run}", status=2)
    assert "ft.run was given the folder runs/mine" in output
    assert not (tmp_path / "runs/mine").exists()


@pytest.mark.job
def test_a_program_that_ignores_the_overrides_is_refused(trial, small):
    output = trial("--", *TRAIN, *small, "run.dir={run}", status=2)
    assert "has ignored the trial's settings" in output


@pytest.mark.job
def test_a_loop_that_is_too_short_is_refused(trial):
    output = trial("--faults=5", "--", *UNSAVED, "{run}", status=2)
    assert "a loop of 12 steps is too short for --faults=5" in output


@pytest.mark.parametrize("kinds", [[], ["lose-node"], ["full-disk", "nan"]])
def test_the_advised_length_is_enough(kinds):
    settings = TrialSettings(1, 3, 1, 1, 4, keep=3, spike_guard=True, own_loop=True)
    with pytest.raises(ft.InputError, match="too short") as refusal:
        own_loop._draw(settings, 0, 9, 20, kinds)
    steps = int(re.findall(r"Give it (\d+) steps", str(refusal.value))[0])
    assert len(own_loop._draw(settings, 0, 9, steps, kinds).faults) == 9

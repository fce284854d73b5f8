"""`ftgpt chaos` passes a correct trainer, and fails a trainer that has a bug."""

import itertools
import re
import shlex
import sys
from types import SimpleNamespace

import pytest
import warm_server
from support import ROOT, UNITS

import ft
from ft.chaos import faults, local_cluster, settings
from ft.records import events, jsonl
from ft.report.ledger import Ledger, Use
from ftgpt import chaos_plan

pytestmark = pytest.mark.job


@pytest.fixture
def trial(ftgpt, small, tmp_path):
    """Runs a trial and returns its output. It checks that no process or snapshot is left."""
    prefixes = ("model.", "data", "parallel.", "train.device")
    kept = [override for override in small if override.startswith(prefixes)]
    places = [f"run.dir={tmp_path}/trials", f"checkpoint.memory_dir={tmp_path}/ram"]

    def trial(*arguments, status=0):
        output = ftgpt("chaos", *kept, *places, *arguments, status=status)
        assert not warm_server.survivors()
        assert not list(tmp_path.glob("ram/*"))
        for log in tmp_path.glob("trials/*/hurt/events.jsonl"):
            assert [row for row in jsonl.read(log) if not events.is_usable(row)] == []
        return output

    return trial


@pytest.fixture
def sabotage(monkeypatch):
    """Makes trials run the trainer with one of the bugs in sabotage.py."""

    def sabotage(bug):
        monkeypatch.setenv("SABOTAGE", bug)
        script = ROOT / "tests/ft/chaos/sabotage.py"
        monkeypatch.setattr(chaos_plan, "TRAIN", [sys.executable, str(script)])

    return sabotage


def rows(output):
    """The rows of the trial's table, by the kind of fault."""
    return {line.split()[1]: line for line in output.splitlines() if re.match(r" *\d+  ", line)}


def test_faults_in_ranks_nodes_and_files(trial, tmp_path):
    kinds = "kill-flush,kill-restore,kill-rollback,bitflip,damaged-peer,missing-disk,lose-node,sdc"
    output = trial(UNITS, "--seed", 52, "--faults", 8, "--kinds", kinds)
    assert "PASSED: after 8 faults" in output
    assert rows(output).keys() == {*kinds.split(",")}
    assert "more failures than it explains" not in output
    assert " disk " in rows(output)["kill-rollback"]
    assert " disk " in rows(output)["missing-disk"]
    assert " peer " in rows(output)["lose-node"]
    repeat = shlex.split(output.rpartition("To repeat this schedule: ")[2])
    assert repeat[:5] == ["ftgpt", "chaos", "--seed=52", "--faults=8", f"--kinds={kinds}"]

    ledger = Ledger.of(ft.RunDir(tmp_path / "trials/seed-52/hurt"))
    assert all(ledger.seconds[use] > 0 for use in Use)
    assert sum(ledger.seconds.values()) == pytest.approx(ledger.wall_s)


def test_faults_of_the_launcher_and_overlapping_faults(trial, monkeypatch):
    monkeypatch.setattr(settings, "MAX_NODES", 2)
    kinds = "out-of-memory,frozen-server,frozen-launcher,outage,overlap-outage,overlap-node"
    output = trial("--seed", 8, "--faults", 6, "--kinds", kinds)
    assert "PASSED: after 6 faults" in output
    assert rows(output).keys() == {*kinds.split(",")}


def test_an_audit_from_before_an_sdc_fault_does_not_end_the_wait_for_it(trial, tmp_path):
    output = trial("--seed", 1, "--faults", 2, "--kinds", "sdc", "audit.every=6")
    hurt = ft.RunDir(tmp_path / "trials/seed-1/hurt")
    assert hurt.events("inject")[-1]["step"] == 14  # just after the clean audit of step 12
    assert " - " not in rows(output)["sdc"], "it must be noticed and undone before the next fault"


@pytest.mark.parametrize("kind", ["kill-backward", "preempt-job"])
def test_a_kill_or_a_stop_comes_between_an_sdc_and_its_audit(trial, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(settings, "MAX_NODES", 1)
    output = trial("--seed", 2, "--faults", 2, "--kinds", f"sdc,{kind}")
    assert list(rows(output)) == ["sdc", kind]
    (found,) = ft.RunDir(tmp_path / "trials/seed-2/hurt").events("corruption")
    assert found["step"] < 10  # before the first regular audit


def test_a_per_rank_run_is_compared_with_its_replay(trial, tmp_path):
    output = trial("elastic.batch=per_rank", "--faults", 1, "--kinds", "preempt-node")
    assert "against its replay" in output
    assert "and so did the final state" in (tmp_path / "trials/seed-0/replay.log").read_text()


def test_a_replay_can_fail_too(trial, sabotage, monkeypatch):
    sabotage("optimizer_state")
    monkeypatch.setattr(settings, "MAX_NODES", 1)
    unchecked = ["elastic.batch=per_rank", "audit.every=0"]  # or the run itself would notice
    output = trial(*unchecked, "--faults", 1, "--kinds", "kill-backward", status=1)
    assert re.search(r"FAILED: step \d+ differs: loss", output)


def test_a_job_that_logs_is_not_stuck_however_long_it_takes(tmp_path, monkeypatch):
    """With the fake clock, each reading takes a second, and each sleep logs a row."""
    run = ft.RunDir(tmp_path)
    clock = itertools.count()
    ticking = SimpleNamespace(monotonic=clock.__next__, sleep=lambda _: run.log_metrics(step=1))
    monkeypatch.setattr(local_cluster, "time", ticking)
    one_node = settings.TrialSettings(1, 1, 1, 1, 4, keep=3, spike_guard=True, stuck_after_s=5)
    cluster = local_cluster.LocalCluster(None, run, tmp_path, one_node)
    cluster.wait(lambda: next(clock) > 100, "the end")
    ticking.sleep = lambda _: None
    with pytest.raises(ft.Fatal, match="stuck"):
        cluster.wait(lambda: False, "the end")


def test_a_fault_that_does_not_fire_fails_the_run(trial, monkeypatch):
    dud = faults.Kind(lambda cluster, rng: faults.fail_rank("kill", "triage", cluster, rng))
    monkeypatch.setitem(faults.KINDS, "dud", dud)
    monkeypatch.setattr(settings, "MAX_NODES", 1)
    output = trial("elastic.batch=per_rank", "--faults", 1, "--kinds", "dud", status=1)
    assert "FAILED: dud at step 4: the fault did not fire" in output


@pytest.mark.parametrize(
    ("bug", "nodes", "steps_after_restore", "metric"),
    [
        ("optimizer_state", 1, 2, "loss"),  # the first step's loss comes before its update
        ("data_position", 1, 1, "loss"),
        ("schedule_position", 1, 1, "lr"),
        ("random_seeding", 1, 1, "loss"),
        ("ordered_reduction", 2, None, "grad_norm"),  # differs from step 1, with no restore
        ("moving_average", 1, 1, "ema"),
    ],
)
def test_negative_control(
    trial, sabotage, monkeypatch, tmp_path, bug, nodes, steps_after_restore, metric
):
    sabotage(bug)
    monkeypatch.setattr(settings, "MAX_NODES", nodes)
    # An audit would notice the wrong seeding first, and it is the trial that is being tested.
    output = trial("audit.every=0", "--faults", 1, "--kinds", "kill-backward", status=1)
    [restore] = ft.RunDir(tmp_path / "trials/seed-0/hurt").events("restore")
    step = restore["step"] + steps_after_restore if steps_after_restore else 1
    assert f"FAILED: the runs differ at step {step}: {metric} is " in output
    is_own_metric = metric == "ema"
    assert (f"If {metric} measures time or memory, end its name with" in output) == is_own_metric
    assert ("that state must be saved" in output) == is_own_metric

"""Real jobs in which a rank hangs, and jobs in which a rank is only slow or paused."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import (
    BLOCKING,
    ENDLESS,
    THREE,
    TORCHRUN,
    assert_resumed_from_ram,
    field,
    inject,
    private_namespace,
)

from ft import RunDir, harness

pytestmark = pytest.mark.job

AUTO = "watchdog.timeout=auto"


def test_a_sleeping_a_frozen_and_a_spinning_rank_are_each_named(run, reference):
    faults = inject(("hang", 2, 5), ("freeze", 0, 8, "backward"), ("spin", 1, 11, "update"))
    outcome = run(AUTO, THREE, faults)
    hangs = outcome.run.events("hang")
    assert [(row["rank"], row["step"], row["phase"]) for row in hangs] == [
        (2, 5, "step"),
        (0, 8, "step"),
        (1, 11, "step"),
    ]
    assert not outcome.run.events("failure")
    assert "rank 0 was frozen at step 8 (phase: step); resumed from step " in outcome.output
    assert_resumed_from_ram(outcome.run, 5, 8, 11)
    assert harness.first_difference(reference, outcome.run.path) is None

    for hang in hangs:
        folder = Path(hang["log"]).parent
        other_rank = (hang["rank"] + 1) % 3
        stacks = [(folder / f"rank-{rank}-stack.txt").read_text() for rank in range(3)]
        assert all("in train" in stack for stack in stacks)
        assert ["in _fire" in stack for stack in stacks] == [r == hang["rank"] for r in range(3)]
        recorder = json.loads((folder / f"rank-{other_rank}-flight-recorder.json").read_text())
        assert not recorder["gloo"]["entries"][-1]["retired"]


def test_a_slow_first_step_and_a_slow_save_are_no_hang(run):
    slow = "{kind: slow, rank: 1, seconds: 6, steps: 1"
    outcome = run(AUTO, BLOCKING, f"inject=[{slow}, step: 1}}, {slow}, step: 6, phase: save}}]")
    assert len(outcome.run.events("inject")) == 2
    assert len(outcome.run.events("start")) == 1
    assert outcome.run.events("limits")[-1]["seconds"]["compile"] > 20


def test_a_save_that_never_ends_is_caught(run, reference):
    disturbed = run("watchdog.timeout=8", inject(("hang", 1, 6, "save"))).run
    assert [(row["rank"], row["phase"]) for row in disturbed.events("hang")] == [(1, "save")]
    assert harness.first_difference(reference, disturbed.path) is None


def test_a_pause_of_the_whole_job_is_no_hang(start):
    with start(AUTO, *ENDLESS) as job:
        job.wait_for("checkpoint", 2, tier="disk")
        job.signal_all(signal.SIGSTOP)
        time.sleep(7)  # the fault itself: longer than the timeout
        job.signal_all(signal.SIGCONT)
        job.wait_for("checkpoint", len(job.events("checkpoint")) + 10)
    assert len(job.run.events("start")) == 1


def test_a_straggler_is_named_and_a_passing_delay_is_not(run):
    delays = "{kind: slow, rank: 1, step: 1, steps: 12}, {kind: slow, rank: 2, step: 16}"
    outcome = run(
        THREE, "train.steps=36", "eval.every=0", "checkpoint.every=0", f"inject=[{delays}]"
    )
    assert [(row["rank"], row["step"]) for row in outcome.run.events("straggler")] == [(2, 35)]
    assert "rank 2 on " in outcome.output


def test_under_torchrun_a_kill_and_a_hang_become_restarts(start, reference):
    # torchrun's own store listens on every interface, so it gets a network of its own.
    command = [*private_namespace("--net", "ip link set lo up"), *TORCHRUN]
    with start(AUTO, inject(("kill", 1, 3), ("hang", 1, 9)), command=command) as job:
        assert job.wait() == 0, job.output()
        assert "finished at step 12" in job.output()
    assert field(job.run, "start", "world_size") == [2, 2, 2]
    assert field(job.run, "hang", "rank") == [1]
    assert_resumed_from_ram(job.run, 3, 9)
    assert harness.first_difference(reference, job.run.path) is None


STALL_AS_RANK_0 = """
import sys, threading
from ft import RunDir, WatchdogConfig
from ft.watchdog.torchrun import watching_myself

run = RunDir(sys.argv[1])

def log_a_hang_of_rank_1(when):
    if when == sys.argv[2]:
        run.log_event("hang", rank=1, phase="step", step=5)

log_a_hang_of_rank_1("before")
with watching_myself(WatchdogConfig(timeout=2, first_timeout=2), run, 0, ""):
    log_a_hang_of_rank_1("during")
    threading.Event().wait()
"""


@pytest.mark.parametrize(("when", "blamed"), [("before", [1, 0]), ("during", [1])])
def test_under_torchrun_only_the_first_rank_to_report_is_blamed(tmp_path, when, blamed):
    # Its exit breaks the others' collectives, so their dumps no longer show that they waited.
    result = subprocess.run([sys.executable, "-c", STALL_AS_RANK_0, tmp_path, when])
    assert result.returncode == 1
    assert field(RunDir(tmp_path), "hang", "rank") == blamed

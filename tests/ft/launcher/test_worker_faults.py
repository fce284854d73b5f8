"""Workers that die, raise or hang, while their launcher keeps running."""

import os
import threading

import pytest
import torch.distributed as dist
from support import (
    DISK_ONLY,
    NO_REWIND,
    THREE,
    UNCHECKED,
    UNITS,
    assert_resumed_from_ram,
    field,
    inject,
)

from ft import Fatal, InputError, LaunchConfig, RunDir, WatchdogConfig, harness
from ft.launcher.agent import launch
from ft.launcher.local import worker, workers
from ft.parallel.group import Group
from ft.records import jsonl
from ft.watchdog.hang_dump import HangDump

pytestmark = pytest.mark.job


def test_each_rank_killed_in_turn(run, reference):
    faults = inject(
        ("kill", 0, 4, "forward"), ("kill", 1, 8, "backward"), ("kill", 2, 11, "update")
    )
    outcome = run(THREE, UNITS, faults)
    assert field(outcome.run, "failure", "rank") == [0, 1, 2]
    assert_resumed_from_ram(outcome.run, 4, 8, 11)
    assert field(outcome.run, "start", "generation") == [1, 2, 3, 4]
    assert harness.first_difference(reference, outcome.run.path) is None

    second_restore = field(outcome.run, "restore")[1]
    rows = jsonl.read(outcome.run.metrics_file)
    logged = [row["step"] for row in rows if row["generation"] == 3]
    assert logged == list(range(second_restore + 1, logged[-1] + 1))
    assert logged[-1] in (10, 11)  # rank 0 may log step 11 while rank 2 is being killed in it
    lines = [line for line in outcome.output.splitlines() if "SIGKILL" in line]
    assert len(lines) == 3
    last_restore = field(outcome.run, "restore")[2]
    assert lines[2].startswith(f"rank 2 was killed by SIGKILL; resumed from step {last_restore} (m")


def test_resume_before_any_checkpoint_and_around_the_end_of_warm_up(run, reference):
    outcome = run(UNCHECKED, inject(*[("kill", 1, s, "update") for s in (1, 4, 5)]))
    assert field(outcome.run, "initialise") == [0, 0]
    assert field(outcome.run, "restore") == [3, 4]
    assert harness.first_difference(reference, outcome.run.path) is None


@pytest.mark.parametrize(
    ("rank", "phase", "restored"), [(0, "save", 3), (1, "save", 3), (0, "commit", 6)]
)
def test_a_kill_in_a_save_with_one_checkpoint_kept(run, reference, rank, phase, restored):
    keep_only_one = ["checkpoint.keep=1", NO_REWIND, "audit.every=0"]
    disturbed = run(*DISK_ONLY, *keep_only_one, inject(("kill", rank, 6, phase))).run
    assert field(disturbed, "restore") == [restored]
    assert [path.name for path in disturbed.path.glob("checkpoints/*")] == ["step-00000012"]
    assert harness.first_difference(reference, disturbed.path) is None


def test_kills_in_a_restore_and_in_the_last_save(run, reference):
    faults = [("kill", 0, 5), ("kill", 1, 3, "restore"), ("kill", 1, 12, "save")]
    disturbed = run(*DISK_ONLY, inject(*faults, ("kill", 0, 12, "commit"))).run
    assert field(disturbed, "failure", "rank") == [0, 1, 1, 0]
    assert field(disturbed, "restore")[-2:] == [9, 12]
    assert len(list(disturbed.path.glob("checkpoints/step-00000012/*.safetensors"))) == 2
    assert harness.first_difference(reference, disturbed.path) is None


def test_an_exception_is_one_line_with_its_traceback_in_a_log(run, reference):
    outcome = run(inject(("exception", 1, 5, "backward")))
    assert field(outcome.run, "failure", "rank") == [1]
    assert "rank 1 raised RuntimeError: injected exception; resumed from step" in outcome.output
    assert_resumed_from_ram(outcome.run, 5)
    assert "Traceback" not in outcome.output
    assert "Traceback" in outcome.run.log_file("rank-1").read_text()
    assert harness.first_difference(reference, outcome.run.path) is None


def test_gives_up_when_the_same_step_keeps_failing(run):
    outcome = run("launch.max_restarts=2", inject(*[("exception", 0, 5)] * 4), status=1)
    assert len(outcome.run.events("start")) == 3
    assert "gave up after 2 restarts with no progress: rank 0 raised" in outcome.output
    assert outcome.output.count("Traceback") == 1
    assert "in _fire" in outcome.output


def fail_in_a_collective():
    if os.environ["RANK"] == "1":
        raise dist.DistStoreError("the store is broken")
    threading.Event().wait()


def test_giving_up_names_the_error_even_if_no_rank_is_blamed(tmp_path):
    with pytest.raises(Fatal, match="no progress: rank 1 raised DistStoreError: the store is"):
        launch(
            LaunchConfig(max_restarts=0),
            2,
            RunDir(tmp_path),
            fail_in_a_collective,
            watchdog=WatchdogConfig(),
        )


def refuse_after_the_others_error():
    """Rank 1's refusal comes only once the launcher is looking for the cause of rank 0's error."""
    is_asked, has_refused = threading.Event(), threading.Event()
    if os.environ["RANK"] == "1":
        collect, send = HangDump.collect, worker.send
        HangDump.collect = lambda: (is_asked.set(), has_refused.wait(), collect())[-1]
        worker.send = lambda *message: (send(*message), has_refused.set())
    Group.join("cpu").gather(None)  # a barrier
    if os.environ["RANK"] == "0":
        raise dist.DistStoreError("rank 1 has gone")
    is_asked.wait()
    raise InputError("the true cause")


def test_a_refusal_that_comes_after_the_others_errors_ends_the_launch(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_ANSWER_TIMEOUT_S", 500)
    config, watchdog = LaunchConfig(max_restarts=0), WatchdogConfig()
    with pytest.raises(Fatal, match=r"^the true cause$"):
        launch(config, 2, RunDir(tmp_path), refuse_after_the_others_error, watchdog=watchdog)


def test_progress_refills_the_restarts(run, reference):
    disturbed = run("launch.max_restarts=1", inject(*[("kill", 1, s) for s in (3, 6, 9, 12)])).run
    assert len(disturbed.events("failure")) == 4
    assert harness.first_difference(reference, disturbed.path) is None


def test_only_gloos_own_errors_count_as_a_collectives():
    assert worker.is_from_a_collective(RuntimeError("[gloo/transport/tcp/pair.cc:534] Closed"))
    assert not worker.is_from_a_collective(RuntimeError("cannot read igloo/x.txt"))
    assert not worker.is_from_a_collective(FileNotFoundError("gloo/pair.cc:1"))

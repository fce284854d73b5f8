"""What counts as an outage of the run folder, and what follows from one. No job is started."""

import errno
from types import SimpleNamespace

import pytest

from ft import Exit, RunDir
from ft.base.errors import Stopped
from ft.launcher import outage
from ft.launcher.attribution import NodeReport, RoundSummary, Suspect, Symptom, plan_restart
from ft.launcher.node import Node
from ft.launcher.progress import LaunchProgress
from ft.records import backlog, jsonl
from ft.records.generations import Generation


def test_only_a_failure_of_the_folder_itself_is_an_outage(tmp_path):
    check = outage.FolderCheck(RunDir(tmp_path))
    ours = str(tmp_path / "decisions.jsonl")
    assert check.problem(OSError(errno.EDQUOT, "Over quota", ours)) == f"Over quota: {ours}"
    assert check.problem(OSError(errno.ENOENT, "No such file", ours)) is None
    assert check.problem(OSError(errno.ENOSPC, "No space", str(tmp_path.parent / "x"))) is None
    assert check.problem(ValueError()) is None


def test_the_delay_doubles_until_there_is_progress(tmp_path, monkeypatch):
    """The check passes here, so only the delay keeps the restarts from going on for ever."""
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(outage, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    waiter = outage.OutageWaiter(RunDir(tmp_path), "a", timeout_s=10)

    def wait():
        clock.seconds += 0.25

    def delay():
        began = clock.seconds
        waiter.wait_for_folder(wait, "Stale file handle")
        return clock.seconds - began

    assert [delay() for _ in range(6)] == [0.25, 0.5, 1, 2, 4, 4]
    with pytest.raises(Stopped, match=r"use run\.dir=.* for 10 s: Stale file handle"):
        delay()
    waiter.reset()
    assert delay() == 0.25


def test_an_outage_on_one_node_blames_nobody_and_outweighs_a_refusal():
    a, b = (Node(name, name, "127.0.0.1", 0, 1) for name in "ab")
    event = {"event": "failure", "rank": 0, "cause": "could not use run.dir"}
    reports = {
        "a": NodeReport([Suspect([Symptom.FAILED], event)], outage=True, reaches={"b": True}),
        "b": NodeReport(status=Exit.GAVE_UP, refusal="cannot save step 9", out_of_restarts=True),
    }
    plan = plan_restart(RoundSummary([a, b], reports), 2, 2)
    assert (plan.status, plan.outage, plan.blamed, plan.invited) == (None, True, [], [a, b])
    assert plan.events == [event]


def test_the_finish_of_an_earlier_launch_does_not_end_this_one(tmp_path):
    run = RunDir(tmp_path)
    run.log_event("finish", step=5, digest="")
    progress = LaunchProgress(RunDir(tmp_path), 8, lambda: None)
    run.log_event("start", world_size=1)
    real_log = run.events_file.read_bytes()
    for content in real_log, b"", real_log:  # an empty mount point hides the log for a while
        run.events_file.write_bytes(content)
        assert not progress.has_finished()
    run.log_event("finish", step=9, digest="")
    assert progress.has_finished()


def test_rows_of_a_log_wait_and_keep_their_order_but_a_decision_fails(tmp_path):
    run = RunDir(tmp_path)
    generation = Generation.claim(run)
    run.decisions_file.unlink()
    for file in run.metrics_file, run.decisions_file:
        file.mkdir()
    run.log_metrics(step=1)
    run.log_metrics(step=2)
    assert run.metrics_file in backlog.flush()
    with pytest.raises(IsADirectoryError):
        generation.record(kind="skip", step=3, start=0, end=1)
    assert run.claims.read(1).copies == {}

    run.metrics_file.rmdir()
    run.log_metrics(step=3)
    assert [row["step"] for row in jsonl.read(run.metrics_file)] == [1, 2, 3]

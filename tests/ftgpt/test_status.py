"""`ftgpt status`, on logs that the tests write themselves."""

import json
import re
import subprocess
import sys
import time

import pytest
from support import ROOT

import ft
from bench import age
from ft.records import jsonl
from ft.report import status

WORKERS = [{"rank": 0, "node": "a"}, {"rank": 1, "node": "b"}]


class Log:
    """A run folder whose rows are two seconds apart, and begin `age_s` ago."""

    def __init__(self, folder, age_s=60, **environment):
        self.run = ft.RunDir(folder)
        self.run.create({}, environment)
        self.now = time.time() - age_s

    def event(self, name, **fields):
        self._append(self.run.events_file, {"event": name, **fields})

    def steps(self, *numbers):
        for step in numbers:
            row = {"step": step, "loss": step / 2, "last_step": 10, "tokens_per_s": 7}
            self._append(self.run.metrics_file, row)

    def start(self):
        self.event("start", world_size=2, workers=WORKERS)

    def _append(self, file, row):
        self.now += 2
        jsonl.append(file, {"time": self.now, **row})

    def fields(self, *names):
        found = status.read(self.run)
        return [found[name] for name in names]

    def saves(self):
        (saves,) = self.fields("checkpoints")
        return [save and save["step"] for save in saves.values()]


def test_a_run_from_its_start_through_a_rollback_and_a_stop_to_its_finish(tmp_path, ftgpt):
    log = Log(tmp_path)
    log.start()
    log.steps(1, 2)
    log.event("checkpoint", step=2, tier="disk")
    log.steps(3, 4)
    log.event("checkpoint", step=4, tier="disk")
    log.event("checkpoint", step=4, tier="memory")
    assert log.fields("state", "step", "loss", "nodes") == ["running", 4, 2, ["a", "b"]]
    assert log.fields("step_s", "left_s", "tokens_per_s") == pytest.approx([2, 12, 7])
    assert log.saves() == [4, None, 4]

    log.event("spike", step=5, reason="too high \x1b[2J")
    log.event("decision", kind="triage", step=3)
    assert log.saves() == [None, None, 2]
    log.event("restore", step=2)
    assert log.fields("step", "loss") == [2, 1]
    assert "step 5: too high \\x1b[2J" in ftgpt("status", tmp_path)

    log.steps(3)
    log.event("checkpoint", step=3, tier="memory")
    log.event("stop", step=3, nodes=["a"])
    assert log.fields("state") == ["running"], "node b goes on"
    log.event("stop", step=3, nodes=["a", "b"])
    assert (log.fields("state"), log.saves()) == (["stopped"], [None, None, 2])
    log.event("launch")
    assert log.fields("state", "step") == ["running", 3]
    log.event("finish", step=10, digest="abc")
    assert log.fields("state", "step", "loss", "left_s", "digest") == [
        "finished",
        10,
        None,
        0,
        "abc",
    ]


def test_a_run_is_given_longer_to_start_than_to_step(tmp_path):
    log = Log(tmp_path, age_s=400)
    log.start()
    assert log.fields("state") == ["running"]
    log.steps(1, 2)
    assert log.fields("state") == ["silent"]
    log.now += 200
    log.steps(3)
    assert log.fields("state") == ["running"], "its steps take minutes"


def test_a_new_branch_is_stopped_and_names_its_parent(tmp_path, ftgpt):
    log = Log(tmp_path, parent={"run_id": "x", "folder": "runs/trunk", "step": 2})
    log.steps(1, 2)
    log.event("decision", kind="settings", step=2)
    log.event("branch", step=2, parent="runs/trunk")
    log.event("checkpoint", step=2, tier="disk")
    assert (log.fields("state", "step"), log.saves()) == (["stopped", 2], [None, None, 2])
    assert "runs/trunk, at step 2" in ftgpt("status", tmp_path)


def test_the_documented_fields_are_null_when_the_logs_are_lost_or_damaged(tmp_path, ftgpt):
    assert "environment.json" in ftgpt("status", tmp_path, status=2)
    run = Log(tmp_path).run
    run.metrics_file.write_bytes(b'\0\xff\n[]\n{"step": 1, "time": NaN}\n{"step": 2, "ti')
    run.events_file.write_text('{"event": "start", "time": 1}\n{"event": [], "time": 1}\n')
    assert ftgpt("status", tmp_path).startswith(f"{tmp_path}: silent\n")
    fields = json.loads(ftgpt("status", tmp_path, "--json"))
    known = {name for name, value in fields.items() if value is not None}
    assert known == {"format", "run", "run_id", "state", "checkpoints"}
    promised = "format run run_id parent state stopped_by quiet_s step last_step loss val_loss "
    promised += "step_s tokens_per_s left_s world_size nodes checkpoints audited_step "
    promised += "last_incident events_since digest error"
    assert list(fields) == promised.split()


def test_an_old_start_is_found_without_reading_the_whole_log(tmp_path, monkeypatch):
    run = age.write_run(tmp_path / "run", steps=3000, restarts=3)
    run.events_file.write_text(
        re.sub('"node-', '"old-', run.events_file.read_text(), count=3 * 129)
    )
    whole = status.read(run)
    monkeypatch.setattr(status, "EVENTS_BYTES", 2000)
    end = status.read(run)
    assert end["nodes"] == whole["nodes"] == [f"node-{number:02}" for number in range(16)]
    assert (whole["last_incident"]["event"], whole["events_since"]) == ("failure", None)
    assert end["last_incident"] is None
    assert end["events_since"] > whole["last_incident"]["time"]


def test_status_and_report_do_not_import_torch(tmp_path):
    Log(tmp_path).steps(1)
    program = f"""
import sys
from ftgpt import cli
for command in "status", "report":
    sys.argv = ["ftgpt", command, {str(tmp_path)!r}]
    assert cli.main() == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)

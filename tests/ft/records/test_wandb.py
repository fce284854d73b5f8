"""The W&B mirror: it loses no row, and it never holds training up."""

import http.server
import json
import multiprocessing
import threading
import time

import pytest
import wandb
from support import DISK_ONLY, inject
from wandb.proto import wandb_internal_pb2

from ft import RunDir, WandbConfig, harness
from ft.entry import wandb_mirror
from ft.entry.wandb_rows import WandbRows
from ft.launcher.local.child import send
from ft.records import jsonl, run_lock

pytestmark = pytest.mark.job


def history(path):
    """The rows in an offline run's file: protobuf records, in LevelDB's log format."""
    header, block = 7, 32768  # their sizes in bytes
    content = path.read_bytes()
    rows = []
    record = b""
    at = header  # the file has a header of the same size as each fragment's
    while at + header <= len(content):
        left_in_block = -at % block
        if 0 < left_in_block < header:  # padding
            at += left_in_block
            continue
        length = int.from_bytes(content[at + 4 : at + 6], "little")
        fragment_type = content[at + 6]
        record += content[at + header : at + header + length]
        at += header + length
        if fragment_type in (1, 4):  # a record's only fragment, or its last
            if items := wandb_internal_pb2.Record.FromString(record).history.item:
                rows.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
            record = b""
    return rows


def test_one_run_holds_every_row_across_restarts_and_launches(run):
    offline = ["wandb.mode=offline", "wandb.timeout=500"]
    run(*offline, *DISK_ONLY, inject(("kill", 0, 6)))  # so that steps 4 and 5 are logged twice
    extended = run(*offline, "train.steps=14").run
    (file,) = extended.path.glob("wandb/offline-run-*/*.wandb")
    expected = [(row["step"], row["loss"]) for row in jsonl.read(extended.metrics_file)]
    assert [step for step, _ in expected[:7]] == [1, 2, 3, 4, 5, 4, 5]
    assert [(row["step"], row["loss"]) for row in history(file)] == expected
    failed, extension = [row for row in history(file) if "incident" in row]
    assert (failed["step"], failed["incidents/failure"]) == (4, 1)
    assert extension["incident"] == "settings: from step 13, train.steps=14"


def test_each_incident_goes_with_the_next_row_or_into_the_summary(tmp_path):
    run = RunDir(tmp_path)
    rows = WandbRows(run)
    run.log_metrics(step=1)
    run.log_event("spike", step=2, reason="it is not finite \ud800")
    run.log_event("checkpoint", step=1)
    jsonl.append(run.events_file, {"event": "hang", "time": "damaged"})
    assert [(number, "incident" in row) for number, row in rows.new()] == [(0, False)]
    run.log_event("resize", before=2, world_size=1)
    run.log_metrics(step=2)
    run.log_event("spike", step=3, reason="again")

    ((number, row),) = rows.new()
    assert (number, row["incidents/spike"], row["incidents/resize"]) == (1, 1, 1)
    assert row["incident"].startswith("spike: step 2: it is not finite ?; resize: ")
    assert list(WandbRows(run).new())[1] == (number, row)  # for a mirror that starts later
    totals = {"incidents/spike": 2, "incidents/resize": 1}
    assert rows.summary() == totals | {"incident": "spike: step 3: again"}


def test_a_long_offline_run_writes_only_its_last_part_again(tmp_path, monkeypatch, request):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(wandb_mirror, "LEAST_PART_ROWS", 4)
    monkeypatch.setattr(wandb_mirror, "MOST_PART_ROWS", 6)
    monkeypatch.setattr(wandb_mirror, "_ROWS_WORTH_KEEPING", 2)
    request.addfinalizer(wandb.teardown)
    run = RunDir(tmp_path)
    run.create({}, {})

    def launch(steps, timeout=500):
        for step in steps:
            run.log_metrics(step=step)
        ours, theirs = multiprocessing.Pipe()
        send(ours, {"ended": time.monotonic()})
        is_done = wandb_mirror._Copier(theirs, WandbConfig(timeout=timeout), run).copy_all()
        files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stem)
        return is_done, [[row["step"] for row in history(file)] for file in files]

    assert launch(range(8)) == (True, [[0, 1, 2, 3, 4, 5], [6, 7]])
    (first_part,) = tmp_path.glob(f"wandb/offline-run-*-{run.environment()['run_id']}")
    (first_part / "untouched").touch()
    assert launch([8, 9]) == (True, [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9]])
    is_done, parts = launch([10, 11, 12], timeout=0)  # what it had time for is kept
    assert (is_done, parts[2:]) == (False, [[10, 11]])
    is_done, parts = launch([])
    assert (is_done, parts[2:]) == (True, [[10, 11], [12]])
    assert (first_part / "untouched").exists()


def test_a_missing_key_is_reported_while_the_run_trains(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    run = RunDir(tmp_path)
    with run_lock.hold(run):
        run.create({}, {})
        with wandb_mirror.mirror(WandbConfig(mode="online"), run):
            while not run.events("warning"):
                time.sleep(0.05)
            assert "API key" in run.events("warning")[0]["message"]


@pytest.mark.parametrize("trouble", ["stalls", "fails"])
def test_training_ends_whatever_the_service_does(run, reference, monkeypatch, trouble):
    released = threading.Event()

    class Service(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            if trouble == "stalls":
                released.wait()
            self.send_error(500)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        outcome = run("wandb.mode=online", "wandb.timeout=3")
        released.set()
        server.shutdown()
    assert "W&B lacks some rows" in outcome.output
    assert harness.first_difference(reference, outcome.run.path) is None

    run("wandb.mode=offline", "wandb.timeout=500")  # a finished run catches up
    (file,) = outcome.run.path.glob("wandb/offline-run-*/*.wandb")
    assert len(history(file)) == 12

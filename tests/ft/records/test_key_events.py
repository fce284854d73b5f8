"""A restart reads only the ends of the logs, and learns the same as from all of them."""

import json
import random

import pytest
from support import flip_bit

from ft import RunDir, WatchdogConfig
from ft.checkpoint import interval
from ft.records import jsonl, key_events
from ft.records.events import TIERS, is_usable
from ft.watchdog.timeouts import Timeouts


def random_events(rng, count):
    step, generation = 0, 1
    yield {"time": 0, "generation": 1, "event": "start", "world_size": 1}
    for time in range(count):
        kind = rng.choices(["save", "other", "restart", "rollback"], [80, 15, 4, 1])[0]
        rows = []
        if kind == "save":
            step += 1
            tiers = ["memory", "peer", *["disk"] * (step % 5 == 0)]
            rows = [{"event": "checkpoint", "step": step, "tier": tier} for tier in tiers]
        elif kind == "other":
            seconds = {"step": rng.randint(5, 50), "save": 60}
            rows = [
                rng.choice(
                    [
                        {"event": "limits", "workload": "w", "seconds": seconds},
                        {"event": "interval", "tier": "disk", "cost_s": time, "flush_s": 1},
                        {"event": "warning", "message": "a"},
                        {"event": "checkpoint", "step": "damaged"},
                        {"event": "checkpoint", "step": 10**6, "tier": "disk", "generation": 0},
                    ]
                )
            ]
        else:
            if kind == "rollback":
                step = max(step - 20, 0)
                rows = [{"event": "decision", "kind": "skip", "step": step + 1, "spike": step + 20}]
            else:
                generation += 1
                rows = [
                    {"event": "hang", "phase": rng.choice(["step", "save"]), "step": step // 99}
                ]
                rows += [{"event": "start", "world_size": 1, "workers": []}]
            rows += [{"event": "restore", "step": step, "source": rng.choice(TIERS)}]
        for row in rows:
            yield {"time": time, "generation": generation, **row}


def append(file, rows):
    with file.open("a") as log:
        log.writelines(json.dumps(row) + "\n" for row in rows)


def what_a_restart_learns(run):
    timeouts = Timeouts(WatchdogConfig(), run, "w")
    timeouts.read_events()
    events = key_events.read(run.events_file)
    return {
        "saved": (run.saved_step(), run.progress()),
        "history": [interval.history(events, tier) for tier in TIERS],
        "cost": [row["cost_s"] for row in run.key_events("interval")][-1:],
        "timeouts": [timeouts.of(phase) for phase in ("step", "save")],
        "turns": [row["time"] for row in run.key_events("start", "hang", "decision")],
    }


@pytest.mark.parametrize("seed", range(10))
def test_the_index_gives_the_answers_of_the_whole_log(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(key_events, "MAX_TAIL_BYTES", 5000)
    run, rng = RunDir(tmp_path), random.Random(seed)
    events = list(random_events(rng, 600))
    while events:
        count = rng.randint(1, 200)
        append(run.events_file, events[:count])
        del events[:count]
        if rng.random() < 0.7:
            run.update_index()
        found = what_a_restart_learns(run)
        with monkeypatch.context() as patch:
            whole = list(filter(is_usable, jsonl.read(run.events_file)))
            patch.setattr(key_events, "read", lambda log, whole=whole: whole)
            assert found == what_a_restart_learns(run)
    assert len(key_events.read(run.events_file)) < len(whole) / 3
    stored = {row["step"] for row in run.events("checkpoint") if row["tier"] == "disk"}
    for step in rng.sample(range(run.progress().stored_step), 10):
        assert run.was_stored(step) == (step in stored)


@pytest.fixture
def lines_read(monkeypatch):
    """A list that gains an entry for each line that any reader decodes."""
    lines, decoder = [], jsonl._DECODER

    class Counting:
        def decode(self, line):
            lines.append(line)
            return decoder.decode(line)

    monkeypatch.setattr(jsonl, "_DECODER", Counting())
    return lines


def saves(first, last):
    for step in range(first, last + 1):
        yield {"time": step, "event": "checkpoint", "step": step, "tier": "memory"}


def test_a_long_log_is_read_once_and_a_wrong_index_is_not_believed(tmp_path, lines_read):
    run, index = RunDir(tmp_path), tmp_path / "events.index"
    append(run.events_file, saves(1, 5000))
    run.update_index()
    append(run.events_file, saves(5001, 5003))
    assert run.saved_step() == 5003
    assert len(lines_read) == 5003

    # The process that logs keeps the index up to date.
    for step in range(5004, 10_004):
        run.log_event("checkpoint", step=step, tier="memory")
    lines_read.clear()
    assert run.saved_step() == 10_003
    assert len(lines_read) <= 3000

    whole_index = index.read_bytes()
    for offset in range(0, len(whole_index), 7):
        index.write_bytes(whole_index)
        flip_bit(index, offset)
        assert key_events._read_index(run.events_file)[0] == []
    index.write_bytes(whole_index)
    for last in 7, 20_000:  # the log is replaced by a shorter one, and by a longer one
        run.events_file.unlink()
        append(run.events_file, saves(1, last))
        assert key_events._read_index(run.events_file)[0] == []
        assert run.saved_step() == last


def test_recent_steps_come_from_the_end_of_the_metrics(tmp_path, lines_read):
    run = RunDir(tmp_path)
    for first, last in (1, 20_000), (19_900, 19_950), (19_000, 19_020):
        append(run.metrics_file, ({"step": n, "loss": n + first} for n in range(first, last + 1)))
    recent = run.steps(since=18_000)
    assert len(lines_read) < 8000
    expected = {step: row for step, row in run.steps().items() if step >= 18_000}
    assert {step: row for step, row in recent.items() if step >= 18_000} == expected
    assert max(recent) == 19_020

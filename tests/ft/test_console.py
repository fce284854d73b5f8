import sys

import pytest

from ft import RunDir
from ft.entry.console import Console
from ft.records import jsonl


@pytest.fixture
def shown(tmp_path, capsys):
    def shown(*rows):
        run = RunDir(tmp_path)
        console = Console(run)
        for row in rows:
            jsonl.append(run.events_file if "event" in row else run.metrics_file, row)
        console.refresh()
        console.close()
        return capsys.readouterr().out

    return shown


STEPS = [
    {"time": 100 + 5 * step, "step": step, "loss": 2.5, "tokens": 1000 * step}
    | {"tokens_per_s": 200, "mfu": 0.4, "last_step": 100}
    for step in (1, 2, 3)
]


def test_plain_lines_off_a_terminal(shown):
    assert shown(*STEPS).splitlines() == [
        "step 1/100  loss 2.5000",
        "step 3/100  loss 2.5000  200 tok/s  MFU 40%  08:05 left",
    ]


def test_a_bar_on_a_terminal(shown, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    output = shown(*STEPS)
    assert "\r  3%|" in output
    assert "\n" not in output


def test_a_sample_cannot_control_the_terminal(shown):
    output = shown({"time": 1, "event": "sample", "text": "a\x1b[2J\rb\nc"})
    assert output == "sample:\n  | a\ufffd[2J\ufffdb\n  | c\n"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_any_metric_but_the_step_may_be_missing(tmp_path, capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    run = RunDir(tmp_path)
    console = Console(run)
    run.log_metrics(step=1)
    run.log_metrics(step=2, tokens_per_s=5.0, loss=float("nan"))
    run.log_metrics(note="no step at all")
    run.log_metrics(step=3, val_loss=1.5)
    console.refresh()
    console.close()
    assert "step 3  val 1.5000  5 tok/s" in capsys.readouterr().out

"""`ftgpt report` and `ftgpt plan --run`, on logs that the tests write themselves."""

import html.parser
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

import ft
from ft.planner.scenario import measure
from ft.records.generations import Generation
from ft.report import page
from ft.report.ledger import Ledger, Use
from ft.report.steps import Steps

HOSTILE = '</title></svg><script>alert("{{ 7*7 }}")</script><img src=x onerror=alert(1)> {0}'


def log_rows(node="a", cause="died"):
    """Map times to rows. Step 3 is lost to a hang, and the job is later killed and resumed."""
    start = {"event": "start", "world_size": 1, "workers": [{"rank": 0, "node": node}]}
    costs = {"event": "checkpoint", "step": 2, "cost_s": 0.25, "flush_s": 0.5}
    return {
        101: {"event": "launch", "began": 100},
        103: start,
        104: {"event": "initialise", "step": 0},
        105: {"step": 1},
        106: {"step": 2},
        107: costs | {"tier": "memory"},
        108: {"step": 3, "stall_s": 0.5},
        113: {"event": "hang", "rank": 0, "node": node, "cause": cause, "phase": "step", "step": 4},
        114: start,
        115: {"event": "restore", "step": 2, "source": "memory"},
        119: {"step": 3, "val_loss": 2.0, "eval_s": 3},
        132: {"event": "launch", "began": 130},
        133: start,
        134: {"event": "restore", "step": 3, "source": "memory"},
        135: {"step": 4},
        137: costs | {"tier": "disk", "step": 4},
        137.5: {"event": "sample", "text": cause},
        138: {"event": "finish", "step": 4},
    }


def write(folder, rows, config=None, **environment):
    """Make a run folder. Rows with an `event` go into its events, and the others are metrics."""
    run = ft.RunDir(folder)
    run.create(config or {}, environment)
    timed = [{"time": time, **row} for time, row in rows.items()]
    events = [row for row in timed if "event" in row]
    metrics = [{"loss": 3.0, "last_step": 4, **row} for row in timed if "event" not in row]
    run.events_file.write_text("".join(json.dumps(row) + "\n" for row in events))
    run.metrics_file.write_text("".join(json.dumps(row) + "\n" for row in metrics))
    return run


def test_each_second_has_its_use(tmp_path):
    ledger = Ledger.of(write(tmp_path, log_rows()))
    assert ledger.wall_s == 38
    assert ledger.seconds == {
        Use.START_UP: 4 + 4,
        Use.USEFUL: 4,
        Use.STALL: 0.5 + 2,
        Use.REPEATED: 1.5,
        Use.DETECTION: 5,
        Use.RESTART: 2,
        Use.EVALUATION: 3 + 1,
        Use.DOWN: 11,
    }


@given(st.permutations(list(log_rows().values())), st.integers(0, 18))
def test_the_uses_add_up_whatever_the_logs_hold(tmp_path_factory, rows, count):
    run = write(tmp_path_factory.mktemp("run"), dict(enumerate(rows[:count], start=120)))
    ledger = Ledger.of(run)
    assert min(ledger.seconds.values()) >= 0
    assert sum(ledger.seconds.values()) == pytest.approx(ledger.wall_s)
    assert page.render(run, ledger).rstrip().endswith("</html>")


def test_a_crashed_run_with_half_written_and_unknown_rows(tmp_path, ftgpt):
    run = write(tmp_path, {time: row for time, row in log_rows().items() if time <= 115})
    with run.events_file.open("a") as log:
        log.write('{"time": 0, "event": "mine"}\n{"time": 9, "event": "start", "workers": null}\n')
        log.write('{"event": "mine"}\n{"time": "noon", "event": "hang"}\n{"time": 116, "ev')
    output = ftgpt("report", tmp_path)
    assert "unfinished at step 2 of 4" in output
    assert "; 1 hang" in output
    assert "15.0 s  100.0%" in output


def test_text_from_the_logs_never_becomes_html(tmp_path, ftgpt):
    write(tmp_path, log_rows(node=HOSTILE, cause=HOSTILE + "\ud800"))
    ftgpt("report", tmp_path)
    tags = set()
    texts = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert not tags & {"script", "img", "onerror", "src", "href"}
    assert HOSTILE in "".join(texts)


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(tmp_path):
    run = write(tmp_path, {n: {"step": n, "loss": 9 if n == 7777 else 1} for n in range(1, 20001)})
    text = page.render(run, Ledger.of(run))
    assert len(text) < 40_000
    assert ",30 " in text  # the top of the chart


@given(st.lists(st.integers(1, 9), max_size=12))
def test_the_steps_that_are_kept_are_those_that_the_run_folder_gives(tmp_path_factory, numbers):
    rows = {time: {"step": step} for time, step in enumerate(numbers)}
    run = write(tmp_path_factory.mktemp("run"), rows)
    assert list(Steps.read(run).kept_rows(run)) == list(run.steps().values())


ODD_VALUES = st.none() | st.floats() | st.integers() | st.just(10**400) | st.text(max_size=3)
NAMES = ["time", "step", "last_step", "loss", "val_loss", "stall_s", "eval_s", "a/b", "event"]


@given(st.lists(st.dictionaries(st.sampled_from(NAMES), ODD_VALUES), max_size=4))
def test_any_values_in_the_metrics_give_a_page(tmp_path_factory, odd_rows):
    run = write(tmp_path_factory.mktemp("run"), log_rows())
    with run.metrics_file.open("a") as log:
        for step, row in enumerate(odd_rows, start=5):
            print(json.dumps({"time": 140, "step": step} | row), file=log)
    assert page.render(run, Ledger.of(run)).rstrip().endswith("</html>")


def test_the_page_has_each_metric_and_the_settings_and_caps_a_family(tmp_path):
    tokens = {f"tokens/s{number}": number for number in range(30)}
    losses = {f"val_loss/s{number}": -number for number in range(30)}
    own = {"grad_norm": 1, "lr": 0.1, "tokens_per_s": 9, "z_loss": 0.5, "note": "text"}
    rows = {step: {"step": step, **own, **tokens, **losses} for step in (1, 2, 3)}
    run = write(tmp_path, rows, {"optim": {"lr": 0.125}})
    Generation.claim(run).record(kind="settings", step=3, settings={"optim.lr": 0.25})
    text = page.render(run, Ledger.of(run))
    assert re.findall('aria-label="(.*), by step"', text) == [
        *("Loss", "Gradient norm", "Learning rate", "Tokens a second"),
        *("Validation loss by source", "Tokens by source", "z_loss"),
    ]
    for family in "tokens", "val_loss":
        assert re.findall(rf"<title>{family}/s(\d+)", text) == ["29", "28", "27", "26", "25"]
    assert "<td>3<td>optim.lr<td>0.125 → 0.25" in text

    run.config_file.write_text("edited: true")
    assert "config.yaml was edited" in page.render(run, Ledger.of(run))


def test_a_branch_has_its_parents_curve_but_not_its_time(tmp_path, ftgpt):
    rows = {
        1: {"step": 1, "loss": 9},
        2: {"step": 2},
        50: {"event": "branch", "step": 2, "parent": "runs/trunk"},
        51: {"event": "checkpoint", "step": 2, "tier": "disk"},
        101: {"event": "launch", "began": 100},
        102: {"event": "restore", "step": 2, "source": "disk"},
        108: {"step": 3},
    }
    run = write(tmp_path, rows, parent={"run_id": "x", "folder": "runs/trunk", "step": 2})
    ledger = Ledger.of(run)
    assert (ledger.wall_s, ledger.goodput) == (8, 6 / 8)
    assert list(ledger.history.steps.curves["loss"].values) == [9, 3, 3]
    assert "branch of runs/trunk at step 2" in ftgpt("report", tmp_path)


def test_no_colour_has_two_meanings():
    templates = ROOT / "ft/report/templates"
    text = "".join(file.read_text() for file in templates.iterdir())
    colours = re.findall(r"--c: (#\w+)", text)
    assert len(set(colours)) == len(colours) == len(Use) + len(["trouble", "run A", "run B"])


def test_a_folder_that_is_no_run_and_an_unwritable_page_are_refused(tmp_path, ftgpt):
    assert "environment.json" in ftgpt("report", tmp_path, status=2)
    write(tmp_path, log_rows())
    assert "cannot write" in ftgpt("report", tmp_path, "--out", tmp_path / "no/a.html", status=2)


def test_the_planner_takes_its_costs_from_a_run(tmp_path, ftgpt):
    scenario = measure(write(tmp_path, log_rows()), None, None)
    assert (scenario.mtbf_s, scenario.restart_s, scenario.node_loss) == (19 / 2, (7 + 4) / 2, 0)
    assert (scenario.tiers["memory"].stall_s, scenario.tiers["disk"].lag_s) == (0.25, 0.5)
    output = ftgpt("plan", "--run", tmp_path, "--mtbf", "2h", "--plot", tmp_path / "plan.svg")
    assert "A failure every 2.0 h, and 5.5 s to notice and restart" in output
    assert "5% storage" in output
    assert "1 hang, 1 crash" in ftgpt("report", tmp_path)
    assert "\npeer " not in output  # it has never sent a snapshot, so that cost is unknown

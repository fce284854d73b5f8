"""The commands on the run folder of a user's own loop, which has no GPT, no corpus and no Hydra."""

import json

import pytest

import ft

START = {"event": "start", "world_size": 1, "workers": [{"rank": 0, "node": "a"}]}
SAVE = {"event": "checkpoint", "tier": "disk", "step": 3, "cost_s": 0.25, "flush_s": 0.5}
# The config and the metrics that `ft.run` writes, and those of a loop made from `ft`'s parts.
GROUPS = ["parallel", "launch", "checkpoint", "watchdog", "spike", "wandb", "settings"]
SESSION_CONFIG = {"seed": 0, "train": {"device": "cpu", "threads": 1}, "inject": []}
SESSION_CONFIG |= {group: {} for group in GROUPS}
PLAIN_METRICS = {"loss": 0.5, "last_step": 3}
SESSION_METRICS = PLAIN_METRICS | {"grad_norm": 1.0, "samples": 5, "world_size": 1, "stall_s": 0}
SESSION_METRICS |= {"peak_memory_mb": 200}


def write_run(folder, config, metrics, save=SAVE):
    """Write a run of three steps that fails once, and then starts again from step 0."""
    folder.mkdir(exist_ok=True)
    run = ft.RunDir(folder)
    run.create(config, environment={})
    failure = {"event": "failure", "rank": 0, "node": "a", "cause": "died"}
    events = {100: START, 105: failure, 106: START, 111: save, 112: {"event": "finish", "step": 3}}
    if config:  # a plain loop does not log these
        events |= {102: {"event": "initialise", "step": 0}, 108: {"event": "initialise", "step": 0}}
    step_at = {102.5: 1, 103: 2, 108.5: 1, 109: 2, 110: 3}
    steps = {time: {"step": step, **metrics} for time, step in step_at.items()}
    for file, rows in (run.events_file, events), (run.metrics_file, steps):
        lines = [json.dumps({"time": time, **rows[time]}) + "\n" for time in sorted(rows)]
        file.write_text("".join(lines))
    return run


@pytest.fixture(params=["session", "plain"])
def own_run(request, tmp_path):
    if request.param == "session":
        return write_run(tmp_path / "own", SESSION_CONFIG, SESSION_METRICS)
    return write_run(tmp_path / "own", {}, PLAIN_METRICS)


def test_report_accounts_for_the_time_and_draws_the_loss(own_run, ftgpt):
    output = " ".join(ftgpt("report", own_run.path).split())
    assert "finished at step 3 of 3; 1 failure" in output
    assert "detection 2.0 s" in output
    assert "checkpoint stalls 1.0 s" in output
    assert "all 12.0 s" in output
    page = (own_run.path / "report.html").read_text()
    assert "<h2>Loss <small>" in page
    assert "validation" not in page.partition("</style>")[2]


def test_plan_measures_the_save_and_the_restart(own_run, ftgpt, tmp_path):
    output = ftgpt("plan", "--run", own_run.path, "--plot", tmp_path / "plan.svg")
    # The plain loop logs no `initialise`, so its restart is timed until its first step.
    restart = "5.0 s" if own_run.events("initialise") else "5.5 s"
    assert f"{restart} to notice and restart" in output
    assert "250 ms" in output


@pytest.mark.parametrize(
    "metrics",
    [{}, {"loss": None, "last_step": None, "stall_s": None}, {"workers": 4, "eval_s": "never"}],
    ids=["none", "null", "clashing-names"],
)
def test_report_leaves_out_what_the_loop_does_not_log(ftgpt, tmp_path, metrics):
    write_run(tmp_path, SESSION_CONFIG, metrics)
    assert "finished at step 3; 1 failure" in ftgpt("report", tmp_path)
    assert "Loss by step" not in (tmp_path / "report.html").read_text()


def test_plan_names_the_fields_that_it_lacks(ftgpt, tmp_path):
    write_run(tmp_path, SESSION_CONFIG, SESSION_METRICS, save=SAVE | {"cost_s": None})
    assert "with cost_s and flush_s" in ftgpt("plan", "--run", tmp_path, status=2)


def test_the_commands_that_need_a_gpt_refuse_it_in_one_line(own_run, ftgpt, tmp_path):
    out = tmp_path / "out"
    for command, *arguments in ["sample"], ["eval"], ["export", out]:
        [line] = ftgpt(command, own_run.path, *arguments, status=2).splitlines()
        assert f"{own_run.path} is not a run of `ftgpt train`" in line
    assert not out.exists()


def test_init_from_refuses_it(own_run, run):
    output = run(f"run.init_from={own_run.path}", status=2).output
    assert f"error: {own_run.path} is not a run of `ftgpt train`" in output

"""Every restart proves itself: corruption is undone, lost state stops the run, and nothing else."""

import importlib
import json
import os
import re
import signal
import sys
from functools import partial

import pytest
import torch
from own_loop import MyModel, fill, loss_of
from support import BLOCKING, DISK_ONLY, ROOT, THREE, field, flip_bit, inject
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

import ft
from ft import harness
from ft.records import fingerprints
from ft.session.step_gate import StepGate

pytestmark = pytest.mark.job
REHEARSE = "audit.rehearse=true"
CHECKED = ft.AuditConfig()
ONCE = partial(ft.LaunchConfig, max_restarts=0)
LIVES_ON = {"steps": 0}


def loop(session, mistake=None, steps=12, clip=False, fused=False, lr=0.01):
    session.run.log_event("called", rank=session.group.rank)
    with torch.device("meta"):
        model = MyModel()
    session.shard(model, model.layers, init=fill)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=session.settings.get("lr", lr), fused=fused
    )
    saved = {"count": 0}
    session.restore({"model": model, "optim": optimizer, "saved": saved})
    is_late = False
    copy = torch.clone if mistake == "copy" else torch.ones_like  # a constant need not be saved
    session.kept_by_the_loop = [copy(weight.detach()) for weight in model.parameters()]
    if mistake == "calibrated" and "scale" not in LIVES_ON:
        with torch.no_grad():
            LIVES_ON["scale"] = float(loss_of(model))
    own_generator = torch.Generator().manual_seed(5)
    batches = iter(DataLoader(torch.linspace(1, 2, 1000), batch_size=2))

    for count, step in enumerate(session.steps(steps), start=1):
        LIVES_ON["steps"] += 1
        weights = {
            "counter": count,
            "global": LIVES_ON["steps"],
            "set once": 1 + is_late,
            "changed too late": 1 + saved["count"],
            "calibrated": LIVES_ON.get("scale"),
            "by rank": 1 + session.group.rank,
        }
        for _ in step.micro_batches(3):
            weight = weights.get(mistake, 1)
            if mistake == "generator":
                weight = 1 + torch.rand((), generator=own_generator)
            if mistake == "loader":
                weight = next(batches).sum()
            step.backward(loss_of(model) * weight)
        if step.synchronize().is_spike:
            return session.roll_back()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        if mistake == "rate":
            optimizer.param_groups[0]["lr"] = lr / count
        optimizer.step()
        is_late |= step.number == 5
        step.log()
        session.checkpoint()
        saved["count"] += mistake == "changed too late"
        if step.stop_requested:
            return session.save_and_stop()
    return session.finish()


def calls(run):
    return field(run, "called", "rank").count(0)


def notes_in(outcome):
    """The lines of the output, except those on progress, which come by the clock."""
    return [line for line in outcome.output.splitlines() if not re.match(r"step \d+/", line)]


def has_no_alarm(run):
    return not run.events("mismatch", "corruption")


# The rehearsal


@pytest.mark.parametrize("memory_every", [1, 5, 0])
def test_a_new_run_rehearses_and_only_one_line_shows_it(run, reference, memory_every):
    settings = [BLOCKING, f"checkpoint.memory_every={memory_every}", "audit.every=3"]
    plain = run(*settings, name="plain")
    outcome = run(*settings, REHEARSE)
    assert harness.first_difference(reference, outcome.run.path) is None
    assert outcome.output.count("rehearsed a restore of step 2") == 1
    assert len(notes_in(outcome)) == len(notes_in(plain)) + 1

    def logged(run):
        rows = map(json.loads, [*run.events_file.open(), *run.metrics_file.open()])
        kinds = [(row.get("event", "step"), row.get("step", 0)) for row in rows]
        return sorted(kind for kind in kinds if kind[0] != "data")  # each call of `train` logs one

    assert logged(outcome.run) == sorted([*logged(plain.run), ("rehearsal", 2)])


def test_train_is_called_once_more_and_only_in_a_new_run(run_loop):
    assert calls(run_loop(partial(loop, steps=3), audit=CHECKED).run) == 2
    assert calls(run_loop(loop, audit=CHECKED).run) == 3
    for off in ft.AuditConfig(every=0), ft.AuditConfig(rehearse=False):
        assert calls(run_loop(loop, ranks=1, name=str(off.every), audit=off).run) == 1


@pytest.mark.parametrize(
    ("mistake", "ranks", "message"),
    [
        ("rate", 2, "after a restore of step 2, step 4 has another loss"),
        ("counter", 1, "after a restore of step 2, step 3 has another loss"),
        ("global", 1, "cannot resume exactly"),
        ("changed too late", 1, "cannot resume exactly"),
        ("copy", 2, "it keeps a copy of a weight"),
        ("generator", 1, "a random generator of its own"),
        ("loader", 2, "session.batches(loader)"),
    ],
)
def test_a_loop_that_cannot_resume_is_stopped_in_its_first_steps(run_loop, mistake, ranks, message):
    broken = partial(loop, mistake=mistake)
    for _ in "first launch", "the same command again":
        outcome = run_loop(broken, ranks, audit=CHECKED, status=2)
        assert message in outcome.output
    assert len(outcome.run.events("start")) <= 3  # each mismatch takes new workers
    assert max(outcome.run.steps(), default=0) < 4
    assert not outcome.run.events("corruption", "failure")

    mended = run_loop(loop, ranks, audit=CHECKED).run
    calm = run_loop(loop, ranks=1, name="calm").run
    assert harness.first_difference(calm.path, mended.path) is None
    assert not mended.events("corruption")


def test_the_advice_to_go_on_unchecked_works(run_loop):
    broken = partial(loop, mistake="rate")
    assert "set audit.every=0" in run_loop(broken, ranks=1, audit=None, status=2).output
    outcome = run_loop(broken, ranks=1, audit=ft.AuditConfig(0), inject=[ft.Fault("kill", 9)])
    assert field(outcome.run, "finish") == [12]


def test_a_run_under_way_keeps_its_audit_strict(run_loop):
    lenient = ft.AuditConfig(strict=False, rehearse=False)
    run_loop(partial(loop, mistake="rate", steps=2), ranks=1, audit=lenient)
    outcome = run_loop(
        partial(loop, mistake="rate"), ranks=1, audit=None, inject=[ft.Fault("kill", 9)]
    )
    assert "warning: this loop cannot resume exactly" in outcome.output
    assert outcome.run.last_launch()["config"]["audit"]["strict"] is False


@pytest.mark.parametrize("step", [1, 4])
def test_a_rank_that_miscalculates_in_the_rehearsal_is_not_taken_for_the_loop(run, reference, step):
    hurt = run(REHEARSE, inject(("sdc", 1, step))).run
    assert len(hurt.events("corruption")) == 1
    assert harness.first_difference(reference, hurt.path) is None


# After a failure


def test_a_failure_repeats_two_steps(run, reference):
    hurt = run(BLOCKING, inject(("kill", 1, 6), ("kill", 0, 10, "update"))).run
    assert field(hurt, "restore") == [3, 8]
    assert has_no_alarm(hurt)
    assert harness.first_difference(reference, hurt.path) is None


@pytest.mark.parametrize(
    ("settings", "sdc", "kill"),
    [
        ([], 6, 10),
        (["audit.every=4", BLOCKING], 7, 8),
        ([*DISK_ONLY, "audit.every=4"], 5, 7),  # no step was made after the last checkpoint
        ([*DISK_ONLY, "launch.nproc=1"], 3, 4),  # and there is no other
    ],
)
def test_a_faulty_ranks_steps_do_not_outlive_a_kill(run, ftgpt, reference, settings, sdc, kill):
    rank = 0 if "launch.nproc=1" in settings else 1
    outcome = run(*settings, inject(("sdc", rank, sdc), ("kill", 0, kill)))
    assert harness.first_difference(reference, outcome.run.path) is None
    assert "was saved, but" not in outcome.output
    if kill > 4:
        assert "had a silent corruption. That is undone" in outcome.output
        assert "1 corruption" in ftgpt("report", outcome.run.path)


def test_nor_the_end_of_the_launch_and_another_number_of_ranks(run, reference):
    faults = inject(("sdc", 1, 5), ("kill", 0, 9), ("kill", 0, 8, "restore"))
    run(faults, "launch.max_restarts=0", status=1)
    hurt = run("launch.nproc=1", inject(("kill", 0, 9, "backward"))).run
    assert len(hurt.events("corruption")) == 1
    assert harness.first_difference(reference, hurt.path) is None


@pytest.mark.parametrize("every", [100, 8], ids=["back to step 0", "back to an audit"])
def test_state_that_is_set_once_and_lost_later_is_not_taken_for_corruption(run_loop, every):
    options = {"audit": ft.AuditConfig(every), "inject": [ft.Fault("kill", 15)], "status": 2}
    saves = ft.CheckpointConfig(5, 0, blocking=True)
    broken = partial(loop, mistake="set once", steps=15)
    for _ in "first launch", "the same command again":
        outcome = run_loop(broken, ranks=1, checkpoint=saves, **options)
        assert "cannot resume exactly" in outcome.output
    assert field(outcome.run, "rehearsal") == [2]
    assert not outcome.run.events("corruption", "finish")


def test_a_global_variable_that_was_set_after_a_restore_does_not_outlive_the_mismatch(run_loop):
    train = partial(loop, mistake="calibrated")
    calm = run_loop(train, ranks=1, name="calm").run
    hurt = run_loop(train, ranks=1, audit=CHECKED, inject=[ft.Fault("kill", 9)]).run
    assert hurt.events("mismatch")
    assert harness.first_difference(calm.path, hurt.path) is None


def test_a_short_fault_just_before_a_clean_audit_is_not_taken_for_lost_state(run_loop, tmp_path):
    calm = run_loop(loop, ranks=1, name="calm").run
    faults = [ft.Fault("sdc", 7, rank=1, steps=1), ft.Fault("kill", 9)]
    saves = ft.CheckpointConfig(2, 1, memory_dir=str(tmp_path / "ram"), blocking=True)
    hurt = run_loop(loop, audit=ft.AuditConfig(8), checkpoint=saves, inject=faults).run
    assert field(hurt, "corruption") == [7]
    assert harness.first_difference(calm.path, hurt.path) is None


def test_a_loop_that_depends_on_the_rank_gets_one_more_try(run_loop):
    outcome = run_loop(partial(loop, mistake="by rank"), audit=ft.AuditConfig(5), status=2)
    assert "a loop that depends on the rank" in outcome.output
    assert len(outcome.run.events("start")) == 2


# At a stop


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_stop_audits_its_last_step(start, run, ftgpt, reference, tmp_path, is_faulty):
    StepGate(until=6).write(ft.RunDir(tmp_path / "run"))
    with start(*[inject(("sdc", 1, 5))] * is_faulty) as job:
        job.wait_for("held")
        job.process.send_signal(signal.SIGTERM)
        assert job.wait() == 75, job.output()
    StepGate.path(job.run).unlink()
    if is_faulty:
        assert field(job.run, "corruption") == [8]
    else:
        assert field(job.run, "stop") == field(job.run, "audit") == [8]
        assert "up to step 8" in ftgpt("status", job.run.path)
    resumed = run().run
    assert field(resumed, "restore") == ([] if is_faulty else [8])
    assert harness.first_difference(reference, resumed.path) is None


def stops_itself(session, at):
    def ask_to_stop(*_):
        if session.step + 1 == at and not session.run.events("stop"):
            os.kill(os.getpid(), signal.SIGTERM)

    with register_optimizer_step_post_hook(ask_to_stop):
        return loop(session)


@pytest.mark.parametrize("at", [1, 2, 3], ids=["before", "as it begins", "at its end"])
def test_so_does_a_stop_that_meets_the_rehearsal(run_loop, at):
    train = partial(stops_itself, at=at)
    stopped = run_loop(train, ranks=1, audit=CHECKED, status=75).run
    assert field(stopped, "stop") == field(stopped, "audit")
    assert len(run_loop(train, ranks=1, audit=CHECKED).run.events("rehearsal")) == 1


def test_a_stop_that_is_short_of_time_does_not_wait_and_loses_no_step(start, run, ftgpt, tmp_path):
    StepGate(until=6).write(ft.RunDir(tmp_path / "run"))
    slow = "inject=[{kind: slow, step: 7, phase: backward, seconds: 0.5}]"
    with start(slow, "launch.nproc=1", "launch.grace=30") as job:
        job.wait_for("held")
        job.process.send_signal(signal.SIGTERM)
        assert job.wait() == 75, job.output()
    StepGate.path(job.run).unlink()
    assert (field(job.run, "stop"), field(job.run, "audit")) == ([7], [])
    assert "step 7 has not passed an audit" in ftgpt("eval", job.run.path)
    assert field(run("launch.nproc=1").run, "restore") == [7]


def test_an_audit_tests_a_rank_that_its_step_leaves_idle(run):
    """Rank 2 has no micro-batch, and audits rank 1, which has none either."""
    settings = [THREE, "train.steps=2", "train.global_batch=2", inject(("sdc", 2, 1))]
    assert field(run(*settings).run, "corruption", "rank") == [2]


# No false alarms


def crash(run_loop, train, ranks=2, **options):
    options |= {"launch": ONCE(nproc=ranks), "inject": [ft.Fault("kill", 9)], "status": 1}
    return run_loop(train, audit=ft.AuditConfig(4), **options).run


@pytest.mark.parametrize("options", [{}, {"clip": True}, {"fused": True}], ids=str)
def test_a_resize_is_no_alarm(run_loop, options):
    train = partial(loop, **options)
    crash(run_loop, train)
    resized = run_loop(train, ranks=3, audit=CHECKED, inject=[ft.Fault("kill", 11)]).run
    assert len(resized.events("restore")) == 2
    assert has_no_alarm(resized)


@pytest.mark.parametrize("change", ["upgrade", "damage", "deletion", "settings"])
def test_nor_is_a_change_between_two_launches(run_loop, change):
    train = partial(loop, clip=True, fused=True)
    crashed = crash(run_loop, train, settings={"lr": 0.01})
    settings = {"lr": 0.01}
    if change == "upgrade":  # what another torch would have recorded
        appender = fingerprints.Appender(crashed)
        for row in reversed(list(fingerprints.newest_first(crashed))):
            appender.append(row._replace(conditions="of another torch", fingerprint="1.0 1.0"))
    elif change == "damage":
        content = crashed.fingerprints_file.read_bytes()
        flip_bit(crashed.fingerprints_file, content.rindex(b'"fingerprint"') + 20)
        crashed.metrics_file.write_text(crashed.metrics_file.read_text().replace("0.", "1."))
    elif change == "deletion":
        for log in crashed.fingerprints_file, crashed.metrics_file, crashed.events_file:
            log.unlink()
    else:
        settings = {"lr": 0.02}
    assert has_no_alarm(run_loop(train, audit=CHECKED, settings=settings).run)


def test_nor_an_edit_of_a_file_that_the_script_imports(tmp_path):
    script = tmp_path / "script.py"
    source = importlib.import_module("own_loop").__loader__.get_source("own_loop")
    source = source[: source.index("if __name__")].replace("0.05", "shapes.DROPOUT")
    source = source.replace("import ft", "import ft\nfrom parts import shapes")
    options = "launch=ft.LaunchConfig(1, max_restarts=0), inject=[ft.Fault('kill', 9)]"
    options += ", checkpoint=ft.CheckpointConfig(3, 1, memory_dir='ram')"
    options += ", wandb=ft.WandbConfig('disabled')"
    script.write_text(
        f"{source}if __name__ == '__main__':\n sys.exit(ft.run(train, 'run', {options}))"
    )
    (tmp_path / "parts").mkdir()
    for dropout, status in (0.05, 1), (0.125, 0):
        (tmp_path / "parts/shapes.py").write_text(f"DROPOUT = {dropout}")
        with harness.Job([sys.executable, script], tmp_path / "run", cwd=tmp_path) as job:
            assert job.wait() == status, job.output()
    assert field(job.run, "code_changed", "files") == [["parts/shapes.py"]]
    assert has_no_alarm(job.run)


def edits_its_loss(session):
    import late_import

    (session.run.path.parent / "late_import.py").write_text("RATE = 0.0125")
    return loop(session, lr=late_import.RATE)


def test_nor_an_edit_that_reaches_new_workers_of_the_same_launch(tmp_path):
    (tmp_path / "late_import.py").write_text("RATE = 0.5")
    (tmp_path / "script.py").write_text(
        "import sys, ft, test_repeats\n"
        "def train(session):\n"
        "    import late_import\n"
        "    return test_repeats.edits_its_loss(session)\n"
        "if __name__ == '__main__':\n"
        "    saves = ft.CheckpointConfig(3, 1, memory_dir='ram')\n"
        "    options = dict(launch=ft.LaunchConfig(1), wandb=ft.WandbConfig('disabled'))\n"
        "    options.update(checkpoint=saves, inject=[ft.Fault('kill', 9)])\n"
        "    sys.exit(ft.run(train, 'run', **options))"
    )
    paths = os.pathsep.join(map(str, [ROOT, ROOT / "tests", ROOT / "tests/ft/guard"]))
    place = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": paths}}
    with harness.Job([sys.executable, tmp_path / "script.py"], tmp_path / "run", **place) as job:
        assert job.wait() == 0, job.output()
    assert job.run.events("restore")
    assert has_no_alarm(job.run)


def test_a_change_that_the_run_cannot_see_does_not_stop_it(run_loop):
    crash(run_loop, loop, ranks=1)
    outcome = run_loop(partial(loop, lr=0.5), ranks=1, audit=CHECKED)
    assert "or the data, an argument or the number of ranks has changed" in outcome.output

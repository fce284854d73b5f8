"""Bad data is skipped and hardware errors are undone. Either way, the bits are reproducible."""

import json
import math
import random
import shutil
import string
from pathlib import Path

import pytest
from support import BLOCKING, DISK_ONLY, call_train, field, flip_bit, inject, write_text

from ft import RunDir, harness
from ft.checkpoint.tiers.storage import Storage
from ft.records import jsonl
from ft.records.decisions import read_history

pytestmark = pytest.mark.job

# A step takes 10 sequences of 13 tokens, in the order of the text.
FAST = ["train.steps=45", "optim.lr=0.02", "eval.every=0", "spike.rewind=6", "spike.skip_ahead=4"]
KILLS = inject(("kill", 1, 30, "triage"), ("kill", 0, 33, "rollback"))


def with_garbage(folder, steps):
    """Overrides for a text in which the batches of these steps are random characters."""
    text = bytearray(
        write_text(folder / "dirty.txt", words=8000).read_text().replace("ï", "i"), "ascii"
    )
    start = 130 * (steps.start - 1)
    end = 130 * (steps.stop - 1)
    text[start:end] = "".join(
        random.Random(0).choices(string.ascii_letters, k=end - start)
    ).encode()
    (folder / "dirty.txt").write_bytes(text)
    return [*FAST, "data.shuffle=false", f"data.path={folder / 'dirty.txt'}"]


@pytest.fixture(scope="module")
def healed(small, tmp_path_factory):
    """A run on one rank that meets garbage at steps 31 to 35, with no checkpoint to go back to."""
    folder = tmp_path_factory.mktemp("healed")
    settings = with_garbage(folder, range(31, 36))
    plain = ["launch.nproc=1", "checkpoint.every=0", f"run.dir={folder / 'run'}"]
    assert call_train([*small, *settings, *plain]) == 0
    return settings, RunDir(folder / "run")


def skips(run):
    return [(row["step"], row["start"], row["end"]) for row in run.events("rollback")]


def test_bad_data_is_rolled_back_and_left_out(healed):
    _, run = healed
    assert field(run, "spike") == [33]
    assert skips(run) == [(27, 270, 370)]
    assert len(run.events("start")) == 1
    assert not run.events("corruption")
    assert max(row["loss"] for step, row in run.steps().items() if step > 25) < 3
    assert run.steps()[45]["tokens"] == 45 * 130

    report = Path(run.events("rollback")[0]["report"]).read_text()
    garbage = Path(run.first_config()["data"]["path"]).read_text()[130 * 32 : 130 * 33]
    assert "positions 270 to 369" in report
    assert sum(garbage[n : n + 13] in report for n in range(0, 130, 13)) == 6


@pytest.mark.parametrize(
    ("overrides", "restores"),
    [
        (["checkpoint.every=4", "checkpoint.keep=1", BLOCKING], [24, 24]),
        ([*DISK_ONLY, KILLS], [27, 27, 24]),
    ],
    ids=["other-checkpoints", "kills"],
)
def test_the_rollback_ends_with_the_same_bits(run, healed, overrides, restores):
    settings, reference = healed
    other = run(*settings, *overrides).run
    assert field(other, "restore") == restores
    assert skips(other) == skips(reference)
    assert harness.first_difference(reference.path, other.path) is None


def test_so_does_a_rollback_that_is_killed_while_saves_run_in_the_background(run, healed):
    settings, reference = healed
    other = run(*settings, KILLS).run
    assert field(other, "failure", "rank") == [1, 0]
    assert skips(other) == skips(reference)
    assert harness.first_difference(reference.path, other.path) is None


def test_a_rollback_whose_checkpoint_is_damaged_stops_with_nothing_decided(run, healed):
    settings = [*healed[0], *DISK_ONLY, "launch.nproc=1", "optim.min_lr_ratio=1"]
    begun = run(*settings, "train.steps=30").run
    steps = [entry.step for entry in Storage.last_used_by(begun).entries()]
    assert steps == [30, 27, 24]
    shards = [next(begun.path.glob(f"checkpoints/step-{n:08}/*.safetensors")) for n in (27, 24)]
    for shard in shards:
        flip_bit(shard)
    assert "no checkpoint up to that step is whole" in run(*settings, status=1).output
    for shard in shards:  # the backup
        flip_bit(shard)
    run(*settings)
    assert skips(begun) == skips(healed[1])


def test_a_listed_range_is_left_out_as_a_rollback_leaves_it(run, healed):
    settings, reference = healed
    listed = run(*settings, "launch.nproc=2", "spike.skip=[[300,370],[270,310]]").run
    assert not listed.events("spike")
    assert harness.first_difference(reference.path, listed.path) is None


def test_the_window_widens_until_a_long_stretch_is_passed(run, tmp_path):
    long = run(*with_garbage(tmp_path, range(31, 70)), "launch.nproc=1").run
    assert skips(long) == [(27, 270, 370), (27, 370, 540), (27, 540, 910)]
    assert long.steps()[45]["loss"] < 3


def test_a_run_that_cannot_get_past_stops_with_advice_that_works(run, tmp_path):
    settings = [*with_garbage(tmp_path, range(31, 70)), "launch.nproc=1", "spike.max_attempts=1"]
    outcome = run(*settings, status=1)
    assert "after 1 rollbacks" in outcome.output
    assert "spike.skip" in outcome.output
    assert len(run(*settings, "spike.skip=[[370,700]]").run.events("rollback")) == 1


def test_a_lone_bad_batch_costs_nothing_and_several_are_skipped(run):
    bad = "inject=[{kind: bad_batch, step: 25, steps: 1}, {kind: bad_batch, step: 35}]"
    hurt = run(*FAST, bad, "launch.nproc=1").run
    assert field(hurt, "spike") == [37]
    assert hurt.steps()[25]["loss"] > 2 * hurt.steps()[24]["loss"]


@pytest.mark.parametrize(
    "faults",
    [
        [("bitflip", 1, 8)],
        [("nan", 1, 6)],  # just before a save
        [("bitflip", 1, 8), ("kill", 0, 7, "triage"), ("nan", 0, 12)],
    ],
    ids=["bitflip", "nan", "with-a-kill"],
)
def test_a_machines_error_is_undone_and_nothing_is_skipped(run, reference, faults):
    hurt = run("spike.rewind=2", inject(*faults)).run
    assert field(hurt, "corruption") == [step for kind, _, step, *_ in faults if kind != "kill"]
    assert len(hurt.events("start")) == 1 + len(hurt.events("failure"))
    assert not hurt.events("rollback")
    assert harness.first_difference(reference, hurt.path) is None


@pytest.mark.parametrize(("audit_every", "restores"), [(0, [3, 3]), (100, [3])])
def test_corruption_before_the_spike_is_undone_with_its_checkpoints(
    run, reference, audit_every, restores
):
    settings = [*DISK_ONLY, "spike.rewind=6", "launch.nproc=1", f"audit.every={audit_every}"]
    hurt = run(*settings, "inject=[{kind: sdc, step: 7, steps: 1}, {kind: nan, step: 11}]").run
    # Without the checks, only the spike's own step is compared.
    assert (field(hurt, "spike"), field(hurt, "corruption")) == ([11], [7 if audit_every else 11])
    assert field(hurt, "restore") == restores
    assert harness.first_difference(reference, hurt.path) is None


def test_where_the_bits_cannot_repeat_a_spike_costs_no_data_unless_it_comes_again(run):
    settings = ["parallel.reduce=native", "launch.max_restarts=0", "spike.rewind=2"]
    settings.append(inject(("nan", 0, 9), ("kill", 0, 8, "triage")))
    run(*settings, status=1)
    outcome = run(*settings, "launch.nproc=1")
    assert "no replay can test the spike at step 9" in outcome.output
    assert not outcome.run.events("rollback", "corruption", "mismatch")


def test_a_change_of_software_before_the_restored_step_does_not_prevent_a_triage(run, reference):
    settings = [
        BLOCKING,
        "launch.nproc=1",
        "spike.rewind=2",
        inject(("kill", 0, 4), ("nan", 0, 11)),
    ]
    hurt = run(*settings, "launch.max_restarts=0", status=1).run
    hurt.log_event("stack_changed", stack=hurt.environment()["stack"])
    assert field(run(*settings).run, "corruption") == [11]
    assert harness.first_difference(reference, hurt.path) is None


@pytest.mark.parametrize("record", ["kept", "lost"])
def test_a_triage_that_is_resumed_loses_no_milestone(run, reference, record):
    settings = ["launch.nproc=1", "spike.rewind=7"]
    settings += ["checkpoint.milestone_every=5", inject(("nan", 0, 11), ("kill", 0, 9, "triage"))]
    hurt = run(*settings, "launch.max_restarts=0", status=1).run
    if record == "lost":
        (hurt.path / "spikes" / "0001.json").unlink()
    output = run(*settings).output
    assert ("giving the triage up" in output) == (record == "lost")
    assert "was saved, but" not in output
    stored = Storage.last_used_by(hurt).survey(hurt, read_history(hurt))
    assert {5, 10} <= {entry.step for entry in stored if entry.manifest}
    assert harness.first_difference(reference, hurt.path) is None


def test_with_the_guard_off_a_nan_is_a_failure(run, reference):
    hurt = run("spike.enabled=false", BLOCKING, inject(("nan", 1, 6))).run
    assert "gradient norm nan" in field(hurt, "failure", "cause")[0]
    assert field(hurt, "restore") == [3]
    assert harness.first_difference(reference, hurt.path) is None


def alter(log, step, key):
    """Slightly change one value in the last row that a log has for `step`."""
    rows = jsonl.read(log)
    row = next(row for row in reversed(rows) if row.get("step") == step and key in row)
    slightly = {
        str: lambda v: v[::-1],
        int: lambda v: v + 1,
        float: lambda v: math.nextafter(v, 99),
    }
    row[key] = slightly[type(row[key])](row[key])
    log.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_replay_on_one_process(run, ftgpt, tmp_path):
    faults = "inject=[{kind: kill, step: 8}, {kind: kill, step: 14}, {kind: bad_batch, step: 40}]"
    settings = [
        *FAST,
        *DISK_ONLY,
        "elastic.batch=per_rank",
        "train.global_batch=8",
        "checkpoint.keep=20",
        faults,
    ]
    run(*settings, "launch.nproc=2", "launch.max_restarts=0", status=1)
    eventful = run(*settings, "launch.nproc=3", "optim.lr=0.015").run
    assert [len(eventful.events(name)) for name in ("failure", "resize", "rollback")] == [2, 1, 1]

    def files():
        return {path: path.read_bytes() for path in eventful.path.rglob("*") if path.is_file()}

    before = files()
    last = max(eventful.steps())
    assert f"1 to {last} matched, and so did the final state" in ftgpt("replay", eventful.path)
    output = ftgpt("replay", eventful.path, "--from=20", "--to=25", "--nproc=2")
    assert "resumed from step 18" in output
    assert output.endswith("every step from 20 to 25 matched\n")
    assert f"has steps 1 to {last}" in ftgpt("replay", eventful.path, "--to=99", status=2)
    assert files() == before

    for name, step, key, differs in [
        ("metrics", 5, "grad_norm", 5),
        ("events", last, "digest", last),
    ]:
        copy = tmp_path / name
        shutil.copytree(eventful.path, copy)
        alter(copy / f"{name}.jsonl", step, key)
        assert f"error: step {differs} differs" in ftgpt("replay", copy, status=1)
    copy.joinpath("metrics.jsonl").write_bytes(before[eventful.metrics_file][:999])
    assert "is missing from metrics.jsonl" in ftgpt("replay", copy, status=1)
    alter(copy / "decisions.jsonl", eventful.events("rollback")[0]["step"] + 1, "end")
    assert "decisions.jsonl has lost rows, or is damaged" in ftgpt("replay", copy, status=2)
    shutil.rmtree(copy / "generations")
    assert "000001.json is missing" in ftgpt("replay", copy, status=2)


def test_replay_of_a_run_that_went_back_behind_its_first_end_and_was_killed(run, ftgpt):
    settings = [*FAST, "launch.nproc=1", "optim.min_lr_ratio=1", "launch.max_restarts=0"]
    run(*settings, "train.steps=30")
    bad = "{kind: bad_batch, step: 3}, {kind: bad_batch, step: 32}"
    hurt = run(*settings, f"inject=[{bad}, {{kind: kill, step: 36}}]", status=1).run
    assert field(hurt, "rollback") == [28]
    assert ftgpt("replay", hurt.path, "--to=30").endswith("every step from 1 to 30 matched\n")
    assert ftgpt("replay", hurt.path).endswith("every step from 1 to 35 matched\n")

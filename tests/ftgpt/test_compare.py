"""`ftgpt compare`: it finds the first difference, and claims no more than it has compared."""

import json
import shutil

import pytest
from support import flip_bit

import ft
from ft.base import checksums
from ft.records import jsonl
from ft.records.generations import Generation


@pytest.fixture
def made(tmp_path):
    """Writes the folder of a loop of one's own. `changed` maps a step to other metrics."""

    def made(name, steps=(1, 2, 3, 4), digest="d", changed=None, config=None, **environment):
        run = ft.RunDir(tmp_path / name)
        run.path.mkdir()
        run.create({"seed": 0, "settings": {"lr": 0.1}} | (config or {}), environment)
        for step in steps:
            row = {"step": step, "loss": 1 / step, "world_size": len(name), "load_s": hash(name)}
            run.log_metrics(**row | (changed or {}).get(step, {}))
        if digest:
            run.log_event("finish", step=4, digest=digest)
        return run

    return made


LIVE = {"digest": None}
OTHER_LOSS = {"changed": {3: {"loss": 0.5}}}
OTHER_EMA = {"changed": {2: {"ema": 2}}}


@pytest.mark.parametrize(
    ("b", "status", "words"),
    [
        ({}, 0, "are equal at step 4."),
        ({"changed": {3: {"val_loss": 1}}}, 0, "compared every step up to 4 (loss, "),
        ({"steps": (1, 2, 3, 2, 3, 4)}, 0, "compared every step up to 4"),
        ({"steps": ()}, 0, "Metrics: not compared"),
        ({"steps": (1, 4)}, 0, "compared 2 of the steps up to 4"),
        (OTHER_EMA, 0, "Also, at step 2: ema is 1 in A and 2 in B"),
        (LIVE, 0, "Their states were not compared"),
        (LIVE | OTHER_EMA, 1, "first at step 2: ema"),
        ({"digest": "e"}, 1, "differ in their state after step 4"),
        (OTHER_LOSS | {"digest": "e"}, 1, f"first at step 3: loss is {1 / 3} in A and 0.5 in B"),
        (OTHER_LOSS, 1, "one of the logs may be damaged"),
        (OTHER_LOSS | {"steps": (1, 3, 4)}, 1, "at or before step 3"),
        (LIVE | {"steps": (1, 2)}, 1, "differ in length. Their metrics agree up to step 2"),
        (LIVE | {"steps": ()}, 2, "Cannot tell"),
    ],
)
def test_the_status_and_what_is_claimed(made, ftgpt, b, status, words):
    first, second = made("a", changed={2: {"ema": 1}}), made("bb", **b)
    assert words in ftgpt("compare", first.path, second.path, status=status)
    ftgpt("compare", second.path, first.path, status=status)


def test_steps_that_a_live_run_has_undone_do_not_count(made, ftgpt):
    live = made("b", **LIVE, **OTHER_LOSS)
    live.log_event("restore", step=2)
    assert "agree up to step 2" in ftgpt("compare", made("a").path, live.path, status=1)


def test_a_stopped_run_whose_last_rows_are_lost_is_not_called_equal(made, ftgpt):
    stopped = made("b", steps=(1, 2), **LIVE)
    stopped.log_event("stop", step=4)
    assert "the rest are lost" in ftgpt("compare", made("a").path, stopped.path, status=2)


def test_settings_decisions_and_tokens_are_named_with_their_steps(made, ftgpt, tmp_path):
    mix = {"code": {"weight": 1}}
    a = made("a", config={"data": {"mix": mix}, "checkpoint": {"every": 1}})
    b = made("<b>", config={"data": {"mix": mix | {"web": {"weight": 0}}}, "seed": 1})
    generation = Generation.claim(b)
    generation.record(kind="settings", step=2, settings={"lr": 0.2, "data.mix.web.weight": 3})
    generation.record(kind="skip", step=3, start=10, end=14)
    generation.record(kind="settings", step=4, settings={"lr": 0.1})
    for run, fingerprint in (a, "x"), (b, "y"):
        record = {"fingerprint": fingerprint, "val_fraction": 0.1, "folder": "", "settings": {}}
        sources = checksums.add({"sources": {"code": record}})
        (run.path / "sources.json").write_text(json.dumps(sources))

    output = ftgpt("compare", a.path, b.path, "--out", tmp_path / "page.html")
    assert output.split("\n\n")[3:6] == [
        "Settings that can change the bits:\n"
        "  from step 1: seed: 0 in A, 1 in B\n"
        "  from step 2: data.mix.web.weight: 0 in A, 3 in B\n"
        "  from step 2: settings.lr: 0.1 in A, 0.2 in B\n"
        "  from step 3: positions 10 to 13: none in A, skipped in B\n"
        "  from step 4: settings.lr: 0.1 in both",
        "Other inputs that differ:\n  the fingerprint of code's tokens: x in A, y in B",
        "Settings that cannot change the bits, at the first launch:\n"
        "  checkpoint.every: 1 in A, none in B",
    ]
    page = (tmp_path / "page.html").read_text()
    assert "<b>" not in page
    assert 'class="run0 dash0"' in page
    assert 'class="run1 dash0"' in page

    b.decisions_file.write_text("")
    output = ftgpt("compare", a.path, b.path)
    assert "Not compared:\n  the settings: " in output
    assert "are the same" not in output


def test_bad_input_has_status_2(made, ftgpt, tmp_path):
    a = made("a").path
    assert "is not a run's folder" in ftgpt("compare", a, tmp_path / "nothing", status=2)
    assert "cannot write" in ftgpt("compare", a, a, "--out", tmp_path / "no/a.html", status=2)
    unreadable = made("b", steps=())
    unreadable.metrics_file.mkdir()
    assert "metrics.jsonl" in ftgpt("compare", a, unreadable.path, status=2)


@pytest.mark.job
def test_real_runs_on_other_ranks_by_digest_and_by_checkpoint(run, reference, ftgpt, tmp_path):
    moved = ft.RunDir(shutil.move(run("launch.nproc=2").run.path, tmp_path / "moved"))
    digest = moved.events("finish")[-1]["digest"]
    assert "The settings that can change the bits are the same" in ftgpt(
        "compare", reference, moved.path
    )
    fields = json.loads(ftgpt("status", moved.path, "--json"))
    assert (fields["state"], fields["world_size"], fields["digest"]) == ("finished", 2, digest)

    events = [row for row in jsonl.read(moved.events_file) if row["event"] != "finish"]
    moved.events_file.write_text("".join(json.dumps(row) + "\n" for row in events))
    assert f"is {digest} in both" in ftgpt("compare", reference, moved.path)
    assert "the same checksums" in ftgpt("compare", moved.path, moved.path)
    flip_bit(next(moved.path.glob("checkpoints/step-00000012/*.safetensors")))
    output = ftgpt("compare", reference, moved.path)
    assert "states were not compared" in output
    assert "fails its checksum" in output

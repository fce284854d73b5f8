"""Runs on mixtures: changes of the sources on resume, and what is refused."""

import json
import shutil

import pytest
from support import BLOCKING, LLAMA, call_train, inject, write_text

import ft
from ft import harness
from ft.records import jsonl
from ftgpt import command_line

SEQUENCE = 13  # tokens, as in SMALL


@pytest.fixture
def texts(tmp_path):
    for seed, name in enumerate("abcd"):
        write_text(tmp_path / f"{name}.txt", words=500 + 300 * seed, seed=seed)
    return tmp_path


def source(folder, name, weight):
    return [f"+data.mix.{name}.path={folder / name}.txt", f"+data.mix.{name}.weight={weight}"]


@pytest.fixture
def mix(small, texts):
    """Overrides for a run on the sources a, b and c."""
    single = ("data=", "data.path=", "data.cache_dir=")
    shared = [override for override in small if not override.startswith(single)]
    sources = [*source(texts, "a", 5), *source(texts, "b", 3), *source(texts, "c", 2)]
    return [*shared, "data=mix", f"data.cache_dir={texts / 'cache'}", *sources]


def sequences(row):
    return {name[7:]: row[name] // SEQUENCE for name in row if name.startswith("tokens/")}


@pytest.mark.job
def test_muon_on_a_changing_mixture_and_its_cooldown_end_as_one_calm_process(ftgpt, mix, texts):
    def story(name, *launches):
        """Train on three sources, go on with a fourth in place of one, and branch a cooldown."""
        run, cooldown = ft.RunDir(texts / name), ft.RunDir(texts / f"{name}-cooldown")
        first = [*LLAMA, "optim.name=muon", "optim.schedule=wsd", "optim.min_lr_ratio=1"]
        first += ["train.steps=5", "data.phases=[{step: 4, weights: {b: 13}}]"]
        first += ["checkpoint.milestone_every=8"]
        output = ftgpt("train", *mix, *first, f"run.dir={run.path}", *launches[0])
        second = ["train.steps=10", *source(texts, "d", 2), "~data.mix.c"]
        ftgpt("resume", run.path, *second, *launches[1])
        ftgpt("branch", run.path, cooldown.path, "--step", 8)
        third = ["train.steps=12", "optim.decay_fraction=0.3", "optim.min_lr_ratio=0"]
        third += ["data.phases=[{step: 4, weights: {b: 13}}, {step: 10, weights: {a: 0, b: 0}}]"]
        ftgpt("resume", cooldown.path, *third, *launches[2])
        return output, run, cooldown

    output, calm, calm_cooldown = story("calm", ["launch.nproc=1"], [], [])
    _, hurt, hurt_cooldown = story(
        "hurt",
        ["launch.nproc=3", inject(("kill", 2, 4, "update"))],
        ["launch.nproc=2", inject(("kill", 0, 6, "backward"))],
        ["launch.nproc=3", inject(("kill", 1, 10))],
    )
    assert len(hurt.events("failure")) == 2
    assert len(hurt_cooldown.events("failure")) == 1
    for runs in (calm.path, hurt.path), (calm_cooldown.path, hurt_cooldown.path):
        assert harness.first_difference(*runs) is None
        assert harness.first_missing_metric(*runs) is None
    assert not calm.events("warning") + calm_cooldown.events("warning")

    steps = calm_cooldown.steps()
    assert sequences(steps[3]) == {"a": 15, "b": 9, "c": 6}
    assert sequences(steps[5]) == {"a": 20, "b": 22, "c": 8}
    assert sequences(steps[7]) == {"a": 25, "b": 35, "c": 8, "d": 2}
    assert sequences(steps[12])["d"] - sequences(steps[9])["d"] == 30
    assert steps[12]["lr"] == 0
    assert {name for name in steps[12] if "val_loss" in name} == {"val_loss"} | {
        f"val_loss/{name}" for name in "abd"
    }
    assert steps[12]["val_loss"] == pytest.approx(steps[12]["val_loss/d"])
    assert "epochs of a, " in output

    # The branch outlives its parent, and its folder alone repeats every step.
    shutil.rmtree(calm.path)
    assert "so did the final state" in ftgpt("replay", calm_cooldown.path)
    assert f"  d: loss {steps[12]['val_loss/d']:.4f}"[:-1] in ftgpt("eval", calm_cooldown.path)


@pytest.mark.job
def test_a_spike_names_its_source_and_a_dropped_source_is_read_again(ftgpt, mix, texts):
    run = ft.RunDir(texts / "run")
    first = ["launch.nproc=1", "train.steps=64", "optim.lr=0.01", "spike.rewind=8", BLOCKING]
    first += ["spike.skip_ahead=0", "checkpoint.every=10", "checkpoint.memory_every=0"]
    first += ["data.mix.c.weight=0.5"]  # so small that its drop does not reset the detector
    ftgpt("train", *mix, *first, "eval.every=0", f"run.dir={run.path}")

    # The rollback goes back to before step 65, from which c was dropped.
    (texts / "c.txt").unlink()
    bad = inject(*[("bad_batch", 0, step) for step in (66, 67, 68)])
    ftgpt("resume", run.path, "train.steps=70", "~data.mix.c", bad)
    assert run.events("rollback")[0]["step"] < 64
    assert "[source a]" in (run.path / "spikes/0001.txt").read_text()
    steps = run.steps()
    assert sequences(steps[64])["c"] == sequences(steps[70])["c"] == 38
    assert sum(sequences(steps[70]).values()) * SEQUENCE == steps[70]["tokens"]

    # Without c's tokens the run goes on, but its earlier steps cannot be made again.
    shutil.rmtree(texts / "cache")
    ftgpt("resume", run.path, "train.steps=71")
    assert "data.mix.c.path=PATH" in ftgpt("replay", run.path, status=2)
    ftgpt("branch", run.path, texts / "early", "--step", 0)
    assert "data.mix.c.path=PATH" in ftgpt("resume", texts / "early", status=2)
    status = json.loads(ftgpt("status", texts / "early", "--json"))
    assert status["state"] == "stopped", "a refused launch leaves the run where it was"
    moved = write_text(texts / "moved.txt", words=1100, seed=2)
    again = ["--into", texts / "again", "--nproc", 1, f"data.mix.c.path={moved}"]
    assert "The runs are equal" in ftgpt("replay", run.path, *again)


@pytest.mark.job
def test_a_phase_with_harder_data_is_no_spike(ftgpt, mix, texts):
    (texts / "easy.txt").write_text("ab" * 2000)
    only_easy = [*source(texts, "easy", 1), *(f"data.mix.{name}.weight=0" for name in "abc")]
    settings = ["launch.nproc=1", "train.steps=70", "optim.lr=0.02", "eval.every=0"]
    phases = "data.phases=[{step: 60, weights: {easy: 0, a: 1}}]"
    ftgpt("train", *mix, *only_easy, *settings, phases, f"run.dir={texts / 'run'}")
    run = ft.RunDir(texts / "run")
    assert min(run.steps()[step]["loss"] for step in (60, 61, 62)) > run.steps()[59]["loss"] + 2
    assert not run.events("spike")


@pytest.mark.job
def test_a_resume_refuses_what_would_change_a_source_and_changes_nothing(ftgpt, mix, texts):
    run = ft.RunDir(texts / "run")
    phases = "data.phases=[{step: 2, weights: {a: 1}}]"
    command = [*mix, "launch.nproc=1", f"run.dir={run.path}", phases]
    ftgpt("train", *command, "train.steps=2")
    (texts / "short.txt").write_text("too short")
    (texts / "binary.txt").write_bytes(bytes(range(256)) * 9)

    def files():
        return {f: f.read_bytes() for f in run.path.rglob("*.*") if f.is_file()}

    before = files()
    for overrides, message in [
        ([f"data.mix.a.path={texts}/d.txt"], "source a has other tokens than before"),
        (["data.mix.b.val_fraction=0.2"], "Set data.mix.b.val_fraction=0.05"),
        (source(texts, "short", 1), "source short: the corpus is too small"),
        (source(texts, "binary", 1), "use data.mix.binary.source=tokens"),
        (source(texts, "missing", 1), "data.mix.missing.path: found no files"),
        (["data.mix.typo.weight=1"], "has no source typo, only a, b, c"),
        (["~data.mix.a"], "there is no source a, only b, c"),
        (["data=shakespeare"], "cannot be used here"),
        (["data.val_split=end"], "data.val_split was spread"),
    ]:
        assert message in ftgpt("resume", run.path, "train.steps=3", *overrides, status=2)
    single = ["data=text", f"data.path={texts}/a.txt", f"run.dir={run.path}"]
    assert "lacks data=mix" in ftgpt("train", *single, status=2)
    assert files() == before

    # `train` keeps a source, and the phases, that its command leaves out.
    without_c = [override for override in command if ".c." not in override and override != phases]
    refused = ftgpt("train", *without_c, "train.steps=3", "data.mix.a.weight=9", status=2)
    assert "data.mix.a.weight would have no effect, because the phase of step 2" in refused
    assert "data.mix.c.weight=2.0" in ftgpt("train", *without_c, "train.steps=3")
    assert jsonl.read(run.decisions_file)[-1]["settings"] == {"train.steps": 3}
    output = ftgpt("resume", run.path, "train.steps=4", "data.phases=[{step: 4, weights: {b: 1}}]")
    assert "the weights are {a: 5.0, b: 1.0, c: 2.0}" in output
    assert "repeat the earlier ones: [{step: 2, weights: {a: 1.0}}]" in output


A = ["data=mix", "+data.mix.a.path=a", "+data.mix.a.weight=1"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data=mix"], "data=mix needs sources"),
        (A[1:], "data.mix needs data=mix"),
        (A[:2], "the source a needs a weight"),
        ([*A, "data.mix.a.weight=-1"], "data.mix.a.weight must be a finite number, 0 or more"),
        ([*A, "data.mix.a.weight=nan"], "data.mix.a.weight must be a finite number"),
        ([*A, "data.mix.a.weight=inf"], "data.mix.a.weight must be a finite number"),
        ([*A, "data.mix.a.weight=heavy"], "data.mix.a.weight"),
        ([*A, "data.mix.a.weight=0"], "every source has weight 0 at step 1"),
        ([*A, "data.mix.a.wieght=1"], "unknown key data.mix.a.wieght"),
        ([*A, "data.mix.a.format=xml"], "data.mix.a.format must be"),
        ([*A, "data.mix.a.subset=x"], "add data.mix.a.source=hub"),
        ([*A, "data.mix.a.source=mix"], "data.mix.a.source must be"),
        ([*A, "+data.mix.2nd.path=b"], "a source's name must be"),
        ([*A, "data.path=b"], "each source has its own data.path"),
        ([*A, "data.tokenizer=char"], "another alphabet"),
        ([*A, "data.phases=[{step: 5, weights: {b: 1}}]"], "there is no source b, only a"),
        ([*A, "data.phases=[{step: 5, weights: {a: 0}}]"], "weight 0 at step 5"),
        ([*A, "data.phases=[{step: 5, weights: {a: -1}}]"], "a must have a finite weight"),
        ([*A, "data.phases=[{step: 0, weights: {a: 1}}]"], "must be above 0, and must rise"),
        ([*A, "data.phases=[{step: 5}]"], "each of data.phases must be"),
        ([*A, "data.phases=[{step: 5, weight: {a: 1}}]"], "each of data.phases must be"),
        (["data.phases=[{step: 5, weights: {a: 1}}]"], "data.phases needs data=mix"),
        (["optim.muon_momentum=0.9"], "needs optim.name=muon"),
    ],
)
def test_a_bad_mixture_is_refused_by_name(overrides, message, capsys):
    assert call_train(overrides) == 2
    assert message in capsys.readouterr().err


def test_a_sources_path_is_taken_as_typed(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    whole = command_line.parse(["data=mix", "data.mix={z: {path: p, weight: 2}}", "~data.phases"])
    assert whole.data.weights_at(1) == {"z": 2}
    config = command_line.parse([*A, "+data.mix.a.path=~/café (1)/2024_01/*.txt"])
    assert config.data.mix["a"].path == "~/café (1)/2024_01/*.txt"


def test_sources_must_share_a_tokenizer(ftgpt, mix, texts):
    prepared = (
        ftgpt(
            "prepare",
            "data=text",
            f"data.path={texts}/d.txt",
            "data.tokenizer=char",
            f"data.cache_dir={texts}/cache",
        )
        .split(" in ")[1]
        .split()[0]
    )
    with_chars = [*mix, f"+data.mix.d.path={prepared}", "+data.mix.d.weight=1"]
    assert "a and d have different tokenizers" in ftgpt("prepare", *with_chars, status=2)
    assert "another tokenizer" in ftgpt("prepare", *with_chars, "data.tokenizer=byte", status=2)
    output = ftgpt("prepare", *with_chars, f"data.tokenizer={prepared}/tokenizer.json")
    assert output.count("fingerprint") == 4

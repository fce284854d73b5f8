"""What users have stored must open in every later version. Never regenerate these fixtures."""

import json
import lzma
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import frozen_runs
import pytest
import xxhash
from support import ROOT, call_train, field

import data
import ft
from bench.workspace import environment_with
from configs import Config, keys
from data.reading import Reading
from ft import harness
from ft.checkpoint.tiers.storage import Storage
from ft.guard.record import SpikeRecord
from ft.records.decisions import read_history

pytestmark = pytest.mark.job

DIGEST = "42725804bceadbc2f84b195fc37d3ffcb58ea453e20b683b3c46c0306c1da5de"


def open_copy(name, tmp_path, monkeypatch):
    """Returns the run, and the overrides that resume it."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures" / name, tmp_path / "copy"))
    run = ft.RunDir("run")
    fixed = keys.stored_values(run.first_config(), keys.Kind.FIXED)
    command = [f"{key}={value}" for key, value in fixed.items() if value is not None]
    command += ["run.dir=run", "train.device=cpu", f"checkpoint.memory_dir={tmp_path}"]
    return run, [*command, "eval.every=0", "eval.sample_tokens=0", "wandb.mode=disabled"]


def test_a_run_a_checkpoint_and_a_corpus_of_format_1(tmp_path, monkeypatch):
    run, command = open_copy("format1", tmp_path, monkeypatch)
    command += ["data=tokens", "data.path=corpus", "launch.nproc=3", "parallel.min_unit_mb=4"]
    assert call_train([*command, "train.steps=2"]) == 0
    assert field(run, "finish", "digest")[-1] == Storage.last_used_by(run).digest(2) == DIGEST
    stored = harness.final_state(run.path)

    # With no learning rate the weights must come through as they are, on any processor.
    assert call_train([*command, "train.steps=3", "optim.lr=0"]) == 0
    resumed = harness.final_state(run.path)
    assert all(resumed[name].equal(stored[name]) for name in stored if name.startswith("model."))
    assert resumed["optim.state.wte.weight.step"] == 3
    assert run.steps()[3]["tokens"] == 3 * 16 * 4


def open_llama(tmp_path, monkeypatch):
    run, command = open_copy("format1-decisions", tmp_path, monkeypatch)
    command += ["model=llama", "data=text", "data.path=notes.jsonl", "data.cache_dir=cache"]
    command += ["train.global_batch=4", "train.micro_batch=1", "elastic.batch=per_rank"]
    return run, [*command, "spike.skip=[[10,14]]", "launch.nproc=1"]


def test_a_llama_of_format_1_with_a_resize_a_skip_and_a_triage(tmp_path, monkeypatch, ftgpt):
    run, command = open_llama(tmp_path, monkeypatch)
    assert Storage.last_used_by(run).digest(8).startswith("11bd3f13893c87e619e2b0ef43d12c91")
    assert "corruption" in ftgpt("report", "run") + (run.path / "report.html").read_text()
    stored = harness.final_state(run.path)

    assert call_train([*command, "train.steps=6", "optim.lr=0"]) == 0
    resumed = harness.final_state(run.path)
    assert all(resumed[name].equal(stored[name]) for name in stored if name.startswith("model."))
    assert field(run, "restore")[-1] == 8
    # Six steps' worth of sequences at half the batch, and the four that were skipped.
    assert Storage.last_used_by(run).manifest(10).values["stream.position"] == 6 * 4 + 4


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("generations/000002.json", '"decisions": 1', '"decisions": 0'),
        ("generations/000002.json", '"decisions": 1', '"decisions": 9'),
        ("decisions.jsonl", '"end": 14', '"end": 15'),
        ("decisions.jsonl", '"differs": 4}\n', '"differs": 4}'),
        ("environment.json", '"run_id": "7', '"run_id": "6'),
        ("environment.json", '"config_sha256": "0', '"config_sha256": "1'),
    ],
)
def test_damage_to_records_with_no_checksum_is_named(tmp_path, monkeypatch, capsys, name, old, new):
    run, command = open_llama(tmp_path, monkeypatch)
    file = run.path / name
    file.write_text(file.read_text().replace(old, new))
    assert call_train([*command, "train.steps=6"]) == 2
    assert file.name in capsys.readouterr().err
    assert not (run.path / "generations" / "000003.json").exists()


def test_a_run_keeps_the_tokens_that_the_release_misread(tmp_path, monkeypatch, capsys):
    """The release took the test file, the validation file and a Git LFS pointer for training."""
    run, command = open_copy("format1-misread", tmp_path, monkeypatch)
    command += ["data=text", "data.path=splits", "data.cache_dir=cache", "launch.nproc=1"]
    command += ["train.global_batch=4", "train.micro_batch=4", "train.steps=3"]
    shutil.rmtree("cache")
    assert call_train(command) == 0
    assert field(run, "restore") == [2]
    assert field(run, "finish")[-1] == 3

    # The cache now has that corpus again, and a new run must not take it.
    assert call_train([*command, "run.dir=new"]) == 2
    assert "notes.txt cannot be read as text: it is a Git LFS pointer" in capsys.readouterr().err


def folder_of_the_release(config):
    """Where the release keeps the corpus of one text file. A copied file has other times."""
    file = Path(config.path).resolve()
    status = file.stat()
    stamp = [str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    recipe = json.dumps([1, [[stamp], "auto", "text"], "byte", None])
    return Path(config.cache_dir, f"text-{xxhash.xxh3_64_hexdigest(recipe.encode())}").resolve()


@pytest.mark.parametrize(
    ("source", "path", "fingerprint", "now"),
    [
        ("text", "splits", "4207acb5fc384f64483e68025d559e37", "Git LFS"),
        ("text", "dump", "d4e4294699279d795b424466ff00fbe6", "JSON Lines"),
        ("tokens", "ids.pkl", "a5a83951d9d6cfb5d9732255e6c0d9f4", "a pickle"),
        ("tokens", "arrays", "c0693476b38844523205b0adabf9637f", "mask.bin says which tokens"),
    ],
)
def test_only_version_1_reads_as_the_release_did(
    tmp_path, monkeypatch, source, path, fingerprint, now
):
    """The fingerprints are those that the release gave."""
    open_copy("format1-misread", tmp_path, monkeypatch)
    config = data.DataConfig(source, path, cache_dir="cache")
    assert data.prepare(config, reading=Reading(version=1)).fingerprint == fingerprint
    with pytest.raises(data.CorpusError, match=now):
        data.prepare(config)


def test_version_2_takes_a_corpus_of_the_release_only_if_it_was_read_rightly(tmp_path, monkeypatch):
    open_copy("format1-misread", tmp_path, monkeypatch)
    [prepared] = Path("cache").glob("text-*")
    Path("plain.txt").write_bytes(b"text")
    Path("packed.txt").write_bytes(lzma.compress(b"text"))
    for path, is_taken in ("plain.txt", True), ("packed.txt", False):
        config = data.DataConfig("text", path, cache_dir="cache")
        old = shutil.copytree(prepared, folder_of_the_release(config))
        assert data.prepare(config, reading=Reading(version=1)).folder == old
        assert (data.prepare(config, reading=Reading(version=2)).folder == old) == is_taken
        assert data.prepare(config).folder != old


@pytest.mark.parametrize("release", ["28b4a7b", "3da6c19"])
def test_half_done_runs_end_with_the_bytes_that_their_release_gave(tmp_path, release):
    """With another torch or other kernels the bits must differ, and only the losses can agree."""
    with tarfile.open(ROOT / f"tests/fixtures/half-done-{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    command = [sys.executable, frozen_runs.__file__]
    env = environment_with() | frozen_runs.PORTABLE
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

    expected = json.loads((tmp_path / "expected.json").read_text())
    ended = json.loads((tmp_path / "ended.json").read_text())
    for name, run in expected["runs"].items():
        assert ended["runs"][name]["restored"] == run["restored"], name
        assert ended["runs"][name]["losses"] == pytest.approx(run["losses"], rel=1e-5), name
    if ended["arithmetic"] != expected["arithmetic"]:
        pytest.skip("the losses agree, but torch rounds differently here, so no digest is compared")
    assert ended == expected


def test_a_reading_of_a_later_version_is_refused():
    with pytest.raises(data.CorpusError, match="a later ftgpt"):
        Reading.from_record({"version": Reading().version + 1})


def test_records_of_format_2():
    run = ft.RunDir(ROOT / "tests/fixtures/format2")
    assert run.environment()["data"] == {"fingerprint": "3f"}
    assert run.first_config() == {"seed": 1}
    assert read_history(run).settings({"lr": 0.1}) == {"lr": 0.05}
    assert SpikeRecord.load(run, 1).fingerprint == "5.5 nan"


def test_every_released_key_keeps_its_default_and_its_kind():
    """A run whose config.yaml lacks a key gets today's default, so a new one would change it."""
    released = json.loads((ROOT / "tests/fixtures/released-keys.json").read_text())
    for arch, expected in released.items():
        defaults = keys.keys_added_since({"model": {"arch": arch}}) | {"model.arch": arch}
        # New runs have had another default since before the release. Old ones are given this one.
        defaults |= {"parallel.loss": Config().parallel.loss}
        if "parallel.replicas" in expected:  # it is a decision only under `native`
            expected["parallel.replicas"][1] = "operational"
        assert {key: [defaults[key], keys.kind_of(key).value] for key in expected} == expected

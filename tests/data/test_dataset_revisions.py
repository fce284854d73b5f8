"""A run reads a Hub dataset at the commit that its first launch got."""

import dataclasses
import shutil
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest
from support import tokens

import data
import ft
from configs import Config
from data import CorpusError, DataConfig, SourceConfig
from data.reading import Reading
from ftgpt import corpora, source_records
from ftgpt.stored_run import StoredRun

FIRST, SECOND = "1" * 40, "2" * 40


@pytest.fixture
def hub(monkeypatch):
    """A Hub with two commits. `branches` is None while it cannot be asked."""
    hub = SimpleNamespace(branches={None: FIRST, "next": SECOND}, texts={FIRST: "a", SECOND: "b"})

    def dataset_info(name, revision, timeout):
        return SimpleNamespace(sha=hub.branches[revision])

    def load_dataset(name, subset, split, revision, streaming):
        return [{"text": hub.texts[hub.branches.get(revision, revision)]}]

    monkeypatch.setattr(huggingface_hub, "dataset_info", dataset_info)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return hub


@pytest.mark.parametrize("is_mixture", [False, True])
def test_a_run_keeps_its_commit_after_the_hub_and_the_cache_have_changed(hub, tmp_path, is_mixture):
    config = DataConfig("hub", "owner/name", cache_dir=str(tmp_path / "cache"))
    if is_mixture:
        mix = {"web": SourceConfig(1, "hub", "owner/name")}
        config = dataclasses.replace(config, source="mix", path=None, mix=mix)
    run = ft.RunDir(tmp_path / "run")
    run.path.mkdir()
    first = corpora.open_for_run(config, run, None)
    run.create(dataclasses.asdict(Config(data=config)), {"data": corpora.identity(first)})
    if is_mixture:
        source_records.write(run, {}, first, config)
        # `ftgpt resume` opens the recorded folder, and must record the same commit again.
        resumed = corpora.open_for_run(config, run, StoredRun.read(run), config)
        source_records.write(run, {}, resumed, config)

    hub.branches[None] = SECOND
    shutil.rmtree(config.cache_dir)
    assert corpora.open_for_run(config, run, StoredRun.read(run)).read(0, 1).tolist() == [*b"a"]
    new = ft.RunDir(tmp_path / "new")
    assert corpora.open_for_run(config, new, None).read(0, 1).tolist() == [*b"b"]


def test_a_prepared_dataset_needs_no_hub_and_another_revision_can_be_named(hub, prepare):
    first = prepare("owner/name", "hub")
    assert first.reading.revisions == {"datasets/owner/name@main": FIRST}
    assert tokens(prepare("owner/name", "hub", revision="next")) == [*b"b", 256]
    assert tokens(prepare("owner/name", "hub", revision=SECOND)) == [*b"b", 256]
    hub.branches = None
    again = prepare("owner/name", "hub")
    assert (again.folder, again.reading) == (first.folder, first.reading)


def test_a_refused_commit_is_not_kept(hub, prepare):
    hub.texts[FIRST] = None
    with pytest.raises(CorpusError, match="row 1 holds None"):
        prepare("owner/name", "hub")
    hub.branches[None] = SECOND
    assert tokens(prepare("owner/name", "hub")) == [*b"b", 256]


def test_a_dataset_that_the_release_has_prepared_is_not_fetched_again(hub, tmp_path):
    config = DataConfig("hub", "owner/name", cache_dir=str(tmp_path))
    old = data.prepare(config, reading=Reading(version=1))
    hub.branches = None
    assert data.prepare(config, reading=Reading(version=2)).folder == old.folder

"""A corpus returns the tokens of its fingerprint, or an error whose advice works."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from support import ROOT, flip_bit, private_namespace, tokens, write_text

import data
from data import CorpusError, tokenizing
from data.block_hashes import BLOCK_TOKENS
from data.config import CacheClearedError
from data.shard import CHUNK_TOKENS, Shard

TRAIN = np.random.default_rng(0).integers(300, size=3 * BLOCK_TOKENS + 5, dtype="<u2")
VAL = TRAIN[:100][::-1]
FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def large(monkeypatch):
    """Every corpus counts as too large to be read in full when it is opened."""
    monkeypatch.setattr(data.corpus, "REHASH_UP_TO_BYTES", 0)


@pytest.fixture
def files(tmp_path):
    folder = tmp_path / "files"
    folder.mkdir()
    TRAIN.tofile(folder / "train.bin")
    VAL.tofile(folder / "val.bin")
    return folder


def overwrite(file):
    """Changes the last token in place, and leaves the size and the times as they were."""
    before = file.stat()
    flip_bit(file, -2)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_over(file):
    other = Path(shutil.copy2(file, file.with_name(".other")))
    overwrite(other)
    other.replace(file)


def cut(file):
    os.truncate(file, 2)


CHANGES = [overwrite, rename_over, cut, Path.unlink]


def test_a_read_may_span_blocks_chunks_and_files(prepare, files):
    train = np.resize(TRAIN, CHUNK_TOKENS + BLOCK_TOKENS + 3)
    train.tofile(files / "train.bin")
    corpus = prepare(files, "tokens")
    expected = [*train.tolist(), *VAL.tolist()]
    assert tokens(corpus) == expected
    for edge in BLOCK_TOKENS, CHUNK_TOKENS, len(train):
        for start, end in (edge - 2, edge), (edge - 2, edge + 2), (edge, edge + 2):
            assert corpus.read(start, end - start).tolist() == expected[start:end]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["train.bin", "val.bin"])
def test_a_changed_token_file_is_named_until_it_is_put_back(prepare, files, name, change):
    corpus = prepare(files, "tokens")
    expected, original = tokens(corpus), (files / name).read_bytes()
    change(files / name)
    with pytest.raises(CorpusError, match=f"{files / name} .* Put the original file back"):
        tokens(corpus)
    (files / name).write_bytes(original)
    assert tokens(corpus) == expected
    assert prepare(files, "tokens").fingerprint == corpus.fingerprint


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_shard_is_named_and_only_the_cache_is_to_be_deleted(prepare, tmp_path, change):
    text = write_text(tmp_path / "text.txt")
    cached = prepare(text)
    given = prepare(cached.folder, "tokens")
    expected, shard = tokens(cached), Path(cached.shards[0].path)
    change(shard)
    with pytest.raises(CorpusError, match=f"{shard} .* Restore it from a copy"):
        tokens(given)
    with pytest.raises(CorpusError, match=f"{shard} .* Delete that folder"):
        tokens(cached)
    shutil.rmtree(cached.folder)
    assert tokens(prepare(text)) == expected


def test_tokens_that_were_read_do_not_change_with_the_file(prepare, files):
    corpus = prepare(files, "tokens")
    checked = corpus.block_hashes.read(1, 0, len(VAL))
    overwrite(files / "val.bin")
    assert checked.tolist() == VAL.tolist()


@pytest.mark.parametrize("source", ["text", "tokens"])
def test_a_cleared_cache_is_told_from_damage(prepare, files, tmp_path, source):
    path = files if source == "tokens" else write_text(tmp_path / "text.txt")
    corpus = prepare(path, source)
    expected = tokens(corpus)
    shutil.rmtree(tmp_path / "cache")
    for use in lambda: tokens(corpus), corpus.tokenizer:
        with pytest.raises(CacheClearedError, match=r"data\.cache_dir was cleared"):
            use()
    assert tokens(prepare(path, source)) == expected


def test_the_hashes_of_other_tokens_do_not_vouch_for_them(prepare, files):
    ours = prepare(files, "tokens")
    overwrite(files / "train.bin")
    theirs = prepare(files, "tokens", cache="other")
    shutil.copy(theirs.block_hashes.path, ours.block_hashes.path)
    with pytest.raises(CorpusError, match="belongs to other tokens"):
        tokens(ours)


@pytest.mark.parametrize("change", CHANGES)
def test_damaged_hashes_are_not_blamed_on_the_tokens(prepare, files, change):
    corpus = prepare(files, "tokens")
    expected, file = tokens(corpus), corpus.block_hashes.path
    change(file)
    with pytest.raises(CorpusError, match=f"^{file} ") as raised:
        tokens(corpus)
    if "Delete that file" in str(raised.value):
        file.unlink()
    assert tokens(prepare(files, "tokens")) == expected


@pytest.mark.parametrize("key", ["tokens", "vocab_size", "held_out", "fingerprint"])
def test_a_damaged_index_is_noticed_however_large_the_corpus(prepare, files, large, key):
    index = prepare(files, "tokens").folder / "corpus.json"
    fields = json.loads(index.read_text())
    fields[key] = "0" * 32 if key == "fingerprint" else fields[key] + 1
    index.write_text(json.dumps(fields))
    with pytest.raises(CorpusError, match=str(index)):
        prepare(files, "tokens")


def test_a_trillion_tokens_are_opened_read_and_pickled_like_a_few(prepare, files, monkeypatch):
    """The files are sparse, and only the first block has its hash."""
    small = prepare(files / "train.bin", "tokens")
    first_hash = np.fromfile(small.block_hashes.path, "<u8", 1)[0]
    count = 10**12
    os.truncate(files / "train.bin", 2 * count)
    shard = Shard(str(files / "train.bin"), "<u2", count)
    huge = data.Corpus(small.folder, count, count, small.vocab_size, "0" * 32, (shard,))
    (huge.folder / "corpus.json").write_text(huge.index())
    key = np.uint64(int(huge.block_hashes.path.stem.rpartition("-")[2], 16))
    np.array([first_hash, first_hash ^ key]).tofile(huge.block_hashes.path)
    os.truncate(huge.block_hashes.path, 16 * -(-count // BLOCK_TOKENS))

    counts, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: counts.append(args[1]) or pread(*args))
    opened = data.Corpus.open(huge.folder)
    assert opened.read(7, 1025).tolist() == TRAIN[7:1032].tolist()
    assert sum(counts) == 2 * BLOCK_TOKENS + 16
    assert len(pickle.dumps(opened)) < 2000


def test_a_preparation_does_not_resume_on_a_shard_that_has_lost_tokens(
    prepare, tmp_path, monkeypatch
):
    text = write_text(tmp_path / "text.txt")
    monkeypatch.setattr(tokenizing, "_MAX_PIECES_IN_BATCH", 1)
    shutil.copy(text, tmp_path / "text2.txt")
    corpus = prepare(tmp_path / "*.txt")
    (corpus.folder / "corpus.json").unlink()
    (corpus.folder / "progress.json").write_text(json.dumps([1, corpus.tokens // 2]))
    Path(corpus.shards[0].path).unlink()
    assert prepare(tmp_path / "*.txt").fingerprint == corpus.fingerprint


# A corpus that was stored without block hashes


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(FIXTURES / "format1/corpus", tmp_path / "old")


def test_the_stored_hashes_of_format_1_are_used_and_are_what_is_written(prepare, old, tmp_path):
    [stored] = (FIXTURES / "block-hashes1").iterdir()
    corpus = prepare(old, "tokens")
    assert corpus.block_hashes.path == old / stored.name
    assert corpus.block_hashes.path.read_bytes() == stored.read_bytes()
    assert (old / "corpus.json").read_text() == (
        FIXTURES / "format1/corpus/corpus.json"
    ).read_text()
    assert tokens(corpus) == np.fromfile(old / "tokens-00000.bin", "<u2").tolist()


def test_changed_tokens_get_no_hashes(prepare, old, large):
    overwrite(old / "tokens-00000.bin")
    with pytest.raises(CorpusError, match=r"tokens-00000\.bin does not match the fingerprint"):
        prepare(old, "tokens")
    assert not [*old.glob("*.xxh3"), *old.glob("*.partial")]


def test_a_change_in_the_unused_bits_of_a_wide_file_gets_no_hashes(prepare, tmp_path):
    np.save(tmp_path / "wide.npy", TRAIN.astype("<u4"))
    corpus = prepare(tmp_path / "wide.npy", "tokens")
    corpus.block_hashes.path.unlink()
    flip_bit(tmp_path / "wide.npy")
    with pytest.raises(CorpusError, match=r"wide\.npy has changed"):
        data.Corpus.open(corpus.folder)


# This script opens the corpus argv[1] with the cache argv[2].
OPEN = """
import logging, sys
import data
logging.basicConfig(level="INFO", stream=sys.stdout)
corpus = data.prepare(data.DataConfig("tokens", sys.argv[1], cache_dir=sys.argv[2]))
print("sum", corpus.read(0, corpus.tokens).sum())
"""


@pytest.mark.job
def test_nodes_that_start_at_once_on_a_read_only_corpus_hash_it_once(old, tmp_path):
    read_only = private_namespace("--mount", f"mount --bind -o ro {old} {old}")
    cache = tmp_path / "cache"
    [stored] = (FIXTURES / "block-hashes1").iterdir()
    command = [*read_only, sys.executable, "-c", OPEN, old, cache]
    with FileLock((cache / stored.name).with_suffix(".lock")):
        nodes = [
            subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) for _ in "ab"
        ]
        for node in nodes:
            assert "waiting for another process" in node.stdout.readline()
    output = "".join(node.communicate()[0] for node in nodes)
    assert output.count("hashing the tokens") == 1
    total = np.fromfile(old / "tokens-00000.bin", "<u2").sum()
    assert re.findall(r"sum (\d+)", output) == [str(total)] * 2
    assert (cache / stored.name).read_bytes() == stored.read_bytes()

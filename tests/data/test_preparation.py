"""From a source to a corpus: the cache, the tokenizers, and resuming after a kill."""

import functools
import hashlib
import http.server
import json
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import torch
from support import ROOT, flip_bit, tokens, write_text

from data import CorpusError, tokenizing
from data.readers import text


@pytest.fixture
def file(tmp_path):
    return write_text(tmp_path / "text.txt")


def test_each_file_is_a_document_across_shards(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "SHARD_TOKENS", 3)
    folder = tmp_path / "in"
    folder.mkdir()
    for name, content in {"2": "é!", "1": "abcd", "3": ""}.items():
        (folder / name).write_text(content, encoding="utf-8")
    corpus = prepare(folder)
    assert tokens(corpus) == [97, 98, 99, 100, 256, 195, 169, 33, 256]
    assert len(corpus.shards) == 3
    assert corpus.read(2, 5).tolist() == [99, 100, 256, 195, 169]
    assert tokens(prepare(folder, max_tokens=4)) == [97, 98, 99, 100]
    assert tokens(prepare(folder, tokenizer="char")) == [1, 2, 3, 4, 6, 5, 0, 6]
    assert prepare(corpus.folder, source="tokens") == corpus


def test_the_cache_is_used_until_the_text_changes(prepare, file):
    first = prepare(file)
    written = Path(first.shards[0].path).stat().st_mtime_ns
    assert prepare(file) == first
    assert Path(first.shards[0].path).stat().st_mtime_ns == written

    before = file.stat()
    flip_bit(file, 0)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert prepare(file).fingerprint != first.fingerprint


@pytest.mark.skipif(not torch.__version__.startswith("2.13.0"), reason="needs the locked torch")
def test_the_default_corpus_is_the_same_for_everyone(prepare):
    assert prepare(source="torch").fingerprint == "49f2dedcce47eef9fdfc5f82ec9f1d78"


@pytest.fixture
def bpe(file, tmp_path):
    """A BPE tokenizer. Its saved copy, bpe.json, asks for truncation, which we must ignore."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(file)], 300, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.enable_truncation(16)
    tokenizer.save(str(tmp_path / "bpe.json"))
    tokenizer.no_truncation()
    return tokenizer


def test_a_tokenizer_file_gives_the_tokens_of_the_uncut_text(
    prepare, file, bpe, tmp_path, monkeypatch
):
    monkeypatch.setattr(text, "PIECE_CHARS", 100)
    corpus = prepare(file, tokenizer=str(tmp_path / "bpe.json"))
    assert tokens(corpus) == [*bpe.encode(file.read_text(encoding="utf-8")).ids, 0]


@pytest.mark.parametrize("name", ["byte", "char", "bpe.json"])
def test_the_end_of_text_marker_as_text_stays_text(prepare, bpe, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    content = "a <|endoftext|> b"
    (tmp_path / "marker.txt").write_text(content)
    corpus = prepare("marker.txt", tokenizer=name)
    tokenizer = corpus.tokenizer()
    assert tokens(corpus).index(tokenizer.end_of_text) == corpus.tokens - 1
    assert tokenizer.decode(tokens(corpus)) == content


def test_ids_above_65535_round_trip(prepare, tmp_path):
    content = "".join(map(chr, range(0x10000, 0x10000 + 70_000)))
    (tmp_path / "wide.txt").write_text(content, encoding="utf-8")
    corpus = prepare(tmp_path / "wide.txt", tokenizer="char")
    assert tokens(corpus) == list(range(70_001))
    assert corpus.tokenizer().decode(tokens(corpus)) == content


def test_parquet_through_datasets(prepare, tmp_path):
    folder = tmp_path / "set[1]"  # the brackets must not be taken for a glob
    folder.mkdir()
    for name, rows in {"a": ["NA", "007"], "b": ["", "\ufeffx"]}.items():
        table = pyarrow.table({"text": rows, "other": ["y", None]})
        pyarrow.parquet.write_table(table, folder / f"{name}.parquet")
    assert tokens(prepare(folder, "hub")) == [*b"NA", 256, *b"007", 256, *b"x", 256]
    assert tokens(prepare(folder, "hub", max_tokens=4)) == [*b"NA", 256, *b"0"]
    with pytest.raises(CorpusError, match=r"data\.field=body is none of text, other"):
        prepare(folder, "hub", field="body")
    with pytest.raises(CorpusError, match="row 2 holds None"):
        prepare(folder, "hub", field="other")


def test_a_download_must_match_its_checksum(prepare, file):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=file.parent)
    checksum = hashlib.sha256(file.read_bytes()).hexdigest()
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{file.name}"
        with pytest.raises(CorpusError, match=f"its sha256 is {checksum}"):
            prepare(url=url, sha256="0" * 64)
        fetched = prepare(url=url, sha256=checksum)
        server.shutdown()
    assert fetched.fingerprint == prepare(file).fingerprint
    assert prepare(url=url, sha256=checksum) == fetched  # from the cache, as the server has stopped


# This script prepares the file argv[1] in the cache argv[2]. It prints one character for each batch
# that it writes, and kills itself after batch number argv[3].
PREPARE = """
import itertools, os, sys
import data
from data.readers import text
from data import drafts, tokenizing
tokenizing.PIECE_CHARS = text.PIECE_CHARS = 100
tokenizing.SHARD_TOKENS = 1000
tokenizing.PROGRESS_EVERY_S = 0
write = drafts.ShardDrafts.write_batch
batches = itertools.count(1)
def counted(*args):
    write(*args)
    os.write(1, b"x")
    if next(batches) == int(sys.argv[3]):
        os.kill(os.getpid(), 9)
drafts.ShardDrafts.write_batch = counted
data.prepare(data.DataConfig("text", sys.argv[1], cache_dir=sys.argv[2]))
"""


@pytest.mark.job
def test_after_a_kill_one_of_two_processes_does_only_the_remaining_work(prepare, file, tmp_path):
    def start(dies_at):
        command = [sys.executable, "-c", PREPARE, file, tmp_path / "cache", str(dies_at)]
        return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE)

    killed = start(dies_at=50)
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    both = [start(dies_at=0), start(dies_at=0)]
    written = sorted(len(process.communicate()[0]) for process in both)
    assert [process.returncode for process in both] == [0, 0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "PIECE_CHARS", 100)
        patch.setattr(tokenizing, "PIECE_CHARS", 100)
        batches = len(list(tokenizing._batches(text.read_document(file, raw_bytes_ok=False))))
    assert written == [0, batches - 49]  # batch 50 was written, but not recorded
    assert prepare(file).shard_tokens == 1000
    assert prepare(file).fingerprint == prepare(file, cache="undisturbed").fingerprint


def test_memory_does_not_grow_with_one_huge_line(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    (tmp_path / "line.txt").write_bytes(b"x" * 50_000_000)
    tracemalloc.start()
    try:
        assert prepare(tmp_path / "line.txt").tokens == 50_000_001
        assert tracemalloc.get_traced_memory()[1] < 15_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "damage",
    [
        lambda corpus: flip_bit(Path(corpus.shards[0].path)),
        lambda corpus: Path(corpus.shards[0].path).unlink(),
        lambda corpus: Path(corpus.shards[0].path).write_bytes(b"\0\0"),
        lambda corpus: (corpus.folder / "corpus.json").write_text("[]"),
        lambda corpus: (corpus.folder / "tokenizer.json").write_text(""),
    ],
)
def test_a_damaged_corpus_is_named(prepare, file, damage):
    corpus = prepare(file)
    damage(corpus)
    with pytest.raises(CorpusError, match=f"{corpus.folder} is damaged"):
        prepare(file)


def test_a_later_format_is_refused(prepare, file):
    index = prepare(file).folder / "corpus.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 2}))
    with pytest.raises(CorpusError, match="has format 2"):
        prepare(file)


def test_a_folder_of_parquet_gives_only_the_split_asked_for(prepare, tmp_path):
    for split in "train", "test":
        pyarrow.parquet.write_table(
            pyarrow.table({"text": [split]}), tmp_path / f"{split}-0.parquet"
        )
    assert tokens(prepare(tmp_path, "hub")) == [*b"train", 256]
    assert tokens(prepare(tmp_path, "hub", split="test")) == [*b"test", 256]
    with pytest.raises(CorpusError, match="split=dev"):
        prepare(tmp_path, "hub", split="dev")


def test_the_char_tokenizer_accepts_a_new_character_after_max_tokens(prepare, tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    (folder / "a").write_text("ab" * 10)
    (folder / "b").write_text("é", encoding="utf-8")
    assert tokens(prepare(folder, tokenizer="char", max_tokens=3)) == [0, 1, 0]


def test_our_own_output_is_never_taken_for_text(prepare, file, tmp_path):
    with pytest.raises(CorpusError, match="which ftgpt writes to"):
        prepare(tmp_path)
    assert prepare(tmp_path, cache=".hidden").fingerprint == prepare(file).fingerprint

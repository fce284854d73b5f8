"""Preparing in a cache that nodes share: stale answers, locks that do not hold, frozen holders."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, tokens, write_text

from data import drafts, tokenizing
from data.readers import text
from ft.base import lease

# This script prepares the file argv[1] in the cache argv[2], on the node argv[3]. Its lock holds
# only on that node. Before batch number argv[4] it says so, and then freezes or waits for a line.
NODE = """
import itertools, logging, os, signal, socket, sys
import data, filelock
from data import drafts, tokenizing
from ft.base import lease
from data.readers import text
_, path, cache, node, batch, how = sys.argv
logging.basicConfig(level="INFO", stream=sys.stdout, format="%(message)s")
tokenizing.PIECE_CHARS = text.PIECE_CHARS = 500
tokenizing.SHARD_TOKENS = 1000
tokenizing.PROGRESS_EVERY_S = 0
lease.RENEW_EVERY_S = 0.01
socket.gethostname = lambda: node.partition("/")[0]
lease.FileLock = lambda file: filelock.FileLock(f"{file}.{node.replace('/', '')}")
write = drafts.ShardDrafts.write_batch
batches = itertools.count(1)
def counted(*args):
    if next(batches) == int(batch):
        print("pausing", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP) if how == "freeze" else input()
    write(*args)
drafts.ShardDrafts.write_batch = counted
corpus = data.prepare(data.DataConfig("text", path, cache_dir=cache))
print(corpus.fingerprint, next(batches) - 1)
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE_CHARS", 500)
    monkeypatch.setattr(tokenizing, "PIECE_CHARS", 500)
    monkeypatch.setattr(tokenizing, "SHARD_TOKENS", 1000)
    monkeypatch.setattr(tokenizing, "PROGRESS_EVERY_S", 0)
    return write_text(tmp_path / "text.txt", words=1000)


@pytest.fixture
def node(file, tmp_path):
    started = []

    def node(name, batch=0, how="wait"):
        command = [sys.executable, "-c", NODE, file, tmp_path / "cache", name, str(batch), how]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen(command, cwd=ROOT, text=True, **pipes))
        return started[-1]

    yield node
    for process in started:
        process.kill()
        process.communicate()


def read_until(process, words):
    assert any(words in line for line in process.stdout)


def outcome(process):
    """The fingerprint, and the number of batches that the process has written."""
    fingerprint, batches = process.stdout.read().split()[-2:]
    assert process.wait() == 0
    return fingerprint, int(batches)


def go_on(process):
    print(file=process.stdin, flush=True)


def finished_files(corpus):
    """Values that change if a file that readers use is written, cut or replaced."""
    files = [*corpus.folder.glob("*.bin"), *corpus.folder.glob("*.json")]
    return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


@pytest.mark.parametrize("listing_helps", [True, False])
def test_a_node_that_cannot_see_the_index_yet_changes_no_file(
    prepare, file, monkeypatch, listing_helps
):
    corpus = prepare(file)
    before = finished_files(corpus)
    hidden = {corpus.folder / "corpus.json"}
    exists, iterdir, link = Path.exists, Path.iterdir, os.link
    links = []

    def stale_listing(folder):
        if listing_helps and folder == corpus.folder:
            hidden.clear()
        return (path for path in iterdir(folder) if path not in hidden)

    def link_at_the_server(draft, path):
        links.append(path)
        hidden.discard(path)
        link(draft, path)

    monkeypatch.setattr(Path, "exists", lambda path: path not in hidden and exists(path))
    monkeypatch.setattr(Path, "iterdir", stale_listing)
    monkeypatch.setattr(os, "link", link_at_the_server)
    assert prepare(file) == corpus
    assert bool(links) != listing_helps
    assert finished_files(corpus) == before


@pytest.mark.job
def test_with_local_locks_one_node_works_and_the_other_waits(prepare, file, node):
    first = node("a", batch=5)
    read_until(first, "pausing")
    second = node("b")
    read_until(second, "waiting for another process")
    go_on(first)
    expected = prepare(file, cache="undisturbed").fingerprint
    assert outcome(first)[0] == expected
    assert outcome(second) == (expected, 0)


@pytest.mark.job
def test_two_nodes_with_one_name_take_over_only_once(prepare, file, node):
    first = node("a/1", batch=5)
    read_until(first, "pausing")
    second = node("a/2", batch=2)
    read_until(second, "pausing")
    go_on(first)
    read_until(first, "waiting for another process")
    go_on(second)
    expected = prepare(file, cache="undisturbed").fingerprint
    assert outcome(first) == (expected, 5)
    assert outcome(second)[0] == expected


@pytest.mark.parametrize("shares_the_lock", [True, False])
@pytest.mark.job
def test_a_frozen_holder_is_replaced_and_does_no_harm_when_it_wakes(
    prepare, file, node, monkeypatch, shares_the_lock
):
    frozen = node("a", batch=6, how="freeze")
    os.waitpid(frozen.pid, os.WUNTRACED)
    monkeypatch.setattr(lease, "EXPIRES_AFTER_S", 0.1)
    if shares_the_lock:
        file_lock = lease.FileLock
        monkeypatch.setattr(lease, "FileLock", lambda lock: file_lock(f"{lock}.a"))
    corpus = prepare(file)
    before = finished_files(corpus)

    frozen.send_signal(signal.SIGCONT)
    assert outcome(frozen) == (corpus.fingerprint, 6)
    assert finished_files(corpus) == before
    assert tokens(corpus) == [*file.read_bytes(), 256]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_corpus_that_an_earlier_version_half_prepared_resumes(
    prepare, file, monkeypatch, has_hard_links
):
    corpus = prepare(file)
    sizes = [
        sum(len(piece.text.encode()) for piece in batch)
        for batch in tokenizing._batches(text.read_document(file, raw_bytes_ok=True))
    ]
    done = sum(sizes[:3])
    assert 1000 < done < 2000
    for path in [*corpus.folder.glob("*.xxh3"), corpus.folder / "corpus.json"]:
        path.unlink()
    for shard in corpus.shards[2:]:
        Path(shard.path).unlink()
    (corpus.folder / "progress.json").write_text(json.dumps([3, done]))
    # After a power cut, the shard has its full size, but zeros where nothing was synced.
    second = Path(corpus.shards[1].path)
    second.write_bytes(second.read_bytes()[: 2 * (done - 1000)].ljust(2000, b"\0"))

    def no_link(*_):
        raise OSError(errno.ENOSYS, "no hard links")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", no_link)
    written = []
    write = drafts.ShardDrafts.write_batch
    monkeypatch.setattr(drafts.ShardDrafts, "write_batch", lambda *a: written.append(write(*a)))
    assert prepare(file).fingerprint == corpus.fingerprint
    assert len(written) == len(sizes) - 3
    assert not [*corpus.folder.glob("*.partial"), *corpus.folder.glob("progress*")]


def test_a_turn_is_refused_while_its_holder_lives_and_taken_from_a_silent_one(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.01)
    lock = tmp_path / "work.lock"
    with lease.take_turn(lock, "work", 1e9) as first, lease.take_turn(lock, "work", 1e9) as second:
        assert (first, second) == (True, False)
    lock.with_suffix(".lease").write_text("another-node 1234")
    with lease.take_turn(lock, "work", 0.1) as successor:
        assert successor

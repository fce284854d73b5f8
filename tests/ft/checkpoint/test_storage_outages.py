"""Storage that is away or slow. S3 is moto, on loopback, behind a layer that can answer 503."""

import errno
import itertools
import logging
import os
import threading
import time
import tracemalloc
from types import SimpleNamespace

import fsspec
import pytest
import torch
from moto.server import DomainDispatcherApplication, create_backend_app
from support import DISK_ONLY, NO_REWIND, field, inject, on_ranks
from werkzeug.serving import make_server

import ft
from ft import harness
from ft.base.errors import Stopped
from ft.checkpoint.digest import digest_together
from ft.checkpoint.format import shards
from ft.checkpoint.format.manifest import Damaged, Manifest, ShardFile
from ft.checkpoint.rollback_target import rollback_target
from ft.checkpoint.tiers import backends, s3, storage
from ft.checkpoint.tiers.backends import Unreachable
from ft.checkpoint.tiers.storage import Storage
from ft.checkpoint.waiting import gather_slowly
from ft.records.generations import Generation
from ft.watchdog import heartbeat

PART = 5 << 20  # the smallest that S3 allows
_buckets = itertools.count()


class Server:
    """`refuses` gets each request, as in `GET /bucket/key?query`. If it returns true, 503."""

    def __init__(self):
        self.refuses = lambda request: False
        self._moto = DomainDispatcherApplication(create_backend_app)

    def __call__(self, environ, start_response):
        if self.refuses("{REQUEST_METHOD} {PATH_INFO}?{QUERY_STRING}".format(**environ)):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response("503 Slow Down", [])
            return [b"<Error><Code>SlowDown</Code><Message>Come back later</Message></Error>"]
        return self._moto(environ, start_response)


@pytest.fixture
def server(monkeypatch, caplog):
    caplog.set_level(logging.ERROR, "werkzeug")
    server = Server()
    listener = make_server("127.0.0.1", 0, server, threaded=True)
    listener.daemon_threads = False
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    for name, value in {
        "ENDPOINT_URL": f"http://127.0.0.1:{listener.server_port}",
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "test",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "MAX_ATTEMPTS": "2",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr(s3, "FIRST_PAUSE_S", 0)
    monkeypatch.setattr(s3, "PART_BYTES", PART)
    server.bucket = f"bucket{next(_buckets)}"
    server.root = f"s3://{server.bucket}/run"
    server.files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
    server.files.mkdir(server.bucket)
    yield server
    listener.shutdown()
    listener.server_close()  # this waits for the threads of the last requests


def begin_upload(server, key):
    server.files.call_s3("create_multipart_upload", Bucket=server.bucket, Key=key)


def uploads(server):
    return {upload["Key"] for upload in server.files.list_multipart_uploads(server.bucket)}


def choose_rollback(group, folder, root):
    generation = Generation.begin(ft.RunDir(folder), group)
    try:
        return rollback_target(ft.CheckpointConfig(dir=root), generation, group, 4)
    except Stopped as error:
        return str(error)


@pytest.mark.job
def test_an_outage_stops_every_reader_with_status_75_and_loses_nothing(
    run, ftgpt, reference, server, tmp_path
):
    settings = [*DISK_ONLY, NO_REWIND, f"checkpoint.dir={server.root}", "launch.nproc=2"]
    settings += ["checkpoint.start_over=true", "eval.every=0"]
    server.refuses = lambda request: True
    assert "cannot reach" in run(*settings, status=75).output
    server.refuses = lambda request: False
    hurt = run(*settings, "launch.max_restarts=0", inject(("kill", 0, 8)), status=1).run
    begin_upload(server, "run/step-00000009/rank-00000-gen-000001.safetensors")

    # The listing fails, or the newest manifest, or only one rank's shard.
    for words in "list-type", "step-00000006/manifest", "step-00000006/rank-00001":
        server.refuses = lambda request, words=words: words in request
        outputs = [
            run(*settings, status=75).output,
            ftgpt("checkpoints", hurt.path, status=75),
            ftgpt("branch", hurt.path, tmp_path / "branch", status=75),
            ftgpt("export", hurt.path, tmp_path / "export", status=75),
        ]
        assert all(f"cannot reach {server.root}" in output for output in outputs)
    assert "cannot reach" in run(f"run.init_from={hurt.path}", name="tuned", status=75).output
    server.refuses = lambda request: "step-00000003/rank-00001" in request
    for choice in on_ranks(2, choose_rollback, hurt.path, server.root):
        assert "cannot reach" in str(choice)

    server.refuses = lambda request: request.startswith("PUT") and "step-00000012" in request
    assert "cannot save step 12" in run(*settings, status=75).output
    server.refuses = lambda request: False
    run(*settings)
    assert field(hurt, "restore") == [6, 9]
    assert harness.first_difference(reference, hurt.path) is None
    assert field(hurt, "finish", "digest") == [Storage(server.root).digest(12)]
    assert not uploads(server)


def test_parts_move_together_and_only_a_failed_one_is_sent_again(server, monkeypatch):
    monkeypatch.setattr(s3, "PARTS_AT_ONCE", 2)
    content = bytearray(os.urandom(3 * PART + 7))
    file = ShardFile.of(content, 0, 1)
    ticks = []
    stored = Storage(server.root, lambda: ticks.append(None))
    together = threading.Barrier(2, timeout=100)
    parts = []

    def refuses(request):
        if "partNumber" not in request and not request.startswith("GET"):
            return False
        parts.append(request)
        if len(parts) <= 2:
            return together.wait() == 0  # the first two wait for each other, and one then fails
        return False

    server.refuses = refuses
    stored.write(1, file, content)
    assert len(parts) == 5
    assert len(ticks) >= 5
    parts.clear()
    ticks.clear()
    assert stored.read(1, file) == content
    assert len(parts) == 5
    assert len(ticks) >= 5


def test_only_the_parts_in_flight_are_in_memory(monkeypatch):
    """With no server, since tracemalloc would count the buffers of its threads too."""
    monkeypatch.setattr(s3, "PARTS_AT_ONCE", 2)
    monkeypatch.setattr(s3, "PART_BYTES", 1 << 20)
    size = 40 << 20
    reply = {"UploadId": "id", "ETag": "tag", "ContentLength": size}
    client = SimpleNamespace(
        call_s3=lambda *_, **__: reply, cat_file=lambda _, start, end: bytes(end - start)
    )
    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: client)
    backend = s3.S3("s3://bucket/run", lambda: None)
    tracemalloc.start()
    try:
        backend.write("copy", backend.read("file"))
        assert size < tracemalloc.get_traced_memory()[1] < size + (8 << 20)
    finally:
        tracemalloc.stop()


def test_only_our_abandoned_uploads_are_aborted(server):
    def key(step, generation, root="run"):
        return f"{root}/step-{step:08d}/rank-00001-gen-{generation:06d}.safetensors"

    abandoned = {key(3, 1), key(9, 1), key(3, 2), key(6, 2)}
    live = {key(9, 2), key(3, 3), key(3, 1, "run2"), key(3, 1, "run/inner"), "run/notes.bin"}
    for name in abandoned | live:
        begin_upload(server, name)
    Storage(server.root).abort_uploads(Manifest(2, 6, [], {}, [], "id", {}, milestone=False))
    assert uploads(server) == live


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.EACCES])
def test_a_file_that_cannot_be_read_now_is_not_damaged(tmp_path, monkeypatch, number):
    folder = Storage(str(tmp_path))
    with pytest.raises(Damaged, match="is missing"):
        folder.manifest(1)

    def fail(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(storage, "RETRY_AFTER_S", (0,))
    monkeypatch.setattr(backends.Folder, "read", fail)
    monkeypatch.setattr(backends.Folder, "names", fail)
    for read in lambda: folder.manifest(1), folder.steps:
        with pytest.raises(Unreachable, match=os.strerror(number)):
            read()


def store_random_tensors(stored, step, ranks, replicas):
    tensors = {
        "wide": {"shape": [7, 3], "dtype": "float32", "sharded": True},
        "one_row": {"shape": [1, 5], "dtype": "bfloat16", "sharded": True},
        "whole": {"shape": [4], "dtype": "int64", "sharded": False},
        "scalar": {"shape": [], "dtype": "float64", "sharded": False},
        "empty": {"shape": [0, 2], "dtype": "float32", "sharded": False},
    }
    files = []
    for rank in range(ranks):
        header, size = shards.lay_out(tensors, rank, ranks // replicas)
        content = bytearray(header.ljust(size, b"\0"))
        for view in shards.views(content).values():
            view.copy_(torch.rand(view.shape) * 100)
        files.append(ShardFile.of(content, rank, 1))
        stored.write(step, files[-1], content)
    manifest = Manifest(1, step, [], {}, files, "id", tensors, False)
    vars(manifest)["replicas"] = replicas  # as earlier releases wrote it
    stored.commit(manifest)


def digest_and_wait(group, folder, steps):
    stored = Storage(str(folder))
    read_shard = stored.read
    shards_read = []
    stored.read = lambda step, file: shards_read.append(step) or read_shard(step, file)
    digests = [digest_together(stored, step, group) for step in steps]
    assert shards_read.count(2) == 1  # of the three that step 2 has
    before = heartbeat.current.counter()

    def work():
        """Rank 1 makes no progress, until rank 0 has recorded some of its own while it waits."""
        if group.rank == 0:
            threading.Thread(target=tell_when_ticked, daemon=True).start()
        while group.rank == 1 and not (folder / "ticked").exists():
            time.sleep(0.01)

    def tell_when_ticked():
        while heartbeat.current.counter() == before:
            time.sleep(0.01)
        (folder / "ticked").touch()

    gather_slowly(group, work)
    return digests, heartbeat.current.counter() > before


@pytest.mark.job
def test_ranks_share_the_digest_and_only_a_stuck_rank_has_no_heartbeat(tmp_path):
    stored = Storage(str(tmp_path))
    layouts = {1: (1, 1), 2: (3, 1), 3: (5, 1), 4: (4, 2)}  # the ranks and the replicas that saved
    for step, (ranks, replicas) in layouts.items():
        store_random_tensors(stored, step, ranks, replicas)
    results = on_ranks(3, digest_and_wait, tmp_path, list(layouts))
    assert [digests for digests, _ in results] == [[stored.digest(step) for step in layouts]] * 3
    assert [has_ticked for _, has_ticked in results] == [True, False, True]

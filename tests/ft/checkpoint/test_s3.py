"""Checkpoints on S3-compatible servers that the tests start on loopback."""

import contextlib
import shutil
import socket
import subprocess
import sys
import time

import fsspec
import pytest
from support import DISK_ONLY, NO_REWIND, field, inject

from ft import harness
from ft.checkpoint.format.manifest import Manifest, ShardFile
from ft.checkpoint.tiers import s3 as s3_backend
from ft.checkpoint.tiers.storage import Storage

pytestmark = pytest.mark.job


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [s.getsockname()[1] for s in sockets]


def server_command(kind, folder):
    port, *others = free_ports(8)
    if kind == "moto":
        return port, [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on the PATH")
    names = ["s3.port.grpc"] + [
        f"{s}.port{g}" for s in ("master", "volume", "filer") for g in ("", ".grpc")
    ]
    ports = [f"-{name}={number}" for name, number in zip(names, others, strict=True)]
    local = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", f"-dir={folder}"]
    small = ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
    return port, ["weed", "server", "-s3", f"-s3.port={port}", *ports, *local, *small]


@pytest.fixture(params=["moto", "seaweedfs"])
def s3(request, monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    port, command = server_command(request.param, folder)
    for name, value in {
        "ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "test",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "MAX_ATTEMPTS": "1",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            files = fsspec.filesystem(
                "s3",
                skip_instance_cache=True,
                use_listings_cache=False,
                config_kwargs={"read_timeout": None},
            )
            files.mkdir("bucket")
            # A new SeaweedFS 4.18 takes one write, and holds the next until it has warmed up.
            # That takes 15 s, which is also how long a run waits for an answer.
            files.pipe_file("bucket/first", b"1")
            files.pipe_file("bucket/second", b"2")
            yield files, server
        finally:
            server.kill()


def test_a_run_on_s3_survives_kills_damage_and_an_outage(run, reference, s3, tmp_path):
    files, server = s3
    assert "cannot write to checkpoint.dir" in run("checkpoint.dir=s3://No_Such/x", status=2).output
    settings = [*DISK_ONLY, "checkpoint.dir=s3://bucket/a/run", "checkpoint.keep=2", NO_REWIND]
    files.pipe_file("bucket/a/run/step-00000003/notes.txt", b"mine")
    faults = inject(("kill", 1, 6, "save"), ("kill", 0, 11), ("kill", 0, 11))
    run(*settings, faults, "launch.max_restarts=1", status=1)
    shard = files.glob("bucket/a/run/step-00000009/*.safetensors")[0]
    files.pipe_file(shard, files.cat_file(shard)[:-1])
    outcome = run(*settings, "launch.nproc=2", "checkpoint.blocking=false")
    assert f"passing over a checkpoint: s3://{shard} has" in outcome.output
    assert field(outcome.run, "restore") == [3, 9, 6]
    assert harness.first_difference(reference, outcome.run.path) is None
    assert len(files.glob("bucket/a/run/*/manifest.json")) == 2
    assert files.find("bucket/a/run/step-00000003") == ["bucket/a/run/step-00000003/notes.txt"]
    assert not (tmp_path / "run" / "checkpoints").exists()

    large = Storage("s3://bucket/large")
    content = bytearray(range(256)) * 50_000
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(s3_backend, "PART_BYTES", 5 << 20)
        file = ShardFile.of(content, 0, 1)
        large.write(1, file, content)
        assert large.read(1, file) == content

    # A manifest is created once. Only its own writer may try again, if the reply was lost.
    manifest = Manifest(1, 1, [], {}, [file], "run", {}, milestone=False)
    large.commit(manifest)
    with pytest.raises(FileExistsError):
        backend = s3_backend.S3(large.root, lambda: None)
        backend.write("step-00000001/manifest.json", bytearray(1), exclusive=True)

    server.kill()
    with pytest.raises(OSError, match=r"cannot reach.*127\.0\.0\.1"):
        large.write(2, file, bytearray(1))

"""The credentials in a URL are used, and never stored or shown."""

import base64
import functools
import hashlib
import http.server
import shutil
import threading

import pytest
from support import write_text

import ft
from ft.base import credentials


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("https://me:pw@host/a.txt", "https://***@host/a.txt"),
        ("cannot fetch http://h:80/a?sig=x%2F&b=1: no", "cannot fetch http://h:80/a?***: no"),
        ("not 's3://KEY:se/cret@bucket/a'", "not 's3://***@bucket/a'"),
        ("https://token@host/a@b?c=d@e", "https://***@host/a@b?***"),
        ("hf://datasets/a/b@main/part-?.txt http://host:80/a@b", None),
    ],
)
def test_hiding(text, hidden):
    assert credentials.hide({"a": [text]}) == {"a": [hidden or text]}
    assert credentials.hide(hidden) == hidden


class Guarded(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        password = base64.b64encode(b"me:SECRET/1").decode()
        if self.headers["Authorization"] == f"Basic {password}" and self.path.endswith(
            "?k=SECRET2"
        ):
            return super().do_GET()
        return self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def download(tmp_path):
    """The overrides for a text that needs both a password and a token."""
    checksum = hashlib.sha256(write_text(tmp_path / "text.txt").read_bytes()).hexdigest()
    handler = functools.partial(Guarded, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:SECRET%2F1@127.0.0.1:{server.server_port}/text.txt?k=SECRET2"
        yield {"url": url, "sha256": checksum}
        server.shutdown()


def files_with_a_secret(folder):
    return [file for file in folder.rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()]


@pytest.mark.job
@pytest.mark.parametrize("prefix", ["data.", "data.mix.a."])
def test_no_file_and_no_output_has_them(ftgpt, small, download, tmp_path, monkeypatch, prefix):
    monkeypatch.chdir(tmp_path)
    url, checksum = (f"{prefix}{key}={value}" for key, value in download.items())
    command = [*small, "data.path=null", "data.cache_dir=cache", url, checksum, "launch.nproc=1"]
    if "mix" in prefix:
        command += ["data=mix", "data.mix.a.weight=1"]
    output = ftgpt("train", *command, "--cfg", "job")
    output += ftgpt("train", *command, url.replace("SECRET2", "SECRET3"), status=2)
    output += ftgpt("train", *command, "checkpoint.dir=s3://KEY:SECRET@bucket", status=2)
    output += ftgpt("prepare", "-m", *command, "seed=1,2")
    output += ftgpt("train", *command, "run.dir=run", "train.steps=1", "wandb.mode=offline")
    output += ftgpt("branch", "run", "branch") + ftgpt("report", "run")
    output += ftgpt("resume", "branch", "train.steps=2", "wandb.mode=disabled")

    shutil.rmtree("cache")
    refusal = ftgpt("resume", "branch", "train.steps=3", status=2)
    assert f"Give {prefix}url again" in refusal
    output += ftgpt("resume", "branch", "train.steps=3", url)
    assert "SECRET" not in output + refusal
    assert not files_with_a_secret(tmp_path)


def loop_that_needs_its_url(session):
    raise ft.InputError(f"it has {len(session.settings['url'])} characters")


@pytest.mark.job
def test_a_loop_gets_the_credentials_in_its_settings(run_loop, tmp_path):
    url = "https://SECRET@host/"
    outcome = run_loop(loop_that_needs_its_url, ranks=1, settings={"url": url}, status=2)
    assert f"it has {len(url)} characters" in outcome.output
    assert not files_with_a_secret(tmp_path)

"""A Hub or a web server that is away gives status 75. One that says "no such thing" gives 2."""

import hashlib
import http.server
import json
import os
import socket
import subprocess
import sys
import threading

import pytest
from support import ROOT, tokens

from ft.base import remote

TEXT = b"some text " * 100


class Handler(http.server.BaseHTTPRequestHandler):
    """Answers with the status that is in the path, such as `/owner/503`."""

    def do_GET(self):
        self.server.paths.append(self.path)
        if self.path == "/flaky":
            return self.answer_at_the_third_try()
        status = 503 if "/503" in self.path else 404
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        return self.end_headers()

    do_HEAD = do_GET

    def answer_at_the_third_try(self):
        tries = len(self.server.paths)
        self.send_response(429 if tries == 1 else 200)
        self.send_header("Content-Length", str(len(TEXT)))
        self.end_headers()
        self.wfile.write(TEXT if tries > 2 else TEXT[:10])

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


# This script runs each command in argv[1], without the pauses between tries. It is a process of its
# own because huggingface_hub reads HF_ENDPOINT when it is imported.
COMMANDS = """
import contextlib, io, json, sys, time
from ftgpt import cli, command_line, init_from
time.sleep = lambda seconds: None
for arguments in json.loads(sys.argv[1]):
    sys.argv = ["ftgpt", *arguments]
    with contextlib.redirect_stderr(io.StringIO()) as output:
        if arguments[0] == "load":  # as a rank does whose node has no copy of the weights
            pinned = {"name": arguments[1], "revision": "0" * 40}
            status = command_line.status_of(lambda: init_from.load(None, pinned, None))
        else:
            status = cli.main()
    print(json.dumps([status, output.getvalue()]))
"""


@pytest.mark.job
def test_an_outage_is_retried_and_then_stops_and_a_wrong_name_is_refused(server, tmp_path):
    def commands(status):
        folders = [f"data.cache_dir={tmp_path / 'cache'}", f"run.dir={tmp_path / 'run'}"]
        url = [f"data.url={server.url}/{status}/url", f"data.sha256={'a' * 64}"]
        source = ["+data.mix.a.source=hub", f"+data.mix.a.path=o/{status}mix"]
        return {
            "tokenizer": ["prepare", f"data.tokenizer=o/{status}tokenizer", *folders],
            "dataset": ["prepare", "data=hub", f"data.path=o/{status}dataset", *folders],
            "mix": ["train", "data=mix", *source, "+data.mix.a.weight=1", *folders],
            "url": ["train", "data=text", *url, *folders],
            "model": ["train", f"run.init_from=hf:o/{status}model", *folders],
            "weights": ["load", f"o/{status}weights"],
        }

    away, wrong = commands(503), commands(404)
    env = os.environ | {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf")}
    env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", COMMANDS, json.dumps([*away.values(), *wrong.values()])]
    printed = subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, check=True).stdout
    outcomes = [json.loads(line) for line in printed.splitlines()]

    assert [status for status, _ in outcomes] == [75] * len(away) + [2] * len(wrong), outcomes
    for name, (_, output) in zip(away, outcomes, strict=False):
        assert "cannot reach" in output.partition("error: ")[2]
        assert sum("/503" in path and name in path for path in server.paths) > 3
    assert server.paths.count("/404/url") == 1


def test_a_download_outlasts_a_rate_limit_and_a_broken_connection(prepare, server, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_AFTER_S", (0, 0, 500))
    corpus = prepare(url=f"{server.url}/flaky", sha256=hashlib.sha256(TEXT).hexdigest())
    assert tokens(corpus) == [*TEXT, 256]


def test_a_refused_connection_is_an_outage(prepare, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_AFTER_S", ())
    with socket.socket() as closed, pytest.raises(remote.UnreachableError, match="refused"):
        closed.bind(("127.0.0.1", 0))
        prepare(url=f"http://127.0.0.1:{closed.getsockname()[1]}/text", sha256="a" * 64)

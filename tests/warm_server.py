"""Starts `train.py` and `ftgpt` as copies of a process that has made their imports.

The imports take five seconds, which is most of a test with tiny models. Each copy is a real
launcher, in a session of its own. A command with any other program, or with its own environment,
starts a new interpreter as usual, so those tests still cover a cold start.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import time

from support import FTGPT, ROOT, TRAIN

from ft import harness
from ft.launcher.local import fork_server
from ftgpt import cli


class WarmJob(harness.Job):
    def _start(self, command, output, popen):
        words = list(map(str, command))
        if popen.keys() <= {"cwd"} and words[: len(TRAIN)] == TRAIN:
            return Copy(["train.py", *words[len(TRAIN) :]], output, **popen)
        if popen.keys() <= {"cwd"} and words[0] == FTGPT:
            return Copy(["ftgpt", *words[1:]], output, **popen)
        return super()._start(command, output, popen)


class Copy:
    """What the tests use of a `subprocess.Popen`, for a child of the server."""

    def __init__(self, argv, output, cwd="."):
        self.returncode = None
        self.pid = _ask(
            argv=argv,
            output=f"/proc/{os.getpid()}/fd/{output.fileno()}",
            cwd=os.path.abspath(cwd),  # noqa: PTH100
            environment=dict(os.environ),
        )

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask(poll=self.pid)
        return self.returncode

    def wait(self):
        while self.poll() is None:
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _server():
    """It ends when this process does, as its input closes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", "import warm_server; warm_server.serve()"]
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/tests"}
    return subprocess.Popen(command, cwd=ROOT, env=env, text=True, start_new_session=True, **pipes)


def _ask(**request):
    print(json.dumps(request), file=_server().stdin, flush=True)
    return json.loads(_server().stdout.readline())


def serve():
    for module in "train", *fork_server.PRELOAD:
        importlib.import_module(module)
    gc.freeze()
    for line in sys.stdin:
        request = json.loads(line)
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif not (answer := os.fork()):
            _be_the_command(**request)
        print(json.dumps(answer), flush=True)


def _be_the_command(argv, output, cwd, environment):
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv
    status = cli.main() if argv[0] == "ftgpt" else sys.modules["train"].main()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)  # to unload torch would take a second

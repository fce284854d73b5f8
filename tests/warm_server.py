"""Starts Python programs as copies of a server that has made their imports.

The imports take five seconds, which is most of a test with tiny models. Each copy is a real
launcher, in a session of its own. There is one server for each interpreter and each value of the
variables that imports read. A copy can enter namespaces, but any other wrapper starts as usual.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
_SESSIONS = set()  # of all copies so far
_READ_BY_IMPORTS = ("PYTHON", "LD_", "OMP_", "MKL_", "ATEN_", "TMPDIR", "TORCH", "HF_", "FAKE_")
_LIBRARIES = ("torch._dynamo", "torch._inductor.config", "torch.distributed.fsdp", "hydra")
_PROJECT = ("train", "ft.exports", "ftgpt.cli")


def install():
    """Make every `harness.Job` of this process warm. Returns the class of a job that is not."""
    from ft import harness

    class ColdJob(harness.Job):
        _start = harness.Job._start

    def start(job, command, output, popen):
        prefix, (program, *arguments) = _split_off_namespaces(list(map(str, command)))
        if Path(program).name == "ftgpt":
            program, arguments = sys.executable, [program, *arguments]
        if Path(program).name == "python" and popen.keys() <= {"cwd", "env"}:
            return Copy(program, arguments, output, _namespaces_of(prefix), **popen)
        return ColdJob._start(job, command, output, popen)

    harness.Job._start = start
    return ColdJob


def _split_off_namespaces(words):
    """Return the words of `ip netns exec` or of `support.private_namespace`, and the others."""
    if os.geteuid() == 0 and words[0] in ("ip", "unshare"):
        length = 4 if words[0] == "ip" else words.index("-") + 1
        return words[:length], words[length:]
    return [], words


def _namespaces_of(prefix):
    """Let `prefix` set its namespaces up, and return them as open files, for a copy to enter."""
    if not prefix:
        return []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*prefix, "sh", "-c", "echo; read line"], **pipes) as holder:
        holder.stdout.readline()
        return [Path(f"/proc/{holder.pid}/ns/{kind}").open() for kind in ("net", "mnt")]


def _shared(file):
    """The path by which another process can open our open file."""
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


def survivors():
    """The processes that copies have started, and that still run."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, psutil.Error):
            if os.getsid(process.pid) in _SESSIONS and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


class Copy:
    """What the tests use of a `subprocess.Popen`, for a child of the server."""

    def __init__(self, python, arguments, output, namespaces, cwd=".", env=os.environ):
        self.returncode = None
        self._namespaces = namespaces
        self._server = _server_for(python, Path(cwd, arguments[0]).parent, env)
        self.pid = self._ask(
            arguments=arguments,
            output=_shared(output),
            namespaces=list(map(_shared, namespaces)),
            cwd=os.path.abspath(cwd),  # noqa: PTH100
            environment=dict(env),
        )
        _SESSIONS.add(self.pid)

    def poll(self):
        if self.returncode is None:
            self.returncode = self._ask(poll=self.pid)
        if self.returncode is not None:
            for file in self._namespaces:
                file.close()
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

    def _ask(self, **request):
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())


def _server_for(python, folder, env):
    read = {name: value for name, value in env.items() if name.startswith(_READ_BY_IMPORTS)}
    paths = [*env.get("PYTHONPATH", "").split(os.pathsep), str(ROOT)]
    read["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))
    is_a_fork = (folder / "ft").exists() and folder.resolve() != ROOT.resolve()
    modules = _LIBRARIES if is_a_fork else _LIBRARIES + _PROJECT
    return _server(python, modules, frozenset(read.items()))


@functools.cache
def _server(python, modules, variables):
    """It ends when this process does, as its input closes."""
    others = {k: v for k, v in os.environ.items() if not k.startswith(_READ_BY_IMPORTS)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [python, "-P", __file__, *modules]
    return subprocess.Popen(command, env=others | dict(variables), start_new_session=True, **pipes)


def _serve(modules):
    gc.disable()  # it would take a fifth of the imports' time
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        request = json.loads(line)
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif not (answer := os.fork()):
            _be_the_command(**request)
        print(json.dumps(answer), flush=True)


def _be_the_command(arguments, output, namespaces, cwd, environment):
    os.setsid()
    for namespace in namespaces:
        assert ctypes.CDLL(None).setns(os.open(namespace, os.O_RDONLY), 0) == 0
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    status = 0
    try:
        _run(arguments)
    except SystemExit as end:
        status = end.code
        if isinstance(status, str):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status or 0)  # to unload torch would take a second


def _run(arguments):
    """Do what `python` does with these arguments."""
    match arguments:
        case ["-m", module, *rest] | ["-P", "-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", program, *rest]:
            sys.argv = ["-c", *rest]
            sys.path.insert(0, "")
            exec(program, {"__name__": "__main__"})
        case [script, *_]:
            sys.argv = arguments
            sys.path.insert(0, str(Path(script).resolve().parent))
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    _serve(sys.argv[1:])

import contextlib
import gc
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
import warm_server
from hydra._internal.hydra import Hydra
from hypothesis import settings
from support import ENDLESS, SMALL, TRAIN, call_train, write_text

import data
import ft
from ft import harness
from ft.launcher import agent
from ft.launcher.local import fork_server
from ftgpt import cli

ColdJob = warm_server.install()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Otherwise each compiling worker spends seconds on trying out the C++ compiler's vector support.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# Tests share the cores, so a thread must not spin while it waits.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
torch.set_num_threads(1)
# One fork server serves all tests, so it imports what any test's workers need.
fork_server.preload(["train", "pytest", "hypothesis", "support", "s3fs", "gpt.wrapped.model"])
fork_server.preload = fork_server.replace_to_import = lambda modules: None
fork_server.fork_now = lambda: None  # a copy of pytest would keep one test's patches for the rest
# Hydra composes each config twice, the first time only to read `hydra.mode`.
get_mode = Hydra.get_mode
Hydra.get_mode = lambda hydra, config_name, overrides: (
    get_mode(hydra, config_name, overrides) if "hydra.mode" in str(overrides) else None
)
# Under nohup SIGHUP is ignored, and the jobs would inherit that. They do not inherit a handler.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all of torch and transformers


@pytest.fixture(autouse=True)
def only_job_tests_start_ranks(request):
    """Fails a test that starts ranks without the mark that keeps it out of `make test-fast`."""
    if request.node.get_closest_marker("job"):
        yield
        return
    with mock.patch.object(agent, "LocalWorkers", wraps=agent.LocalWorkers) as workers:
        yield
    assert not workers.called, "this test starts ranks, so it needs @pytest.mark.job"


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Overrides for a run of a second or so, on a corpus of its own."""
    folder = tmp_path_factory.mktemp("corpus")
    text = write_text(folder / "text.txt")
    places = [f"data.cache_dir={folder / 'cache'}", f"checkpoint.memory_dir={folder / 'ram'}"]
    return [*SMALL, "data=text", f"data.path={text}", *places]


@pytest.fixture
def prepare(tmp_path):
    def prepare(path=None, source="text", cache="cache", **settings):
        path, cache = path and str(path), str(tmp_path / cache)
        return data.prepare(data.DataConfig(source, path, cache_dir=cache, **settings))

    return prepare


@dataclass
class Outcome:
    output: str
    run: ft.RunDir


@pytest.fixture
def run(small, tmp_path, capsys):
    def run(*overrides, name="run", status=0):
        found = call_train([*small, f"run.dir={tmp_path / name}", *overrides])
        output = "".join(capsys.readouterr())
        assert found == status, output
        return Outcome(output, ft.RunDir(tmp_path / name))

    return run


@pytest.fixture
def ftgpt(monkeypatch, capsys):
    """The `ftgpt` command, in this process. Returns its output."""

    def ftgpt(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["ftgpt", *map(str, arguments)])
        found, output = cli.main(), "".join(capsys.readouterr())
        assert found == status, output
        return output

    return ftgpt


@pytest.fixture
def start(small, tmp_path):
    """Starts the real command, as a `Job` that can be hurt from outside."""

    def start(*overrides, command=TRAIN, name="run", **popen):
        folder = tmp_path / name
        return harness.Job([*command, *small, f"run.dir={folder}", *overrides], folder, **popen)

    return start


@pytest.fixture
def cold_job():
    """The class of a job that starts a new interpreter, for a test of the start itself."""
    return ColdJob


@pytest.fixture
def nodes(start, tmp_path):
    """Starts a launcher of one rank, with a memory of its own, for each name."""
    with contextlib.ExitStack() as stack:

        def nodes(names, *overrides, **options):
            common = ["launch.nproc=1", "launch.addr=127.0.0.1"]
            common += [f"launch.nnodes={len(names)}", *overrides]
            own = [[f"launch.node={n}", f"checkpoint.memory_dir={tmp_path}/ram/{n}"] for n in names]
            return [stack.enter_context(start(*common, *mine, **options)) for mine in own]

        yield nodes


@pytest.fixture
def ends_as_if_undisturbed(run):
    """Takes an ENDLESS run that has stopped two steps further, and compares the bytes."""

    def check(stopped):
        step = stopped.events("stop")[-1]["step"]
        rest = [*ENDLESS, f"train.steps={step + 2}", "launch.nproc=1", "eval.every=0"]
        calm = run(*rest, "checkpoint.every=0", name="calm").run
        assert run(*rest).run.events("restore")[-1]["step"] == step
        assert harness.first_difference(calm.path, stopped.path) is None

    return check


@pytest.fixture(scope="session")
def reference(small, tmp_path_factory) -> Path:
    """The undisturbed run: one process, no evaluation, and no checkpoint before the last."""
    folder = tmp_path_factory.mktemp("reference")
    plain = ["launch.nproc=1", "eval.every=0", "checkpoint.every=0", "checkpoint.memory_every=0"]
    assert call_train([*small, *plain, f"run.dir={folder}"]) == 0
    return folder


@pytest.fixture
def run_loop(tmp_path, capsys):
    """`ft.run`, with this process as the launcher. `options` replace its arguments."""

    def run_loop(train, ranks=2, name="run", status=0, **options):
        defaults = {
            "device": "cpu",
            "parallel": ft.ParallelConfig(min_unit_mb=0, transport="gloo"),
            "launch": ft.LaunchConfig(nproc=ranks, max_restarts=1),
            "watchdog": ft.WatchdogConfig(timeout=500),
            "checkpoint": ft.CheckpointConfig(3, 1, memory_dir=str(tmp_path / "ram")),
            "wandb": ft.WandbConfig(mode="disabled"),
            "audit": ft.AuditConfig(rehearse=False),
        }
        found = ft.run(train, tmp_path / name, **(defaults | options))
        output = "".join(capsys.readouterr())
        assert found == status, output
        return Outcome(output, ft.RunDir(tmp_path / name))

    return run_loop

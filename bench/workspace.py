"""Starts ftgpt and the baselines in the same way: on the same model, corpus, batch and cores."""

import contextlib
import itertools
import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

import data
from bench.baselines.recipe import Recipe
from ft import InputError
from ft.harness import Job
from ft.parallel import device
from ft.records import jsonl
from ftgpt import command_line

ROOT = Path(__file__).resolve().parent.parent
TRAIN = [sys.executable, str(ROOT / "train.py")]
TORCHFT = Path(sys.prefix, "torchft")  # where `make bench` installs it
ENDLESS = ["train.steps=100000000", "eval.every=0"]
# The servers of torchrun and torchft listen on every interface. This prefix gives a command a
# network of its own, with only loopback in it.
PRIVATE_NETWORK = ["unshare", "--net", "--uts", "--map-root-user", "sh", "-c"]
PRIVATE_NETWORK += ['hostname localhost && ip link set lo up && exec "$@"', "-"]
_JOB_TIMEOUT_S = 900  # for each wait on a job

Measured = dict[str, list[float]]  # the values that were reported under each name
StartJob = Callable[[], Job]


@contextlib.contextmanager
def workspace(*overrides: str, logs: Path | None = None) -> Iterator["Workspace"]:
    """Make a `Workspace` in temporary folders, on the disk and in RAM.

    Jobs are ended by SIGKILL and cannot clean up, so these folders are removed here. If `logs` is
    given, the jobs' folders are first copied there, without their checkpoints.
    """
    with (
        tempfile.TemporaryDirectory(prefix="bench-", dir=".") as folder,
        tempfile.TemporaryDirectory(prefix="bench-", dir="/dev/shm") as ram,
    ):
        settings = [*ENDLESS, f"checkpoint.memory_dir={ram}", *overrides]
        try:
            yield Workspace(Path(folder).resolve(), settings)
        finally:
            if logs:
                large = shutil.ignore_patterns("checkpoints")
                shutil.copytree(folder, logs, ignore=large, dirs_exist_ok=True)


def interruptible(main: Callable[[], int]) -> int:
    """Call `main`, with SIGTERM and SIGHUP treated like Ctrl-C.

    Its `with` blocks then kill their jobs, which would otherwise train for ever.
    """
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        return main()
    except KeyboardInterrupt:
        return 130
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.status


class LoggedJob(Job):
    """A job that writes its command and its output to the file `log`, which outlasts it."""

    def __init__(
        self,
        command: Sequence[str],
        run_dir: Path,
        log: Path,
        timeout_s: float,
        env: Mapping[str, str],
    ) -> None:
        log.write_text(f"$ {shlex.join(command)}\n")
        self._log = log
        super().__init__(command, run_dir, timeout_s, env=env)

    def _open_output(self) -> IO[bytes]:
        return self._log.open("a+b")


class Workspace:
    """Starts jobs that all train what `overrides` describe, each in a new subfolder of `folder`.

    The methods for ftgpt take more overrides. Those for the baselines take fields of `Recipe`.
    """

    def __init__(self, folder: Path, overrides: Sequence[str]) -> None:
        self._folder = folder
        self._overrides = overrides
        self._job_numbers = itertools.count(1)
        self.cfg = cfg = command_line.parse(overrides)
        self.corpus = data.prepare(cfg.data)
        self.ranks = device.ranks(cfg.train.device, cfg.launch.nproc)
        shard = self.corpus.shards[0]
        self._recipe = Recipe(
            folder="",
            model=asdict(cfg.model),
            vocab_size=self.corpus.vocab_size,
            tokens={"filename": str(shard.path), "dtype": shard.dtype, "offset": shard.offset},
            batch=cfg.train.global_batch,
            micro_batch=cfg.train.micro_batch,
            optim=asdict(cfg.optim),
            device=device.resolve(cfg.train.device),
            ranks=self.ranks,
            threads=cfg.train.threads,
        )

    def ftgpt(self, *overrides: str, module: str = "bench.ours") -> Job:
        return self._start_ours("ftgpt", [sys.executable, "-m", module], overrides)

    def checkout(self, root: Path) -> Job:
        """Start the train.py of any checkout of ftgpt, such as that of an earlier version."""
        return self._start_ours("checkout", [sys.executable, str(root / "train.py")], [], root)

    def bare(self, *overrides: str) -> Job:
        return self._start_ours("bare", self._under_torchrun("bench.baselines.bare"), overrides)

    def plain(self, **settings: Any) -> Job:
        command = [sys.executable, "-m", "bench.baselines.plain"]
        return self._start_baseline("plain", command, settings)

    def torchrun(self, **settings: Any) -> Job:
        command = self._under_torchrun("bench.baselines.stock")
        return self._start_baseline("torchrun", command, settings)

    def torchft(self, **settings: Any) -> Job:
        command = [*PRIVATE_NETWORK, sys.executable, "-m", "bench.baselines.replicas"]
        return self._start_baseline("torchft", command, settings, TORCHFT)

    def script(self, module: str, *arguments: str) -> Job:
        """Start a module that takes neither overrides nor a recipe."""
        return _start([sys.executable, "-m", module, *arguments], self._new_folder(module))

    def measure(self, module: str, *overrides: str) -> Measured:
        """Run a module that is built on `bench.inside`, and return what its ranks reported."""
        measured: Measured = {}
        # No step may be rolled back, and a slow measurement must not be taken for a hang.
        undisturbed = ["spike.enabled=false", "watchdog.timeout=3600", "wandb.mode=disabled"]
        undisturbed.append("audit.rehearse=false")  # it would call the measurement twice
        with self.ftgpt(*undisturbed, *overrides, module=module) as job:
            if job.wait():
                raise RuntimeError(f"{module} failed:\n{job.output()}")
            for event in job.events("measured"):
                measured.setdefault(event["what"], []).append(event["value"])
        shutil.rmtree(job.run.path)  # its checkpoints may be large
        return measured

    def _under_torchrun(self, module: str) -> list[str]:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=999"]
        torchrun += [f"--nproc-per-node={self.ranks}", "--master-addr=127.0.0.1"]
        return [*PRIVATE_NETWORK, *torchrun, "-m", module]

    def _start_ours(
        self, name: str, command: list[str], overrides: Sequence[str], *import_paths: Path
    ) -> Job:
        folder = self._new_folder(name)
        arguments = [*self._overrides, *overrides, f"run.dir={folder}"]
        return _start([*command, *arguments], folder, *import_paths)

    def _start_baseline(
        self, name: str, command: list[str], settings: dict[str, Any], *import_paths: Path
    ) -> Job:
        folder = self._new_folder(name)
        recipe = replace(self._recipe, folder=str(folder), **settings)
        return _start([*command, json.dumps(asdict(recipe))], folder, *import_paths)

    def _new_folder(self, name: str) -> Path:
        folder = self._folder / f"{next(self._job_numbers)}-{name}"
        folder.mkdir()
        return folder


def environment_with(*import_paths: Path) -> dict[str, str]:
    """Our environment, with these folders and then the repository first on PYTHONPATH."""
    search_path = [str(path) for path in (*import_paths, ROOT)]
    if inherited := os.environ.get("PYTHONPATH"):
        search_path.append(inherited)
    return os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}


def _start(command: list[str], folder: Path, *import_paths: Path) -> Job:
    env = environment_with(*import_paths)
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start would compile the sources again
    return LoggedJob(command, folder, Path(f"{folder}.log"), _JOB_TIMEOUT_S, env)


class Steps:
    """Follows the metrics of a running job. It polls rarely, to leave the cores to the job."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._log = jsonl.Follower(job.run.metrics_file)
        self._rows: list[jsonl.Row] = []

    def read(self) -> list[jsonl.Row]:
        """All the rows so far. The jobs are endless, so one that has ended is an error."""
        if self._job.process.poll() is not None:
            raise RuntimeError(f"{self._job.run.path.name} has ended:\n{self._job.output()}")
        self._rows += self._log.read()
        return self._rows

    def wait(self, count: int = 1, after: float = 0, beyond: int = 0) -> jsonl.Row:
        """Wait for the `count`th row that is later than `after`, with over `beyond` tokens."""

        def matching() -> list[jsonl.Row]:
            return [row for row in self.read() if row["time"] > after and row["tokens"] > beyond]

        self._job.wait_until(lambda: len(matching()) >= count, "a step", every_s=0.25)
        return matching()[count - 1]

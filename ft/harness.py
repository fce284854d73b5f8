"""Tools for tests: start a real job, send it signals, and compare two finished runs."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, Self

import psutil
import torch
from safetensors.torch import load

from ft.checkpoint.format.manifest import Manifest
from ft.checkpoint.tiers.storage import Storage
from ft.records import jsonl
from ft.records.metric_rows import SOURCE_PREFIXES
from ft.records.run_dir import RunDir

__all__ = ["Job", "final_state", "first_difference"]

ALWAYS_COMPARED = ("loss", "grad_norm", "lr", "tokens")
# These describe the clock, the machine or the group of ranks, so they differ between equal runs.
NEVER_COMPARED = ("time", "generation", "world_size", "last_step", "mfu")
UNIT_SUFFIXES = ("_s", "_ms", "_seconds", "_time", "_per_s", "_mb", "_gb", "_bytes")

_MAX_OUTPUT_BYTES = 1 << 24
_POLLS_PER_PROCESS_SCAN = 20


class Job:
    """A training command that runs in the background. Leaving its `with` block kills it.

    The methods that return events see only those that were logged after the job started.

    Args:
        command: The program and its arguments. No shell is used.
        run_dir: The run folder that the command writes to.
        timeout_s: How long any one wait may take before it raises `TimeoutError`.
        **popen: More arguments for `subprocess.Popen`, such as `env` or `cwd`.
    """

    def __init__(
        self, command: Sequence[str], run_dir: Path, timeout_s: float = 300, **popen: Any
    ) -> None:
        self.run = RunDir(run_dir)
        self._timeout_s = timeout_s
        self._event_log = self.run.follow(self.run.events_file)
        self._events: list[jsonl.Row] = []
        self._output = self._open_output()
        self.process = self._start(command, self._output, popen)
        self._known_processes = {psutil.Process(self.process.pid)}

    def _open_output(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def _start(
        self, command: Sequence[str], output: IO[bytes], popen: dict[str, Any]
    ) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **popen,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_all()
        self._output.close()

    def output(self) -> str:
        """Return what the job has printed so far, on stdout and stderr."""
        return os.pread(self._output.fileno(), _MAX_OUTPUT_BYTES, 0).decode(errors="replace")

    def events(self, name: str, **fields: Any) -> list[jsonl.Row]:
        """Return the events of this name that have all the given field values."""
        self._events += self._event_log.read()
        wanted = {"event": name, **fields}
        return [row for row in self._events if row.items() >= wanted.items()]

    def wait_for(self, name: str, count: int = 1, **fields: Any) -> jsonl.Row:
        """Wait for event number `count` among those with this name and fields, and return it."""
        what = f"{name} {fields} number {count}"

        def has_exited_or_logged() -> bool:
            return self.process.poll() is not None or len(self.events(name, **fields)) >= count

        self.wait_until(has_exited_or_logged, what)
        rows = self.events(name, **fields)
        if len(rows) < count:
            raise RuntimeError(f"the job ended without {what}:\n{self.output()}")
        return rows[count - 1]

    def wait(self) -> int:
        """Wait until no process of the job is left, and return its exit status."""
        self.wait_until(lambda: self.process.poll() is not None and self.has_ended(), "the end")
        return self.process.returncode

    def has_ended(self) -> bool:
        """Return whether the command and every process that it started have exited."""
        return not self.processes() and self.process.poll() is not None

    def processes(self) -> list[psutil.Process]:
        """Return the job's live processes, including those whose parents have died."""
        known_pids = {process.pid for process in self._known_processes}
        for process in list(self._known_processes):
            with contextlib.suppress(psutil.Error):
                # Each search reads all of /proc, so search only from the top of each tree.
                if process.ppid() not in known_pids:
                    self._known_processes.update(process.children(recursive=True))
        self._known_processes = {process for process in self._known_processes if _is_alive(process)}
        return list(self._known_processes)

    def worker(self, rank: int) -> psutil.Process:
        """Return the process of a rank in the newest group."""
        pid = self.events("start")[-1]["workers"][rank]["pid"]
        # Search only the job's processes: an old pid may now belong to an unrelated one.
        return next(process for process in self.processes() if process.pid == pid)

    def signal_worker(self, rank: int, number: int = signal.SIGKILL) -> None:
        """Send a signal to one rank."""
        self.worker(rank).send_signal(number)

    def signal_all(self, number: int) -> None:
        """Send a signal to every process of the job."""
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill_all(self) -> None:
        """Kill all processes of the job at once, as a power cut would."""
        # Freeze them first. Otherwise the launcher could see a worker die, and react to it.
        self.signal_all(signal.SIGSTOP)
        while self.processes():
            self.signal_all(signal.SIGKILL)
        self.process.wait()

    def wait_until(self, condition: Callable[[], bool], what: str, every_s: float = 0.01) -> None:
        """Poll `condition` until it is true. `what` describes it in the `TimeoutError`."""
        deadline = time.monotonic() + self._timeout_s
        for polls in itertools.count():
            if polls % _POLLS_PER_PROCESS_SCAN == 0:
                # A process is found through its parent, so look before the parent can die.
                self.processes()
            if condition():
                return
            if time.monotonic() > deadline:
                raise TimeoutError(f"still waiting for {what}:\n{self.output()}")
            time.sleep(every_s)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _last_checkpoint(run_dir: Path) -> tuple[Storage, Manifest]:
    run = RunDir(run_dir)
    storage = Storage.last_used_by(run)
    progress = run.progress()
    return storage, storage.manifest(progress.finished_step or progress.stored_step)


def final_state(run_dir: Path) -> dict[str, torch.Tensor]:
    """Return the full tensors of a finished run's last checkpoint, by name.

    It joins the shards itself, so that a bug in the restore code cannot hide from a test.

    Args:
        run_dir: The run's folder.
    """
    storage, manifest = _last_checkpoint(run_dir)
    shards: dict[str, list[torch.Tensor]] = {}
    for file in manifest.files:
        for name, tensor in load(bytes(storage.read(manifest.step, file))).items():
            shards.setdefault(name, []).append(torch.atleast_1d(tensor))
    return {name: torch.cat(rows) for name, rows in shards.items()}


def is_measurement(name: str) -> bool:
    """Return whether a metric measures the clock, the memory or the group, and not the training."""
    if name.startswith(SOURCE_PREFIXES):  # the rest is a source's name, which may end like a unit
        return False
    return name in NEVER_COMPARED or name.endswith(UNIT_SUFFIXES)


def differing_metric(expected_row: jsonl.Row, found_row: jsonl.Row) -> str | None:
    """Return the name of the metric that `metric_difference` reports, or None."""
    for name in ALWAYS_COMPARED:
        if expected_row.get(name) != found_row.get(name):
            return name
    for name, expected in expected_row.items():
        if name not in found_row or is_measurement(name):
            continue
        found = found_row[name]
        # NaN is not equal to itself, so values with the same JSON text also count as equal.
        if expected != found and json.dumps(expected) != json.dumps(found):
            return name
    return None


def metric_difference(expected_row: jsonl.Row, found_row: jsonl.Row) -> str | None:
    """Compare two rows of metrics for one step. Return e.g. "loss is 2.5, not 2.4", or None.

    The loss, the gradient norm, the learning rate and the tokens are always compared, in that
    order. Any other metric is compared only if both rows have it, because two runs may evaluate
    at different steps. Timings, memory and facts about the group are ignored (`is_measurement`).
    """
    name = differing_metric(expected_row, found_row)
    if name is None:
        return None
    return f"{name} is {found_row.get(name)}, not {expected_row.get(name)}"


def first_difference(reference: Path, other: Path) -> str | None:
    """Describe the first difference between two finished runs. Return None if they are equal.

    It compares the metrics of every step, except timings, memory and facts about the group. Then
    it compares the last checkpoints, byte for byte.

    Args:
        reference: The folder of the run that is taken as correct.
        other: The folder of the run to check.
    """
    return (
        _step_difference(reference, other)
        or _tensor_difference(reference, other)
        or _saved_value_difference(reference, other)
    )


def first_missing_metric(reference: Path, other: Path) -> str | None:
    """Describe the first metric that only one of two runs has logged at a step, or return None.

    `first_difference` allows that. Use this too if the runs must log the same metrics.
    """
    expected = RunDir(reference).steps()
    found = RunDir(other).steps()
    for step in sorted(expected.keys() & found.keys()):
        for name in sorted(expected[step].keys() ^ found[step].keys()):
            if not is_measurement(name):
                return f"step {step}: {name} is logged by only one of them"
    return None


def _step_difference(reference: Path, other: Path) -> str | None:
    expected = RunDir(reference).steps()
    found = RunDir(other).steps()
    for step in sorted(expected | found):
        if difference := metric_difference(expected.get(step, {}), found.get(step, {})):
            return f"step {step}: {difference}"
    return None


def _tensor_difference(reference: Path, other: Path) -> str | None:
    expected = final_state(reference)
    found = final_state(other)
    for name in sorted(expected | found):
        if name not in expected or name not in found:
            return f"only one run has {name}"
        if not torch.equal(expected[name].view(torch.uint8), found[name].view(torch.uint8)):
            return f"the bytes of {name} differ"
    return None


def _saved_value_difference(reference: Path, other: Path) -> str | None:
    """Compare the state that is not tensors, such as the position in the data."""
    _, expected = _last_checkpoint(reference)
    _, found = _last_checkpoint(other)
    for name in sorted(expected.values | found.values):
        if expected.values.get(name) != found.values.get(name):
            return f"the saved value of {name}"
    return None

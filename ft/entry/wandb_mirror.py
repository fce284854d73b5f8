"""Copies a run's metrics and incidents to Weights & Biases. Training never waits for it.

W&B drops a row whose step is lower than the last one, and after a failure training steps do repeat.
So we give W&B the row's number in `metrics.jsonl` as its step, and plot against our own `step`
field. That number also tells an online mirror that was killed where to continue.

W&B cannot resume an offline run, so each launch must write it again from its first row. A long run
would never catch up that way. So it is cut into parts, each a W&B run of its own in one group, and
only the last part is written again.
"""

import contextlib
import json
import math
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ft.base import durable, lease
from ft.base.checksums import checksum
from ft.entry.wandb_rows import WandbRows, score_fields
from ft.launcher.local.child import Child, send
from ft.records import jsonl
from ft.records.run_dir import RunDir
from ft.records.wandb_config import WandbConfig

# An offline part is closed at MOST_PART_ROWS. When a launch ends, LEAST_PART_ROWS are enough.
LEAST_PART_ROWS = 10_000
MOST_PART_ROWS = 100_000

_POLL_S = 15.0  # each poll makes about 30 calls on the run folder
_NEXT_TURN_S = 300.0
_TAKE_OVER_S = 12.0  # from a mirror that has died. It is well within the default `wandb.timeout`.
_ROWS_PER_POLL = 100
_ROWS_WORTH_KEEPING = 1000  # in a part that the timeout cuts short


@contextlib.contextmanager
def mirror(config: WandbConfig, run: RunDir) -> Iterator[None]:
    """Mirror the run's metrics while the block runs, and send the last rows when it ends."""
    if config.mode == "disabled":
        yield
        return
    log = run.log_file("wandb")
    child = Child(_mirror_process, (config, run), log)
    try:
        yield
        with contextlib.suppress(OSError):  # if the child has died, the check below warns
            send(child.connection, {"ended": time.monotonic()})
        if not (child.connection.poll(config.timeout) and child.receive()):
            run.warn(
                f"W&B lacks some rows. Mend any error that {log} shows. Repeating the command "
                "then sends them, for up to wandb.timeout seconds each time"
            )
    finally:
        child.kill()
        child.wait()


def catch_up(config: WandbConfig, run: RunDir) -> None:
    """Mirror what W&B lacks. If the run is live, its own mirror does that."""
    if not _is_complete(config, run):
        with mirror(config, run):
            pass


def _is_complete(config: WandbConfig, run: RunDir) -> bool:
    receipt = _receipt(config, run)
    return receipt.exists() and receipt.read_text() == _extent(run)


def _extent(run: RunDir) -> str:
    """Return a text that changes when the run has a new row or a new score."""
    numbers = score_fields(run)
    return f"{jsonl.size(run.metrics_file)} {checksum(numbers) if numbers else ''}".strip()


def _receipt(config: WandbConfig, run: RunDir) -> Path:
    """Return the file that holds the run's `_extent` when a mirror last finished."""
    return run.path / "wandb" / f"bytes-mirrored-{config.mode}"


def _mirror_process(connection: Connection, config: WandbConfig, run: RunDir) -> None:
    """Copy rows until the parent says that training has ended. Answer "done" if all were copied."""
    # Otherwise wandb sends error reports over the network, even in offline mode.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    if config.mode == "online":
        # At low priority this import can take minutes, and so delay the news of a missing key.
        import wandb  # noqa: F401
    _lower_priority()
    (run.path / "wandb").mkdir(exist_ok=True)
    # Every node starts a mirror. One works, and the others wait here in case it ends.
    training_ended = connection.poll()
    while True:
        with lease.take_turn(run.path / "wandb" / "mirror.lock", "mirror", _TAKE_OVER_S) as is_ours:
            if is_ours:
                has_all_rows = training_ended and _is_complete(config, run)
                is_done = has_all_rows or _copy_or_warn(connection, config, run)
                break
        if training_ended:
            is_done = True  # the launcher of the working mirror warns if it fails
            break
        training_ended = connection.poll(_NEXT_TURN_S)
    send(connection, "done" if is_done else None)


def _copy_or_warn(connection: Connection, config: WandbConfig, run: RunDir) -> bool:
    """Tell the user at once if W&B fails, as it does without an API key."""
    try:
        return _Copier(connection, config, run).copy_all()
    except Exception as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        run.warn(f"W&B gets no more rows from this launch (see {run.log_file('wandb')}): {reason}")
        raise


def _lower_priority() -> None:
    """Keep this process from delaying the ranks.

    A rank that wakes up takes the core from a SCHED_IDLE process at once. It may have to wait for
    one that is only niced, so that is the fallback.
    """
    try:
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    except (AttributeError, OSError):
        os.nice(19)


@dataclass
class _ClosedParts:
    """The offline parts that are complete: the content of `wandb/offline-parts.json`."""

    count: int = 0
    rows: int = 0  # in all of them together
    metrics_bytes: int = 0  # the size of `metrics.jsonl` when the last one was closed
    format: int = 1

    @staticmethod
    def file(run: RunDir) -> Path:
        return run.path / "wandb" / "offline-parts.json"

    @classmethod
    def read(cls, run: RunDir) -> "_ClosedParts":
        try:
            parts = cls(**json.loads(cls.file(run).read_bytes()))
            if jsonl.size(run.metrics_file) < parts.metrics_bytes:
                parts.rows = 0  # the log was lost, and has begun again
        except (FileNotFoundError, ValueError, TypeError):
            return cls()
        return parts

    def add(self, run: RunDir, rows: int) -> None:
        self.count += 1
        self.rows = rows
        self.metrics_bytes = jsonl.size(run.metrics_file)
        durable.write(self.file(run), json.dumps(asdict(self)).encode())


class _Copier:
    """Copies the rows to one online run, or to a series of offline parts."""

    def __init__(self, connection: Connection, config: WandbConfig, run: RunDir) -> None:
        self._connection = connection
        self._config = config
        self._run = run
        self._is_online = config.mode == "online"
        self._rows = WandbRows(run)
        self._deadline = math.inf  # for the last row; it is set when training has ended
        self._size = ""  # the run's `_extent`, as far as it has been read

    def copy_all(self) -> bool:
        """Copy until training has ended. Return False if the time ran out before the rows did."""
        parts = _ClosedParts() if self._is_online else _ClosedParts.read(self._run)
        while True:
            first = parts.rows
            is_done = self._copy_part(parts.count + 1, first)
            copied = self._rows.count - first
            if not self._is_online and copied >= (LEAST_PART_ROWS if is_done else 1):
                parts.add(self._run, self._rows.count)
            if is_done:
                _receipt(self._config, self._run).write_text(self._size)
                return True
            if time.monotonic() > self._deadline:
                return False

    def _copy_part(self, part: int, first: int) -> bool:
        """Write one W&B run, from row number `first` on. Return whether no row is left."""
        with self._open(part) as wandb_run:
            first = max(first, wandb_run.step)
            is_done = self._log_rows(wandb_run, first)
            wandb_run.summary.update(self._rows.summary())
        return is_done

    def _log_rows(self, wandb_run: Any, first: int) -> bool:
        while True:
            has_ended = self._has_training_ended(wait_s=_POLL_S)
            # Take the size first. Other nodes may still add rows, which the receipt must not cover.
            self._size = _extent(self._run)
            wandb_run.summary.update(score_fields(self._run))
            for number, row in self._rows.new():
                if number < first:
                    continue
                wandb_run.log(row, step=number, commit=True)
                if not self._is_online and self._must_close_part(rows=number + 1 - first):
                    return False
            if has_ended:
                return True

    def _must_close_part(self, rows: int) -> bool:
        if rows % _ROWS_PER_POLL == 0:
            self._has_training_ended(wait_s=0)
        # Close a part that the parent would soon kill, or else the next launch must repeat it.
        is_late = rows >= _ROWS_WORTH_KEEPING and time.monotonic() > self._deadline
        return rows >= MOST_PART_ROWS or is_late

    def _has_training_ended(self, wait_s: float) -> bool:
        if self._deadline == math.inf and self._connection.poll(wait_s):
            ended = json.loads(self._connection.recv_bytes())["ended"]
            # Closing a W&B run takes time too, so keep some of the timeout for that.
            self._deadline = ended + 0.6 * self._config.timeout
        return self._deadline < math.inf

    def _open(self, part: int) -> Any:
        import wandb

        run_id = self._run.environment()["run_id"]
        suffix = f"-part{part}" if part > 1 else ""
        if not self._is_online:
            for earlier in self._run.path.glob(f"wandb/offline-run-*-{run_id}{suffix}"):
                shutil.rmtree(earlier)
        wandb_run = wandb.init(
            id=run_id + suffix,
            name=self._run.path.resolve().name + suffix,
            group=None if self._is_online else run_id,
            project=self._config.project,
            entity=self._config.entity,
            mode="online" if self._is_online else "offline",
            dir=self._run.path,
            config=self._run.first_config(),
            resume="allow" if self._is_online else None,
            settings=wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True),
        )
        wandb_run.define_metric("*", step_metric="step")
        return wandb_run

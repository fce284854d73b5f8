"""What runs inside a worker process: it calls the user's function, and reports how that ended."""

import contextlib
import faulthandler
import gc
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist
from tqdm import tqdm

from ft.base.errors import Exit, Fatal
from ft.launcher.local import out_of_memory
from ft.launcher.local.child import send
from ft.launcher.outage import FolderCheck
from ft.parallel.device import NoGpuError
from ft.records import backlog, jsonl, landmark
from ft.watchdog import heartbeat
from ft.watchdog.hang_dump import HangDump

# On this signal a worker prints the stack of every thread and dies, even if the GIL is held.
DUMP_AND_EXIT_SIGNAL = signal.SIGVTALRM
_LOG_HEADER = "--- "  # begins the first line that a new worker appends to its rank's log
_LOG_TAIL_BYTES = 8000
_GLOO_ERROR = re.compile(r"\bgloo/\S+\.(cc|h):\d+")


@dataclass
class WorkerResult:
    """How the user's function ended. It returned a status, refused to go on, or raised an error."""

    status: int | None = None
    refusal: str | None = None  # why a restart would not help
    error: str | None = None  # completes a sentence about the rank, such as "raised KeyError: 1"
    raised: str | None = None  # the name of that exception's type
    in_collective: bool = False  # the error came from a collective, so another rank may be at fault
    outage: str | None = None  # why the run folder could not be used, when the error came
    # With this, both `error` and `refusal` are set. The launcher decides which of them holds.
    out_of_memory: bool = False
    lost_gpu: bool = False  # so this node cannot go on, but the others can

    @property
    def returned(self) -> bool:
        return self.refusal is None and self.error is None

    @property
    def finished(self) -> bool:
        return self.returned and self.status == Exit.FINISHED


def main(
    connection: Connection,
    shared_heartbeat: heartbeat.Heartbeat,
    signal_pipe: Connection,
    folder: FolderCheck,
    work: Callable[..., int],
    args: Sequence[Any],
) -> None:
    """Run `work`, send the result to the launcher, and wait to be killed.

    The worker does not exit, because that would break the collectives of the other ranks. After an
    error they would all report errors of their own, and hide the first. After the last step they
    could fail a run that has finished.
    """
    prepare_process(f"rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']}")
    heartbeat.current = shared_heartbeat
    landmark.expect_in(folder.folder)
    faulthandler.register(DUMP_AND_EXIT_SIGNAL, chain=True)
    # Python runs no signal handler while it waits in a collective. But it writes the number of each
    # signal to this pipe at once, so the launcher still learns of a request to stop.
    os.set_blocking(signal_pipe.fileno(), False)
    signal.set_wakeup_fd(signal_pipe.fileno(), warn_on_full_buffer=False)
    sending = threading.Lock()

    def send_hang_dumps() -> None:
        while connection.recv_bytes():  # the launcher sends nothing but requests for a dump
            # A worker that is slow to answer is taken to hold the GIL. So collect no garbage now,
            # which can take a second, and do not copy the dump. This worker is about to be killed.
            gc.disable()
            dump = vars(HangDump.collect())
            with sending:
                send(connection, {"hang_dump": dump})

    def send_backlog(log: Path, row: jsonl.Row | None) -> None:
        with sending:
            send(connection, {"backlog": str(log), "row": row})

    threading.Thread(target=send_hang_dumps, name="hang-dump", daemon=True).start()
    backlog.observer = send_backlog
    result = _run(work, args, folder)
    with sending:
        send(connection, {"result": asdict(result)})
    threading.Event().wait()


def prepare_process(role: str) -> None:
    """Begin this process's part of its log, and make it safe to kill."""
    print(f"{_LOG_HEADER}{time.ctime()}: {role}, process {os.getpid()}")
    faulthandler.enable()
    # torch.compile uses tqdm, whose default lock is a named semaphore. A worker is always killed,
    # so multiprocessing would end the run with a warning that the semaphore has leaked.
    tqdm.set_lock(threading.RLock())


def summary_of(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _run(work: Callable[..., int], args: Sequence[Any], folder: FolderCheck) -> WorkerResult:
    try:
        return WorkerResult(status=work(*args))
    except Exception as error:
        # Check the folder first. In an outage files seem to be missing, and that is no damage.
        if problem := folder.problem(error):
            traceback.print_exc()
            return WorkerResult(error=f"could not use run.dir ({problem})", outage=problem)
        if isinstance(error, NoGpuError):
            return WorkerResult(error=f"has lost its GPU ({error})", lost_gpu=True)
        if isinstance(error, Fatal):
            return WorkerResult(status=error.status, refusal=str(error))
        traceback.print_exc()
        summary = summary_of(error)
        if out_of_memory.caused(error):
            cause = f"ran out of memory ({summary[:300]})"
            return out_of_memory_result(cause, f"rank {os.environ['RANK']} {cause}")
        return WorkerResult(
            error=f"raised {summary[:200]}",
            raised=type(error).__name__,
            in_collective=is_from_a_collective(error),
        )


def is_from_a_collective(error: Exception) -> bool:
    """gloo has no type of its own. It raises a plain RuntimeError that names its source file."""
    is_gloos = type(error) is RuntimeError and _GLOO_ERROR.search(str(error))
    return isinstance(error, dist.DistError) or bool(is_gloos)


def out_of_memory_result(cause: str, message: str) -> WorkerResult:
    refusal = f"{message}. {out_of_memory.ADVICE}"
    return WorkerResult(Exit.BAD_INPUT, refusal, error=cause, out_of_memory=True)


def last_output(log: Path) -> str:
    """The end of what the most recent worker has printed to a rank's log."""
    with log.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _LOG_TAIL_BYTES, 0))
        tail = "\n" + file.read(_LOG_TAIL_BYTES).decode(errors="replace")
    since_header = tail.split(f"\n{_LOG_HEADER}")[-1]
    return since_header.partition("\n")[2]  # without the rest of the header's line


def torchrun_rank() -> int | None:
    """This process's rank if torchrun started it, and otherwise None."""
    return int(os.environ["RANK"]) if dist.is_torchelastic_launched() else None


def exit_at_once(main: Callable[[], int]) -> NoReturn:
    """Run `main`, and exit with its status without the interpreter's clean-up.

    During that clean-up, gloo's threads sometimes abort the process. Python would also wait for
    any thread that is still waiting for a dead rank.
    """
    try:
        status = main()
    except Exception:
        traceback.print_exc()
        status = 1
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)

"""The frame around a worker's function: how its end is made known."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch.distributed as dist

from ft.errors import Fatal
from ft.launcher.child import send


def main(connection: Connection, work: Callable[..., int], args: Sequence[Any]) -> None:
    """Run `work` under the launcher, report once, and wait to be killed.

    A worker that exited would break its peers' collectives. After an error they would then all
    report errors, and hide the first; after the last step they could fail a finished run.
    """
    env = os.environ
    print(f"--- {time.ctime()}: rank {env['RANK']} of {env['WORLD_SIZE']}, process {os.getpid()}")
    try:
        report: dict[str, Any] = {"status": work(*args)}
    except Fatal as error:
        report = {"status": error.status, "fatal": str(error)}
    except Exception as error:
        traceback.print_exc()
        summary = f"{type(error).__name__}: {error}".partition("\n")[0]
        # gloo raises a bare RuntimeError, which only its text tells from the model's own.
        in_collective = isinstance(error, dist.DistError) or "gloo" in summary.lower()
        report = {"error": summary[:200], "in_collective": in_collective}
    send(connection, report)
    threading.Event().wait()


def torchrun_rank() -> int | None:
    """This process's rank if torchrun started it, and otherwise None."""
    return int(os.environ["RANK"]) if dist.is_torchelastic_launched() else None


def exit_at_once(main: Callable[[], int]) -> NoReturn:
    """Run `main`, and skip the interpreter's clean-up.

    In it, gloo's threads now and then abort the process, and a thread that waits for a dead peer
    would be waited for.
    """
    try:
        status = main()
    except Exception:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)

"""What runs inside a standby process: it warms up, waits for a rank, and becomes its worker.

standby  -> launcher    {"error": null} once it is ready, or the error of its warm-up
launcher -> standby     PING, which it sends back
launcher -> standby     {"env": ..., "log": ...}, the rank's environment and log
"""

import contextlib
import json
import os
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ft.launcher import stop
from ft.launcher.local import child, worker

PING = "ping"
_OOM_SCORE = Path("/proc/self/oom_score_adj")


def main(connection: Connection, warm_up: Callable[[], None], *worker_args: Any) -> None:
    worker.prepare_process("a standby")
    # A standby has nothing to save. And a signal that stayed pending would stop the job much later.
    with stop.dying(), _first_to_be_killed_for_memory():
        try:
            warm_up()
        except Exception as error:
            traceback.print_exc()
            child.send(connection, {"error": f"raised {worker.summary_of(error)[:200]}"})
            return
        child.send(connection, {"error": None})
        while (message := json.loads(connection.recv_bytes())) == PING:
            child.send(connection, PING)
    os.environ.update(message["env"])
    child.send_output_to(Path(message["log"]))
    worker.main(connection, *worker_args)


@contextlib.contextmanager
def _first_to_be_killed_for_memory() -> Iterator[None]:
    """If the host runs out of memory during this block, the kernel picks this process."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):
            before = _OOM_SCORE.read_text()
            _OOM_SCORE.write_text("1000")
            undo.callback(_OOM_SCORE.write_text, before)
        yield

"""The watchdog under torchrun, where no launcher reads the heartbeats.

Each worker watches its own heartbeat from a thread, and exits if it stalls. torchrun then restarts
all the workers.
"""

import contextlib
import faulthandler
import os
import threading
import time
from collections.abc import Iterator

from ft.records.run_dir import RunDir
from ft.watchdog import heartbeat
from ft.watchdog.config import WatchdogConfig
from ft.watchdog.hang_dump import HangDump, stack_file
from ft.watchdog.monitor import HeartbeatMonitor, Stall
from ft.watchdog.timeouts import Timeouts

_POLL_S = 0.2
# torchrun names the first rank that exits. So a rank that only waits for another delays its exit.
_EXIT_DELAY_S = 2.0


@contextlib.contextmanager
def watching_myself(
    config: WatchdogConfig, run: RunDir, rank: int, workload: str
) -> Iterator[None]:
    """End this process with status 1 if its heartbeat stalls during the block.

    Args:
        config: The watchdog's settings.
        run: The run folder, which gets the `hang` event and the stacks.
        rank: This process's rank.
        workload: Identifies the settings. Timeouts learned under another workload are ignored.
    """
    timeouts = Timeouts(config, run, workload)
    timeouts.read_events(int(os.environ.get("WORLD_SIZE", 1)))
    earlier_hangs = len(run.key_events("hang"))
    done = threading.Event()
    args = (timeouts, run, rank, earlier_hangs, done)
    thread = threading.Thread(target=_watch, args=args, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        faulthandler.cancel_dump_traceback_later()


def _watch(
    timeouts: Timeouts, run: RunDir, rank: int, earlier_hangs: int, done: threading.Event
) -> None:
    monitor = HeartbeatMonitor({rank: heartbeat.current}, timeouts)
    while not done.wait(_POLL_S):
        if stalls := monitor.stalls():
            try:
                # The last stall is a save, if any save has stalled.
                _report(stalls[-1], run, earlier_hangs)
            finally:
                os._exit(1)
        if rank == 0:
            timeouts.log_if_changed()
        # This thread cannot run while a hung thread holds the GIL. faulthandler's timer needs no
        # GIL, so it ends the process if we do not come back here in time.
        timeout = timeouts.of(heartbeat.current.phase(), compiling=heartbeat.current.compiling)
        faulthandler.dump_traceback_later(2 * timeout + 1, exit=True)


def _report(stall: Stall, run: RunDir, earlier_hangs: int) -> None:
    """Save this rank's stacks. Log a `hang` event too, unless another rank is the cause.

    `earlier_hangs` is the number of `hang` events that the run had when this rank started.
    """
    dump = HangDump.collect()
    step = heartbeat.current.step
    folder = run.hang_folder(len(run.key_events("start")))
    dump.save(folder, stall.rank)
    if dump.waiting_in and not stall.in_background:
        time.sleep(_EXIT_DELAY_S)
        run.warn(f"rank {stall.rank} waited too long in {dump.waiting_in} (see {folder})")
        return
    if len(run.key_events("hang")) > earlier_hangs:
        return  # another rank has hung, and its exit has broken the collective that we waited in
    run.log_event(
        "hang",
        rank=stall.rank,
        phase=stall.phase,
        step=step,
        seconds=stall.seconds,
        pid=os.getpid(),
        cause=f"hung at step {step} (phase: {stall.phase})",
        log=str(stack_file(folder, stall.rank)),
    )

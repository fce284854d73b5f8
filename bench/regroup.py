"""How long many launchers take to regroup: `python -m bench.regroup [NODES ...]`.

The launchers are real, and meet in a TCP store on loopback. Each has one worker, which only sleeps
and beats. A time is from the kill, or from the start of the new launchers, until every worker of
the next group runs.

They get a network of their own, because torch asks the DNS server about each connection to a store.
"""

import argparse
import contextlib
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing import resource_tracker
from pathlib import Path
from typing import NoReturn

import ft
from bench.figures import header, machine, number, row
from bench.inside import joined
from bench.workspace import PRIVATE_NETWORK, interruptible
from ft.launcher import agent
from ft.launcher.cluster import network
from ft.launcher.local import fork_server
from ft.records import jsonl
from ft.watchdog import heartbeat

SEVERAL = 8
COLUMNS = ("Lose one", "Add one", "Lose eight", "Add eight")
_TIMEOUT_S = 300
_SETTLE_S = 2.0  # between two changes, so that the last one's work is done


class Launchers:
    """A job of up to `count` launchers. They are forks of this process, and share its memory."""

    def __init__(self, count: int, folder: Path, endpoint: str) -> None:
        self._count = count
        self._folder = folder
        self._endpoint = endpoint
        self._pids: list[int] = []
        self._started = 0
        self._workers = jsonl.Follower(folder / "workers.jsonl")
        self._start_times: dict[str, list[float]] = defaultdict(list)  # of each group's workers

    def add(self, count: int) -> float:
        """Start more launchers, and return the seconds until they are all in the group."""
        began = time.time()
        for _ in range(count):
            self._started += 1
            self._pids.append(os.fork() or self._be_launcher(f"node-{self._started}"))
        return self._wait_for_group() - began

    def lose(self, count: int) -> float:
        """Kill the oldest launchers and their workers, and return the seconds until a new group."""
        began = time.time()
        self.kill(count)
        return self._wait_for_group() - began

    def kill(self, count: int | None = None) -> None:
        victims = self._pids[:count]
        del self._pids[:count]
        for pid in victims:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        for pid in victims:
            os.waitpid(pid, 0)

    def _be_launcher(self, name: str) -> NoReturn:
        try:
            os.setpgid(0, 0)
            fork_server.fork_now()
            least = max(self._count - SEVERAL, 1)
            config = ft.LaunchConfig(
                nnodes=f"{least}:{self._count}",
                node=name,
                addr="127.0.0.1",
                endpoint=self._endpoint,
                max_restarts=100,  # these workers make no step, which would give restarts back
            )
            with joined(config, self._folder) as run:
                log = self._folder / "workers.jsonl"
                agent.launch(config, 1, run, sleep_and_beat, log, watchdog=ft.WatchdogConfig())
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _wait_for_group(self) -> float:
        """Wait until a new group has all the live launchers. Returns when its last worker began."""
        deadline = time.monotonic() + _TIMEOUT_S
        while time.monotonic() < deadline:
            time.sleep(0.2)
            for worker in self._workers.read():
                times = self._start_times[worker["group"]]
                times.append(worker["time"])
                if len(times) == worker["size"] == len(self._pids):
                    time.sleep(_SETTLE_S)
                    return max(times)
        raise TimeoutError(f"no group of {len(self._pids)} has formed")


def sleep_and_beat(log: Path) -> ft.Exit:
    group = f"{os.environ['MASTER_PORT']}-{os.environ['WORLD_SIZE']}"  # each has its own store
    jsonl.append(log, {"time": time.time(), "group": group, "size": int(os.environ["WORLD_SIZE"])})
    while not heartbeat.current.order:
        time.sleep(0.25)
        heartbeat.tick()
    return ft.Exit.REGROUP


@contextlib.contextmanager
def _store_server() -> Iterator[str]:
    """Serve a store in a process of its own, since this one must have no threads when it forks."""
    read_end, write_end = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            server = network.serve_store("127.0.0.1")
            os.write(write_end, str(server.port).encode())
            signal.pause()
        finally:
            os._exit(0)
    os.close(write_end)
    try:
        yield f"127.0.0.1:{os.read(read_end, 16).decode()}"
    finally:
        os.close(read_end)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def measure(count: int, rounds: int) -> dict[str, list[float]]:
    """The seconds of each of `COLUMNS` in each round, for a job of `count` nodes."""
    for module in fork_server.PRELOAD:  # once here, and not in each launcher's fork server
        __import__(module)
    resource_tracker.ensure_running()
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="bench-") as folder, _store_server() as endpoint:
        launchers = Launchers(count, Path(folder), endpoint)
        try:
            launchers.add(count)
            changes = {"one": 1, "eight": SEVERAL} if count >= 2 * SEVERAL else {"one": 1}
            for _ in range(rounds):
                for name, nodes in changes.items():
                    seconds[f"Lose {name}"].append(launchers.lose(nodes))
                    seconds[f"Add {name}"].append(launchers.add(nodes))
        finally:
            launchers.kill()
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.regroup", description=__doc__)
    parser.add_argument("nodes", nargs="*", type=int, default=[4, 8, 16, 32, 64])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--this-network", action="store_true", help="use no network namespace")
    given = parser.parse_args()
    if not given.this_network:
        command = [sys.executable, "-m", "bench.regroup", "--this-network", *sys.argv[1:]]
        os.execvp(PRIVATE_NETWORK[0], [*PRIVATE_NETWORK, *command])
    print(f"{machine('cpu')}\n\n{header('Nodes', *COLUMNS)}", flush=True)
    for count in given.nodes:
        seconds = measure(count, given.rounds)
        medians = {name: f"{number(statistics.median(s))} s" for name, s in seconds.items()}
        print(row(str(count), *(medians.get(name, "-") for name in COLUMNS)), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(interruptible(main))

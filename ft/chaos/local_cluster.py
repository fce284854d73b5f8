"""Runs the nodes of one job as real launchers on this machine, and holds its ranks between steps.

The ranks wait at a step gate (`ft/session/step_gate.py`), so they make only the steps that the
trial allows. A fault can then be injected at a known step, however fast the model is.
"""

import contextlib
import itertools
import random
import shutil
import signal
import string
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ft.base.errors import Exit, Fatal
from ft.base.faults import Fault
from ft.chaos.settings import TrialSettings
from ft.harness import Job
from ft.parallel import device
from ft.records import jsonl
from ft.records.run_dir import RunDir
from ft.session.step_gate import StepGate

Overrides = Mapping[str, Any]  # config values by dotted key, such as {"launch.nproc": 2}
# Starts one launcher, given its run folder, its overrides and its extra environment variables.
StartLauncher = Callable[[RunDir, Overrides, Mapping[str, str]], Job]

_POLLS_PER_PROCESS_SCAN = 10
_POLL_S = 0.05
_SHOWN_OUTPUT_LINES = 15


class LocalCluster:
    """The nodes of one job, named a, b and so on. Its waits raise `Fatal` if the job goes wrong.

    Args:
        start_launcher: Starts the launcher of one node.
        run: The job's run folder.
        ram: A folder in which each node gets a subfolder as its RAM.
        settings: The job's size and save intervals.
    """

    def __init__(
        self, start_launcher: StartLauncher, run: RunDir, ram: Path, settings: TrialSettings
    ) -> None:
        self.run = run
        self.settings = settings
        self.live: dict[str, Job] = {}  # the nodes that are running, by name
        self._start_launcher = start_launcher
        self._ram = ram
        environments = device.split_into_nodes(settings.device, settings.nproc, settings.max_nodes)
        self._environments = dict(zip(string.ascii_lowercase, environments, strict=False))
        self._logs = [run.follow(run.metrics_file), run.follow(run.events_file)]
        self._rows: list[jsonl.Row] = []
        self._fault_began = 0.0
        self._jobs = contextlib.ExitStack()
        self._gate = StepGate(until=settings.first_step)
        self._gate.write(run)

    def close(self) -> None:
        """Kill every process that is left, and remove the step gate."""
        self._jobs.close()
        StepGate.path(self.run).unlink(missing_ok=True)

    # Reading the logs

    def begin_fault(self) -> None:
        """Make `recent_events` leave out everything that was logged before now."""
        self._fault_began = time.time()

    def all_events(self, *names: str, **fields: Any) -> list[jsonl.Row]:
        """Return the events that have one of these names and all these fields, oldest first.

        A row of metrics counts as an event named `step`.
        """
        self._read_logs()
        rows = [
            row for row in self._rows if row["event"] in names and row.items() >= fields.items()
        ]
        return sorted(rows, key=lambda row: row["time"])

    def recent_events(self, *names: str, **fields: Any) -> list[jsonl.Row]:
        """Like `all_events`, but only since the last call of `begin_fault`."""
        return [
            row for row in self.all_events(*names, **fields) if row["time"] >= self._fault_began
        ]

    def _read_logs(self) -> None:
        for log in self._logs:
            self._rows += [{"event": "step", **row} for row in log.read()]

    def workers(self) -> list[jsonl.Row]:
        """Return the rank, the node and the pid of each worker in the newest group."""
        starts = self.all_events("start")
        return starts[-1]["workers"] if starts else []

    def next_step(self) -> int:
        """Return the step before which the ranks are waiting."""
        return self.all_events("held")[-1]["step"]

    def random_rank(self, rng: random.Random) -> int:
        return rng.randrange(len(self.workers()))

    def random_node(self, rng: random.Random) -> str:
        return rng.choice(sorted(self.live))

    # Starting and ending nodes

    def idle_nodes(self) -> list[str]:
        return [node for node in self._environments if node not in self.live]

    def ram(self, node: str) -> Path:
        return self._ram / node

    def start(self, *nodes: str) -> None:
        settings = self.settings
        for node in nodes:
            overrides = {
                "launch.nnodes": f"{settings.min_nodes}:{settings.max_nodes}",
                "launch.nproc": settings.nproc,
                "launch.node": node,
                "parallel.replicas": settings.replicas,
                "checkpoint.every": settings.disk_every,
                "checkpoint.memory_every": settings.memory_every,
                "checkpoint.memory_dir": str(self.ram(node)),
            }
            job = self._start_launcher(self.run, overrides, self._environments[node])
            self.live[node] = self._jobs.enter_context(job)

    def grow_to(self, count: int) -> None:
        """Start idle nodes until at least `count` are running."""
        while len(self.live) < count:
            self.start(self.idle_nodes()[0])

    def kill_nodes(self, *nodes: str) -> None:
        """Kill all processes of these nodes at once. Their RAM stays; see `erase_ram`."""
        jobs = [self.live.pop(node) for node in nodes]
        # Freeze all nodes first, so that none can react to the death of another.
        for job in jobs:
            job.signal_all(signal.SIGSTOP)
        for job in jobs:
            job.kill_all()

    def erase_ram(self, *nodes: str) -> None:
        for node in nodes:
            shutil.rmtree(self.ram(node), ignore_errors=True)

    def wait_for_exit(self, status: int, *nodes: str) -> None:
        """Wait until these nodes have no process left. Their launchers must exit with `status`."""
        jobs = {node: self.live.pop(node) for node in nodes}
        for node, job in jobs.items():
            self.wait(job.has_ended, f"the end of node {node}")
            if job.process.returncode != status:
                raise Fatal(_describe_exit(node, job, f", not {int(status)}"))

    def node_of(self, rank: int) -> str:
        return self.workers()[rank]["node"]

    def kill_worker(self, rank: int) -> None:
        self.live[self.node_of(rank)].signal_worker(rank)

    # The step gate

    def add_faults(self, *faults: Fault) -> None:
        """Give faults to the ranks. They get them with the next write of the step gate."""
        self._gate.faults += [asdict(fault) for fault in faults]

    def wait_until_held(self) -> None:
        """Wait until all live nodes form one group that waits at the gate, with no save running."""
        # The write has a new serial number, so an older `held` event cannot satisfy this wait.
        self._gate.write(self.run)

        def is_held() -> bool:
            changes = self.all_events("start", "held", "released")
            if not changes or changes[-1].get("serial") != self._gate.serial:
                return False
            return {worker["node"] for worker in self.workers()} == self.live.keys()

        self.wait(is_held, f"a group of {', '.join(self.live)} at step {self._gate.until + 1}")

    def run_to(self, step: int) -> None:
        """Let the ranks train up to and including `step`, through any failures on the way.

        `step` must come before the last step, because a finished job does not wait at the gate.
        """
        steps = self.all_events("step")
        if steps and step >= steps[-1]["last_step"]:
            raise Fatal("the fault did not fire, or was not noticed, before the run's last step")
        self._gate.until = max(step, self._gate.until)
        self.wait_until_held()

    def release_to(self, step: int) -> None:
        """Let the ranks train up to and including `step`, and do not wait for them."""
        self._gate.until = max(step, self._gate.until)
        self._gate.write(self.run)

    def run_until(self, condition: Callable[[], object]) -> None:
        """Let the ranks make one step at a time, until `condition` is true."""
        while not condition():
            self.run_to(self.next_step())

    def finish(self) -> None:
        """Let the job run to its end, and check that it has freed its RAM."""
        StepGate.path(self.run).unlink()
        nodes = list(self.live)
        self.wait_for_exit(Exit.FINISHED, *nodes)
        leftovers = [str(path) for node in nodes for path in self.ram(node).glob("*")]
        if leftovers:
            raise Fatal(f"the finished job has left snapshots behind: {', '.join(leftovers)}")

    def wait_for(self, name: str, after: float) -> None:
        """Wait for an event that is logged after this Unix time."""
        self.wait(
            lambda: any(row["time"] >= after for row in self.all_events(name)), f"a `{name}` event"
        )

    def wait(self, condition: Callable[[], bool], what: str) -> None:
        """Wait for `condition`. There is no time limit as long as the job keeps logging."""
        timeout_s = self.settings.stuck_after_s
        row_count = len(self._rows)
        last_progress = time.monotonic()
        for polls in itertools.count(1):
            if condition():
                return
            for node, job in self.live.items():
                # This reads all of /proc. It also notes processes before their parents can die.
                looks = polls % _POLLS_PER_PROCESS_SCAN == 0
                if looks and job.has_ended() and not self.recent_events("finish"):
                    raise Fatal(_describe_exit(node, job))
            self._read_logs()
            if len(self._rows) != row_count:
                row_count = len(self._rows)
                last_progress = time.monotonic()
            elif time.monotonic() - last_progress > timeout_s:
                raise Fatal(f"the job is stuck: no sign of {what} for {timeout_s:.0f} s")
            time.sleep(_POLL_S)


def _describe_exit(node: str, job: Job, remark: str = "") -> str:
    last_lines = "\n".join(job.output().splitlines()[-_SHOWN_OUTPUT_LINES:])
    return f"node {node} ended with status {job.process.returncode}{remark}:\n{last_lines}"

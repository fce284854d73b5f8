"""Faults of the machinery that recovers: the launcher, its fork server, and the run folder."""

import contextlib
import random
import resource
import signal
import time
from collections.abc import Iterator

import psutil

from ft.chaos.local_cluster import LocalCluster
from ft.chaos.outcome import FiredFault

OUTAGE_S = 2.0


def _worker_and_server(
    cluster: LocalCluster, rank: int
) -> tuple[psutil.Process, psutil.Process | None]:
    """A rank's worker, and the server that forked it. A standby can outlive its server."""
    job = cluster.live[cluster.node_of(rank)]
    worker = job.worker(rank)
    parent = worker.parent()
    return worker, parent if parent in job.processes() else None


def freeze_fork_server(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Send SIGSTOP to a node's fork server, and kill a rank there, so that it is needed."""
    rank = cluster.random_rank(rng)
    worker, server = _worker_and_server(cluster, rank)
    fired = FiredFault(f"node {cluster.node_of(rank)}")
    if server:
        server.suspend()
    worker.kill()
    return fired


def kill_fork_server(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Kill a node's fork server and a rank. Half of the time, kill the next server too."""
    rank = cluster.random_rank(rng)
    worker, server = _worker_and_server(cluster, rank)
    if not server:
        fired = FiredFault(f"node {cluster.node_of(rank)}, already dead")
        worker.kill()
        return fired
    launcher = server.parent()
    assert launcher
    earlier_children = set(launcher.children())
    is_twice = rng.random() < 0.5
    fired = FiredFault(f"node {cluster.node_of(rank)}{', twice' if is_twice else ''}")
    server.kill()
    worker.kill()
    if is_twice:  # the new server needs seconds for its imports, and the restart waits for it

        def new_servers() -> set[psutil.Process]:
            return set(launcher.children()) - earlier_children

        cluster.wait(lambda: bool(new_servers()), "a new fork server")
        new_servers().pop().kill()
    return fired


def freeze_launcher(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Stop a launcher, but not its ranks, until the other nodes have given it up."""
    node = cluster.random_node(rng)
    launcher = cluster.live[node].process
    can_go_on = len(cluster.live) > cluster.settings.min_nodes
    wakes_at = "start" if can_go_on and rng.random() < 0.5 else "failure"
    fired = FiredFault(f"node {node}")
    launcher.send_signal(signal.SIGSTOP)
    cluster.wait_for(wakes_at, after=fired.fired_at)
    launcher.send_signal(signal.SIGCONT)
    return fired


def interrupt_folder(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Make the run folder unwritable for two seconds."""
    fired = FiredFault("all nodes")
    with _unwritable(cluster):
        time.sleep(OUTAGE_S)
    # The limit holds for files in RAM too. A group that has just then checked its room there has
    # turned its snapshots off, and later faults need them.
    cluster.wait_until_held()
    warnings = [row["message"] for row in cluster.recent_events("warning")]
    if any(message.startswith("no snapshots in memory") for message in warnings):
        fired.expected_failures += 1
        cluster.kill_worker(0)
    return fired


def kill_in_outage(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Let the job train while the run folder is unwritable, and kill a rank half way through."""
    rank = cluster.random_rank(rng)
    worker = cluster.live[cluster.node_of(rank)].worker(rank)
    fired = FiredFault(f"all nodes, and rank {rank}")
    with _unwritable(cluster):
        cluster.release_to(cluster.next_step() + 1)
        time.sleep(OUTAGE_S / 2)
        with contextlib.suppress(psutil.NoSuchProcess):  # the outage may have ended its group
            worker.kill()
        time.sleep(OUTAGE_S / 2)
    return fired


@contextlib.contextmanager
def _unwritable(cluster: LocalCluster) -> Iterator[None]:
    """Make the kernel refuse all writes of the job to any file. A mount would need root."""
    usual, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    _limit_file_size(cluster, (0, hard))
    try:
        yield
    finally:
        _limit_file_size(cluster, (usual, hard))


def _limit_file_size(cluster: LocalCluster, limits: tuple[int, int]) -> None:
    has_changed = True
    while has_changed:  # again, for any process that has just been forked with the old limits
        has_changed = False
        for job in cluster.live.values():
            for process in job.processes():
                with contextlib.suppress(ProcessLookupError):
                    previous = resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)
                    has_changed |= previous != limits

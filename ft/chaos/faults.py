"""Every kind of fault in a chaos trial: what it needs from the job, and how to inject it.

`KINDS`, at the end, lists them. Each injecting function is called while the ranks wait at the step
gate, and returns only after its fault has fired. Some of them are in `file_faults` and
`launcher_faults`.
"""

import itertools
import random
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ft.base.errors import Exit
from ft.base.faults import BAD_BATCHES, Fault
from ft.chaos import file_faults, launcher_faults
from ft.chaos.local_cluster import LocalCluster
from ft.chaos.outcome import FiredFault
from ft.chaos.settings import Need
from ft.guard import straggler
from ft.records import jsonl

SLOW_STEPS = straggler.WINDOW * (straggler.PERSISTENT + 2)  # enough for a straggler to be reported
_STEP_PHASES = ("forward", "backward", "update")
_RECOVERY_MOMENTS = ("failure", "restore")

Inject = Callable[[LocalCluster, random.Random], FiredFault]


# Faults that fire inside a rank, at an exact point


def _fire_in_ranks(cluster: LocalCluster, *faults: Fault, expected_failures: int) -> FiredFault:
    """Give the faults to the ranks, and let the job train until all of them have fired."""

    def fired() -> list[jsonl.Row]:
        # Bad data logs an `inject` event too, but it is not one of these faults.
        return [row for row in cluster.recent_events("inject") if row["kind"] != "bad_batch"]

    cluster.add_faults(*faults)
    cluster.run_until(lambda: len(fired()) >= len(faults))
    where = " and ".join(f"rank {row['rank']}" for row in fired())
    return FiredFault(where, expected_failures, fired_at=fired()[0]["time"])


def _step_with_saves_running(cluster: LocalCluster) -> int:
    """Return the step after the next. No save runs at the gate, but the next step starts some."""
    return cluster.next_step() + 1


def fail_rank(
    kind: str, phase: str | Sequence[str], cluster: LocalCluster, rng: random.Random
) -> FiredFault:
    """Make a rank die or hang at `phase`, or at a random one of several phases."""
    if not isinstance(phase, str):
        phase = rng.choice(phase)
    rank = 0 if phase == "commit" else cluster.random_rank(rng)  # only rank 0 commits
    fault = Fault(kind, _step_with_saves_running(cluster), rank, phase)
    return _fire_in_ranks(cluster, fault, expected_failures=1)


def corrupt_rank(kind: str, cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Corrupt a weight or a gradient. No process fails: the spike guard must undo the damage."""
    # A user's last layer may have fewer rows than there are ranks. Rank 0 always holds one.
    rank = 0 if cluster.settings.own_loop else cluster.random_rank(rng)
    fault = Fault(kind, _step_with_saves_running(cluster), rank)
    return _fire_in_ranks(cluster, fault, expected_failures=0)


def miscalculate(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Make a rank's gradients wrong in their lowest bits, until its process ends."""
    fault = Fault("sdc", cluster.next_step(), cluster.random_rank(rng))
    return _fire_in_ranks(cluster, fault, expected_failures=0)


def train_until_audited(cluster: LocalCluster, fired: FiredFault) -> None:
    def was_audited() -> bool:
        audits = cluster.recent_events("corruption", "audit")
        return any(row["time"] >= fired.fired_at for row in audits)

    cluster.run_until(was_audited)


def kill_in_restore(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Kill a rank, and then kill one again while the job is restoring."""
    first = Fault("kill", cluster.next_step(), cluster.random_rank(rng))
    second = Fault("kill", 0, cluster.random_rank(rng), "restore")
    return _fire_in_ranks(cluster, first, second, expected_failures=2)


def fail_two_ranks(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Make two ranks fail in the same step, in different ways."""
    step = _step_with_saves_running(cluster)
    ranks = rng.sample(range(len(cluster.workers())), 2)
    kinds = rng.sample(["kill", "exception", "hang"], 2)
    faults = [
        Fault(kind, step, rank, rng.choice(_STEP_PHASES))
        for kind, rank in zip(kinds, ranks, strict=True)
    ]
    return _fire_in_ranks(cluster, *faults, expected_failures=2)


def slow_rank(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Delay a rank in each step, by at least the time of a whole step."""
    rows = cluster.all_events("step")[-20:]
    gaps = [later["time"] - earlier["time"] for earlier, later in itertools.pairwise(rows)]
    step_s = min(gaps, default=0)  # the longer gaps include waits at the step gate
    delay_s = max(step_s, 3 * straggler.LEAST_LAG_S)
    step = cluster.next_step()
    fault = Fault("slow", step, cluster.random_rank(rng), seconds=delay_s, steps=SLOW_STEPS)
    fired = _fire_in_ranks(cluster, fault, expected_failures=0)
    cluster.run_to(step + SLOW_STEPS)
    return fired


def train_on_bad_data(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Train until the job rolls back or is past the noise, which was in its data from the start."""
    [noise] = cluster.all_events("decision", kind="noise")
    fired = FiredFault(f"positions {noise['start']} to {noise['end'] - 1}", expected_failures=0)
    tokens_at_end = noise["end"] * cluster.run.first_config()["model"]["block_size"]

    def is_past_the_noise() -> bool:
        return any(row["tokens"] >= tokens_at_end for row in cluster.recent_events("step"))

    cluster.run_until(lambda: cluster.recent_events("rollback") or is_past_the_noise())
    return fired


def kill_in_rollback(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Train on the bad data, and kill a rank during the rollback that follows."""
    fault = Fault("kill", 0, cluster.random_rank(rng), "rollback")
    return _fire_in_ranks(cluster, fault, expected_failures=1)


# Faults of whole nodes. A `FiredFault` notes the time, so each is created before the signal.


def kill_launcher(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Kill only a node's launcher. Its workers must then exit by themselves."""
    node = cluster.random_node(rng)
    fired = FiredFault(f"node {node}")
    cluster.live[node].process.kill()
    cluster.wait_for_exit(-signal.SIGKILL, node)
    return fired


def lose_node(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Kill a node's processes, and erase its RAM."""
    node = cluster.random_node(rng)
    fired = FiredFault(f"node {node}")
    cluster.kill_nodes(node)
    cluster.erase_ram(node)
    return fired


def fail_two_nodes(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Lose one node, and kill a rank on another node at the same time."""
    lost_node, other_node = rng.sample(sorted(cluster.live), 2)
    rank = next(worker["rank"] for worker in cluster.workers() if worker["node"] == other_node)
    fired = FiredFault(f"node {lost_node} and rank {rank}", expected_failures=2)
    cluster.live[lost_node].signal_all(signal.SIGSTOP)  # so that it cannot react to the kill
    cluster.kill_worker(rank)
    cluster.kill_nodes(lost_node)
    cluster.erase_ram(lost_node)
    return fired


def join_node(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    node = rng.choice(cluster.idle_nodes())
    cluster.start(node)
    return FiredFault(f"node {node}", expected_failures=0)


def _preempt(cluster: LocalCluster, *nodes: str) -> None:
    for node in nodes:
        cluster.live[node].signal_all(signal.SIGTERM)
    cluster.wait_for_exit(Exit.STOPPED, *nodes)


def preempt_node(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Send SIGTERM to every process of one node, as a scheduler does."""
    node = cluster.random_node(rng)
    fired = FiredFault(f"node {node}", expected_failures=0)
    _preempt(cluster, node)
    return fired


def preempt_job(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Send SIGTERM to every process of the job, and launch it again after it has stopped."""
    nodes = sorted(cluster.live)
    fired = FiredFault("all nodes", expected_failures=0)
    _preempt(cluster, *nodes)
    cluster.start(*nodes)
    return fired


def kill_job(cluster: LocalCluster, rng: random.Random) -> FiredFault:
    """Kill every process of the job, erase all RAM half of the time, and launch the job again."""
    nodes = sorted(cluster.live)
    loses_ram = rng.random() < 0.5
    fired = FiredFault("all nodes, and RAM" if loses_ram else "all nodes", expected_failures=0)
    cluster.kill_nodes(*nodes)
    if loses_ram:
        cluster.erase_ram(*nodes)
    cluster.start(*nodes)
    return fired


# Overlapping faults


def strike_in_recovery(
    second: Inject, moments: Sequence[str], cluster: LocalCluster, rng: random.Random
) -> FiredFault:
    """Kill a rank, and inject a `second` fault before the job has recovered from that.

    It comes at one of these `moments`. At `failure` the launchers have just agreed on the cause,
    and are about to form the next group. At `restore` a new rank hangs in its restore, so the
    second fault must end that group.
    """
    rank = cluster.random_rank(rng)
    moment = rng.choice(moments)
    if moment == "restore":
        cluster.add_faults(Fault("hang", 0, rank, "restore"))
        cluster.wait_until_held()
    fired = FiredFault(f"rank {rank}")
    cluster.kill_worker(rank)
    cluster.wait_for("inject" if moment == "restore" else "failure", after=fired.fired_at)
    later = second(cluster, rng)
    fired.where += f", {later.where}"
    fired.expected_failures += later.expected_failures
    return fired


@dataclass(frozen=True)
class Kind:
    """One kind of fault.

    Args:
        inject: Injects the fault, and returns after it has fired.
        needs: What the job must provide for the fault to be possible.
        steps: How many steps the injection takes.
        saves: How many intervals between saves it takes, in addition to those steps.
        node_change: How many nodes the job gains by it; negative if it loses some.
    """

    inject: Inject
    needs: Need = Need.NOTHING
    steps: int = 2
    saves: int = 0
    node_change: int = 0


def _broken_file_kinds(tier: str, needs: Need, saves: int) -> dict[str, Kind]:
    break_file = partial(file_faults.break_file, tier)
    return {
        f"damaged-{tier}": Kind(partial(break_file, delete=False), needs, saves=saves),
        f"missing-{tier}": Kind(partial(break_file, delete=True), needs, saves=saves),
    }


# A change of this order changes the schedule that each seed draws.
KINDS = {
    "kill-forward": Kind(partial(fail_rank, "kill", "forward")),
    "kill-backward": Kind(partial(fail_rank, "kill", "backward")),
    "kill-update": Kind(partial(fail_rank, "kill", "update")),
    "kill-snapshot": Kind(partial(fail_rank, "kill", "snapshot"), Need.RAM, saves=1),
    "kill-send": Kind(partial(fail_rank, "kill", "send"), Need.RAM | Need.PEERS, saves=1),
    "kill-flush": Kind(partial(fail_rank, "kill", ("save", "commit")), Need.DISK, steps=3, saves=1),
    "kill-restore": Kind(kill_in_restore),
    "kill-rollback": Kind(
        kill_in_rollback, Need.BAD_DATA | Need.SPIKE_GUARD | Need.FIXED_BATCH, steps=BAD_BATCHES
    ),
    "exception": Kind(partial(fail_rank, "exception", _STEP_PHASES)),
    "stopped-rank": Kind(partial(fail_rank, "freeze", _STEP_PHASES)),
    "sleeping-rank": Kind(partial(fail_rank, "hang", _STEP_PHASES)),
    "slow-rank": Kind(slow_rank, Need.TWO_RANKS, steps=SLOW_STEPS + 1),
    "bitflip": Kind(partial(corrupt_rank, "bitflip"), Need.SPIKE_GUARD),
    "nan": Kind(partial(corrupt_rank, "nan"), Need.SPIKE_GUARD),
    "bad-batch": Kind(train_on_bad_data, Need.BAD_DATA, steps=BAD_BATCHES),
    "kill-launcher": Kind(
        kill_launcher, Need.LOSABLE_NODE | Need.LAUNCHER_PROCESS, steps=0, node_change=-1
    ),
    "lose-node": Kind(lose_node, Need.LOSABLE_NODE, steps=0, node_change=-1),
    "join-node": Kind(join_node, Need.ROOM_FOR_NODE, steps=2, node_change=1),
    "preempt-node": Kind(
        preempt_node, Need.TWO_NODES | Need.ELASTIC | Need.LAUNCHER_PROCESS, steps=2, node_change=-1
    ),
    "preempt-job": Kind(preempt_job, Need.LAUNCHER_PROCESS, steps=4),
    "kill-job": Kind(kill_job),
    **_broken_file_kinds("memory", Need.RAM | Need.DISK, saves=2),
    **_broken_file_kinds("peer", Need.RAM | Need.DISK | Need.PEERS, saves=2),
    **_broken_file_kinds("disk", Need.DISK | Need.OLDER_CHECKPOINT, saves=2),
    "full-disk": Kind(file_faults.fill_disk, Need.DISK, saves=2),
    "two-ranks": Kind(fail_two_ranks, Need.TWO_RANKS),
    "two-nodes": Kind(fail_two_nodes, Need.TWO_NODES, steps=0, node_change=-1),
    "sdc": Kind(miscalculate, Need.AUDITS),
    "out-of-memory": Kind(partial(fail_rank, "oom", _STEP_PHASES)),
    "frozen-server": Kind(launcher_faults.freeze_fork_server, steps=0),
    "dead-server": Kind(launcher_faults.kill_fork_server, steps=0),
    "frozen-launcher": Kind(
        launcher_faults.freeze_launcher, Need.TWO_NODES | Need.LAUNCHER_PROCESS
    ),
    "outage": Kind(launcher_faults.kill_in_outage),
    "overlap-node": Kind(
        partial(strike_in_recovery, lose_node, _RECOVERY_MOMENTS),
        Need.LOSABLE_NODE,
        steps=0,
        node_change=-1,
    ),
    "overlap-job": Kind(partial(strike_in_recovery, kill_job, _RECOVERY_MOMENTS)),
    "overlap-preempt": Kind(
        partial(strike_in_recovery, preempt_job, ["failure"]), Need.LAUNCHER_PROCESS, steps=4
    ),
    "overlap-outage": Kind(
        partial(strike_in_recovery, launcher_faults.interrupt_folder, ["failure"]), steps=1
    ),
}

# These may come while an `sdc` is at work, before any audit has seen it. Each ends its process.
AFTER_SDC = (
    *("kill-forward", "kill-backward", "kill-update", "kill-snapshot", "kill-send", "kill-flush"),
    *("kill-restore", "exception", "sleeping-rank", "two-ranks", "kill-launcher", "lose-node"),
    *("join-node", "preempt-node", "preempt-job", "kill-job", "overlap-job", "overlap-preempt"),
)

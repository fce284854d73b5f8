"""The gradient bytes between two nodes of four ranks, counted on their network interfaces.

Each node is a network namespace, and a pair of virtual interfaces joins them. Each kind of sum
makes a step. A pass with no gradient gives the bytes that gather weights, which are left out.
"""

import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

import ft
import gpt
from bench.figures import header, number, row
from bench.inside import joined
from bench.workspace import environment_with, interruptible
from ft.launcher import agent
from ft.launcher.local import fork_server
from ft.parallel import sharding
from ft.parallel.gradients import Gradients
from ft.parallel.group import Group
from ft.parallel.sum_plan import SumPlan

RANKS_ON_A_NODE = 4
VOCABULARY = 257
INTERFACES = ("to-b", "to-a")  # of the first node, and of the second


class Sum(NamedTuple):
    config: ft.ParallelConfig
    micro_batches: int = 8
    replicas: int = 1


# For each layout, the first sum is the one that the others are compared with.
SUMS = {
    "FSDP, `reduce=native`": Sum(ft.ParallelConfig(reduce="native")),
    "FSDP, `sum_group=1`": Sum(ft.ParallelConfig(sum_group=1)),
    "FSDP, `sum_group=1`, bf16": Sum(ft.ParallelConfig(sum_group=1, precision="bf16")),
    "FSDP, `sum_group=4`": Sum(ft.ParallelConfig(sum_group=4)),
    "FSDP, `sum_group=8`": Sum(ft.ParallelConfig(sum_group=8)),
    "HSDP, `reduce=native`": Sum(ft.ParallelConfig(reduce="native"), 16, replicas=2),
    "HSDP, `sum_group=8`, one group a node": Sum(ft.ParallelConfig(sum_group=8), 16, replicas=2),
    "HSDP, `sum_group=8`, four groups a node": Sum(ft.ParallelConfig(sum_group=8), 64, replicas=2),
}


def measure() -> dict[str, float]:
    """For each of `SUMS`, the bytes that cross the network in a step, for each parameter."""
    with tempfile.TemporaryDirectory(prefix="bench-", dir=".") as folder:
        command = ["unshare", "--net", "--map-root-user", *_module("connect", folder)]
        subprocess.run(command, env=environment_with(), check=True)
        return json.loads(Path(folder, "bytes.json").read_text())


def rows() -> Iterator[str]:
    measured = measure()
    yield header("Sum", "Micro-batches", "Bytes a parameter", "Against torch's own", "By the plan")
    nodes = (0,) * RANKS_ON_A_NODE + (1,) * RANKS_ON_A_NODE
    native: dict[int, float] = {}
    for name, (config, count, replicas) in SUMS.items():
        ratio = measured[name] / native.setdefault(replicas, measured[name])
        by_plan = "-"
        if config.sum_group:
            plan = SumPlan(nodes, count, config.sum_group, replicas)
            by_plan = number(plan.bytes_between_nodes(2 if config.precision == "bf16" else 4))
        yield row(name, str(count), number(measured[name]), number(ratio), by_plan)


def _module(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "bench.traffic", *arguments]


def _connect_and_launch(folder: str) -> int:
    """In the first node's namespace: make the second, join the two, and launch on both."""
    # `cat` keeps the namespace alive until its input closes.
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        while Path(f"/proc/{holder.pid}/ns/net").samefile("/proc/self/ns/net"):
            time.sleep(0.01)
        prefixes = [[], ["nsenter", f"--target={holder.pid}", "--net"]]
        pair = f"link add {INTERFACES[0]} type veth peer name {INTERFACES[1]} netns {holder.pid}"
        subprocess.run(["ip", *pair.split()], check=True)
        for node, (prefix, interface) in enumerate(zip(prefixes, INTERFACES, strict=True)):
            address = f"addr add 10.0.0.{node + 1}/24 dev {interface}"
            for command in address, f"link set {interface} up", "link set lo up":
                subprocess.run([*prefix, "ip", *command.split()], check=True)
        with subprocess.Popen([*prefixes[1], *_module("launch", folder)]) as second:
            status = _launch(folder)
        holder.kill()  # our fork server has a copy of its input
        return status or second.returncode


def _launch(folder: str) -> int:
    fork_server.fork_now()
    config = ft.LaunchConfig(nnodes="2", addr=_own_interface(), max_restarts=0)
    with joined(config, folder) as run:
        watchdog = ft.WatchdogConfig(timeout=600)
        return agent.launch(config, RANKS_ON_A_NODE, run, _count, folder, watchdog=watchdog)


def _own_interface() -> str:
    return next(name for name in INTERFACES if name in psutil.net_if_addrs())


def _count(folder: str) -> int:
    group = Group.join("cpu")
    torch.set_num_threads(1)
    measured = {
        name: _gradient_bytes(config, count, dataclasses.replace(group, replicas=replicas))
        for name, (config, count, replicas) in SUMS.items()
    }
    if group.rank == 0:
        Path(folder, "bytes.json").write_text(json.dumps(measured))
        ft.RunDir(folder).log_event("finish", step=0)  # this ends the other node's launch too
    return ft.Exit.FINISHED


def _gradient_bytes(config: ft.ParallelConfig, count: int, group: Group) -> float:
    """The model is one FSDP unit, so a step gathers its weights once, as a forward pass does."""
    with torch.device("meta"):
        model = gpt.GPTConfig(block_size=8).build(VOCABULARY)
    sharding.shard(model, [], config, group)
    sharding.initialise(model.named_parameters(), model.init_tensor, seed=0)
    gradients = Gradients(model, config, group, warn=print)
    gathered_weights = sharding.GatheredWeights(model)
    tokens = torch.zeros(1, 8, dtype=torch.int64)

    def step() -> None:
        with gathered_weights.kept():
            for _ in gradients.micro_batches(count):
                gradients.add(model(tokens, tokens))

    def forward_pass() -> None:
        with gathered_weights.kept(), sharding.inference(model):
            model(tokens, tokens)

    step()  # this opens the connections
    sent = _bytes_during(step, group) - _bytes_during(forward_pass, group)
    return sent / sum(parameter.numel() for parameter in model.parameters())


def _bytes_during(action: Callable[[], None], group: Group) -> int:
    """The bytes through this node's interface, in both directions and with all their headers."""

    def so_far() -> int:
        group.gather(None)  # so that every rank has received all that was sent to it
        counters = psutil.net_io_counters(pernic=True)[_own_interface()]
        group.gather(None)  # so that no rank goes on before the count is read
        return counters.bytes_sent + counters.bytes_recv

    before = so_far()
    action()
    return so_far() - before


def main() -> int:
    match sys.argv[1:]:
        case ["connect", folder]:
            return _connect_and_launch(folder)
        case ["launch", folder]:
            return _launch(folder)
    print(*rows(), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(interruptible(main))

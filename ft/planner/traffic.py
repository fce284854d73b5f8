"""What each kind of gradient sum sends between the nodes, and which one to choose."""

from dataclasses import dataclass

from ft.parallel.sum_plan import SumPlan

_FP32 = 4
_BF16 = 2


@dataclass(frozen=True)
class Cluster:
    """A job whose passes are in bf16, and whose GPUs each have one micro-batch in a round."""

    gpus: int
    node_gpus: int
    parameters: float
    network: float  # bytes a second that one GPU can send to another node

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.node_gpus)

    def ordered_bytes(self, sum_group: int) -> float:
        """What a node sends to the others in one round of the ordered sum."""
        # Compute it for two nodes, and scale it by the share of the shards on other nodes.
        two_nodes = (0,) * self.node_gpus + (1,) * self.node_gpus
        whole = SumPlan(two_nodes, len(two_nodes), sum_group).bytes_between_nodes(_BF16)
        return self.parameters * whole * (1 - 1 / self.nodes)

    def native_bytes(self) -> float:
        """The same for a ring's reduce-scatter in fp32."""
        return self.parameters * _FP32 * (1 - 1 / self.gpus)


def advice(cluster: Cluster) -> str:
    """A table of the sums' traffic, and a sentence that chooses one."""
    if cluster.nodes == 1:
        return "On one node no gradient crosses the network, so any parallel.sum_group will do."
    grouped = f"parallel.sum_group={cluster.node_gpus}"
    sent = {
        "parallel.sum_group=1": cluster.ordered_bytes(1),
        grouped: cluster.ordered_bytes(cluster.node_gpus),
    }
    best = min(sent, key=sent.__getitem__)
    sent["parallel.reduce=native"] = cluster.native_bytes()
    rate = cluster.network * cluster.node_gpus
    lines = [
        "When each GPU has computed one micro-batch in bf16, a node sends so much, for so long:"
    ]
    for name, size in sent.items():
        lines.append(f"  {name:24}{size / 1e9:12,.2f} GB{size / rate:10,.2f} s")
    lines.append(f"Choose {best}. With native, the bits would depend on the number of GPUs.")
    return "\n".join(lines)

"""The settings of the sharding and of the passes: the `parallel.*` keys."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ft.base.errors import InputError
from ft.parallel import device

NEW_RUNS_SUM_GROUP = 8


@dataclass
class ParallelConfig:
    """How the model is sharded, and how its passes are computed.

    Args:
        zero: 3 frees gathered weights after each use. 2 keeps them for the whole step.
        reduce: `ordered`, or `native` for FSDP's own sum, whose bits depend on the number of ranks.
        replicas: For HSDP, the number of copies of the model. Each is sharded over adjacent ranks.
            `per_node` is one on each node.
        min_unit_mb: A smaller block is gathered together with the rest of the model.
        precision: Of the forward and backward pass: `bf16`, `fp32`, or `auto` for bf16 on a GPU.
        compile: Whether to use `torch.compile` on each block. `auto` does on a GPU.
        activation_checkpointing: Whether to recompute each block in the backward pass. `auto` does
            if the activations would fill a quarter of the GPU.
        loss: `fused` compiles a GPT's head and loss together, and `plain` does not. `auto` is
            `fused` on a GPU. In a loop of your own, the loss is yours and this has no effect.
        transport: `auto`, or `gloo` to keep CPU ranks on one machine from using shared memory.
        sum_group: The ordered sum adds the micro-batches in groups of so many, and then adds the
            groups. If a group fills a node, that node sends one sum in place of all its gradients.
            By default a run keeps its own, and a new run has 8.
    """

    zero: int = 3
    reduce: str = "ordered"
    replicas: int | str = 1
    min_unit_mb: float = 16.0
    precision: str = "auto"
    compile: bool | str = "auto"
    activation_checkpointing: bool | str = "auto"
    loss: str = "auto"
    transport: str = "auto"
    sum_group: int | None = None

    def compiles_blocks(self, on: torch.device) -> bool:
        return device.is_gpu(on) if self.compile == "auto" else bool(self.compile)

    def fuses_loss(self, on: torch.device) -> bool:
        return device.is_gpu(on) if self.loss == "auto" else self.loss == "fused"

    def compiles(self, on: torch.device) -> bool:
        return self.compiles_blocks(on) or self.fuses_loss(on)

    def replicas_on(self, nodes: Sequence[int]) -> int:
        """Return the number of replicas, given the node of each rank."""
        if isinstance(self.replicas, str):
            sizes = collections.Counter(nodes).values()
            # All replicas need the same shards, so nodes of several sizes share one replica.
            return len(sizes) if len(set(sizes)) == 1 else 1
        if len(nodes) % self.replicas:
            raise InputError(
                f"parallel.replicas={self.replicas} does not divide the {len(nodes)} ranks. "
                "Use a multiple of that many ranks, or set it to 1 or per_node"
            )
        return self.replicas

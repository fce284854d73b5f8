"""FSDP2, applied from outside to a model that was written for a single device."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from ft.base.errors import InputError
from ft.parallel import device
from ft.parallel.group import Group
from ft.parallel.rng import seed_all
from ft.parallel.shared_memory import SharedMemoryTransport

Initialiser = Callable[[str, Tensor], object]


@dataclass
class ParallelConfig:
    """How the model is sharded, and how its passes are computed.

    Args:
        zero: 3 frees gathered weights after each use. 2 keeps them for the whole step.
        reduce: `ordered`, or `native` for FSDP's own sum, whose bits depend on the number of ranks.
        replicas: For HSDP, the number of copies of the model. Each is sharded over adjacent ranks.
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
    """

    zero: int = 3
    reduce: str = "ordered"
    replicas: int = 1
    min_unit_mb: float = 16.0
    precision: str = "auto"
    compile: bool | str = "auto"
    activation_checkpointing: bool | str = "auto"
    loss: str = "auto"
    transport: str = "auto"
    sum_group: int = 1

    def compiles_blocks(self, on: torch.device) -> bool:
        return device.is_gpu(on) if self.compile == "auto" else bool(self.compile)

    def fuses_loss(self, on: torch.device) -> bool:
        return device.is_gpu(on) if self.loss == "auto" else self.loss == "fused"

    def compiles(self, on: torch.device) -> bool:
        return self.compiles_blocks(on) or self.fuses_loss(on)

    def problem(self, world_size: int | None = None) -> str | None:
        """Why these settings cannot be used, in general or on so many ranks."""
        if self.replicas > 1 and self.reduce == "ordered":
            return (
                f"parallel.replicas={self.replicas} sums in an order that depends on the ranks. "
                "Add parallel.reduce=native, which keeps the bits only at one world size"
            )
        if world_size and world_size % self.replicas:
            return f"parallel.replicas={self.replicas} does not divide the {world_size} ranks"
        return None


def shard(
    model: nn.Module,
    blocks: Iterable[nn.Module],
    config: ParallelConfig,
    group: Group,
    activations: int = 0,
) -> None:
    """Shard a model in place.

    A tensor on the meta device gets memory, which `initialise` or a checkpoint must then fill.
    Any other tensor keeps its values, which must be the same on every rank.

    Args:
        model: The model.
        blocks: The parts of it that are gathered, compiled and recomputed one at a time.
        config: How to shard it.
        group: The ranks to shard it over.
        activations: About how many values a micro-batch keeps for its backward pass.
    """
    if problem := config.problem(group.size):
        raise InputError(problem)
    dtype = device.compute_dtype(group.device, config.precision)
    recompute = config.activation_checkpointing
    if recompute == "auto":
        recompute = device.activations_are_large(group.device, activations * dtype.itemsize)

    mesh = group.mesh(config.replicas)
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for block in blocks:
        if config.compiles_blocks(group.device):
            # Compiling only `forward` leaves FSDP's hooks outside the graph. The graph is then the
            # same on any number of ranks.
            block.forward = device.compile_repeatably(block.forward)
        if recompute:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        # For a small block, a collective's fixed cost outweighs the memory that it would save.
        if sum(p.nbytes for p in block.parameters()) >= config.min_unit_mb * 2**20:
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=config.zero == 3)
    # The backward pass begins with the root's weights, so they stay gathered after the forward.
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    if config.replicas == 1 and group.shared_memory:
        for unit in units(model):
            unit.set_custom_all_gather(_SharedMemoryAllGather(group.shared_memory))  # type: ignore[arg-type]
    _allocate_meta_tensors(model, group.device)


def _allocate_meta_tensors(model: nn.Module, on: torch.device) -> None:
    tensors = dict(named_tensors(model))
    loaded = {name: local_rows(tensor) for name, tensor in tensors.items() if not tensor.is_meta}
    if len(loaded) == len(tensors):
        return
    model.to_empty(device=on)  # this replaces every tensor, so the loaded ones are copied back
    for name, tensor in named_tensors(model):
        if name in loaded:
            local_rows(tensor).copy_(loaded[name])


class Collective:
    """The base of a collective that FSDP calls in place of its own. FSDP asks it for buffers."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


@dataclass
class _SharedMemoryAllGather(Collective):
    transport: SharedMemoryTransport

    def __call__(self, output_tensor: Tensor, **_: Any) -> None:
        self.transport.all_gather(output_tensor)  # FSDP has already put this rank's part in it


@torch.no_grad()
def initialise(tensors: Iterable[tuple[str, Tensor]], fill: Initialiser, seed: int) -> None:
    """Fill each tensor whole, from a seed of its own, and keep this rank's rows.

    Filling a shard directly would give every rank the same numbers, and other numbers on another
    world size. Since the tensors are filled one at a time, no rank ever holds the whole model.

    Args:
        tensors: Names and tensors, as from `model.named_parameters()`.
        fill: `fill(name, tensor)` writes the values of a whole tensor, in place, on the CPU.
        seed: The run's seed.
    """
    for name, tensor in tensors:
        seed_all(seed, "init", name)
        # A NaN that is still there afterwards shows that `fill` has missed this tensor.
        unfilled = math.nan if tensor.is_floating_point() else 0
        whole = torch.full(tensor.shape, unfilled, dtype=tensor.dtype)
        fill(name, whole)
        if whole.isnan().any():
            raise InputError(f"the initial values of {name} were not filled in, or hold a NaN")
        if isinstance(tensor, DTensor):
            mesh = tensor.device_mesh
            rows = rows_of(len(whole), mesh.get_local_rank(mesh.ndim - 1), mesh.shape[-1])
            whole = whole[rows.start : rows.stop]
        local_rows(tensor).copy_(whole)


@contextlib.contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """A context for forward passes that must not affect training, such as an evaluation.

    Args:
        model: The sharded model. Every rank must make the same number of passes through it.
    """
    modes = {module: module.training for module in model.modules()}
    model.eval()
    # Run eagerly, because each new shape would be compiled anew.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield
    for module, training in modes.items():
        module.training = training
    # FSDP frees gathered weights in the backward pass. With no such pass, they would stay, and the
    # next step would use them in place of the updated ones.
    for unit in units(model):
        unit.reshard()


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(model.named_parameters(), model.named_buffers())


def units(model: nn.Module) -> list[FSDPModule]:
    """The modules whose weights FSDP gathers together, the root first."""
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def local_rows(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, as a view."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def sharded_like(parameter: DTensor, rows: Tensor) -> DTensor:
    """A tensor that is sharded like `parameter`, and whose part on this rank is `rows`."""
    return DTensor.from_local(
        rows,
        parameter.device_mesh,
        parameter.placements,
        shape=parameter.shape,
        stride=parameter.stride(),
    )


def rows_of(length: int, rank: int, world_size: int) -> range:
    """The rows that FSDP gives a rank. As with torch.chunk, the last ranks get fewer, or none."""
    stride = -(-length // world_size)
    return range(min(stride * rank, length), min(stride * (rank + 1), length))


def replicas_of(tensors: Iterable[Tensor]) -> int:
    """How many ranks hold each row of these sharded tensors. It is above 1 only under HSDP."""
    for tensor in tensors:
        if isinstance(tensor, DTensor):
            return tensor.device_mesh.size(0) if tensor.device_mesh.ndim > 1 else 1
    return 1

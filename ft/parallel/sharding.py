"""FSDP2, applied from outside to a model that was written for a single device."""

import collections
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
from ft.parallel.config import ParallelConfig
from ft.parallel.group import Group
from ft.parallel.rng import seed_all
from ft.parallel.shared_memory import SharedMemoryTransport

Initialiser = Callable[[str, Tensor], object]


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
    dtype = device.compute_dtype(group.device, config.precision)
    recompute = config.activation_checkpointing
    if recompute == "auto":
        recompute = device.activations_are_large(group.device, activations * dtype.itemsize)

    # FSDP cannot be given another all-reduce. So with the ordered sum, FSDP sees only one replica.
    mesh = group.replica_mesh if config.reduce == "ordered" else group.hybrid_mesh
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    uses = _uses_of_parameters(model)
    for block in dict.fromkeys(blocks):
        if config.compiles_blocks(group.device):
            # Compiling only `forward` leaves FSDP's hooks outside the graph. The graph is then the
            # same on any number of ranks.
            block.forward = device.compile_repeatably(block.forward)
        if recompute:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        # For a small block, a collective's fixed cost outweighs the memory that it would save.
        is_large = sum(p.nbytes for p in block.parameters()) >= config.min_unit_mb * 2**20
        # A weight belongs to one unit. If it is also used outside its block, that must be the root.
        is_self_contained = all(uses[p] == n for p, n in _uses_of_parameters(block).items())
        if is_large and is_self_contained:
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=config.zero == 3)
    # The backward pass begins with the root's weights, so they stay gathered after the forward.
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    if group.replicas == 1 and group.shared_memory:
        for unit in units(model):
            unit.set_custom_all_gather(_SharedMemoryAllGather(group.shared_memory))  # type: ignore[arg-type]
    _allocate_meta_tensors(model, group.device)


def _uses_of_parameters(module: nn.Module) -> collections.Counter[Tensor]:
    return collections.Counter(p for _, p in module.named_parameters(remove_duplicate=False))


def follow_requires_grad(model: nn.Module) -> None:
    """Make FSDP choose its types again. A unit that began frozen has none for its gradients.

    FSDP has only private names for that.
    """
    for unit in units(model):
        for parameter_group in unit._get_fsdp_state()._fsdp_param_groups:
            parameter_group._init_mp_dtypes()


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

    def filled(name: str, tensor: Tensor, before: float) -> Tensor:
        seed_all(seed, "init", name)
        whole = torch.full(tensor.shape, before, dtype=tensor.dtype)
        fill(name, whole)
        return whole

    for name, tensor in tensors:
        if tensor.is_floating_point():
            whole = filled(name, tensor, math.nan)
            is_missed = bool(whole.isnan().any())
        else:  # it has no NaN, but a value that `fill` has missed shows what was there before
            whole = filled(name, tensor, 0)
            is_missed = not torch.equal(whole, filled(name, tensor, 1))
        if is_missed:
            raise InputError(
                f"the initial values of {name} were not filled in by `init`, or hold a NaN"
            )
        if isinstance(tensor, DTensor):
            mesh = tensor.device_mesh
            rows = rows_of(len(whole), mesh.get_local_rank(mesh.ndim - 1), mesh.shape[-1])
            whole = whole[rows.start : rows.stop]
        local_rows(tensor).copy_(whole)


class GatheredWeights:
    """Keeps the model sharded outside the passes of a step and of an evaluation.

    FSDP frees gathered weights in the backward pass. After a forward pass that has none, they would
    stay: the loop would get them from `model.parameters()`, and the next pass would use them in
    place of the updated ones.
    """

    def __init__(self, model: nn.Module) -> None:
        self._units = units(model)
        self._are_kept = False
        for unit in self._units:
            assert isinstance(unit, nn.Module)
            unit.register_forward_hook(self._free_unless_kept)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Let FSDP keep weights from one pass to the next, until the block ends."""
        were_kept = self._are_kept
        self._are_kept = True
        yield
        self._are_kept = were_kept
        for unit in self._units:
            unit.reshard()

    def _free_unless_kept(self, unit: nn.Module, _inputs: Any, _output: Any) -> None:
        if not self._are_kept:
            assert isinstance(unit, FSDPModule)
            unit.reshard()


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

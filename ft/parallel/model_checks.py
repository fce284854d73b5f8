"""Checks for the things that a model can do which would break the promise of the same bits."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ft.base.errors import InputError
from ft.parallel.group import Group
from ft.parallel.sharding import named_tensors, units

_BUFFER_ADVICE = (
    "Use a layer that keeps no running statistics, such as LayerNorm, or BatchNorm with "
    "track_running_stats=False"
)
_USAGE_ADVICE = (
    "Freeze a parameter that is never used, with requires_grad_(False). For one that is sometimes "
    "used, add 0 * parameter.sum() to the result of the forward pass"
)


class BufferCheck:
    """Notices a model that changes a buffer in its forward pass, as BatchNorm does.

    Each rank would then have other values in that buffer, and a checkpoint holds only rank 0's.
    """

    def __init__(self, model: nn.Module, refuse: bool, warn: Callable[[str], None]) -> None:
        self._model = model
        self._refuse = refuse
        self._warn = warn
        self._has_warned = False

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Put this around a step's micro-batches."""
        buffers = [] if self._has_warned else self._model.named_buffers()
        before = {name: buffer.clone() for name, buffer in buffers}
        yield
        changed = [
            n for n, old in before.items() if not torch.equal(old, self._model.get_buffer(n))
        ]
        if not changed:
            return
        finding = f"this model changes its buffer {changed[0]} as it runs"
        if self._refuse:
            raise InputError(
                f"{finding}, so its bits would depend on the number of ranks. {_BUFFER_ADVICE}"
            )
        self._warn(
            f"{finding}. Only rank 0's buffers are saved, so the bits may differ after a restart. "
            f"{_BUFFER_ADVICE}"
        )
        self._has_warned = True


class UsageCheck:
    """Notices parameters that get no gradient from a backward pass.

    FSDP leaves such parameters out of its message. If the ranks leave out different ones, the
    collective aborts, or adds up the gradients of different parameters.

    The ordered sum needs every parameter in every pass, since any two micro-batches may share a
    round on some number of ranks. FSDP's own sum needs only that every pass leaves out the same
    ones. Rank 0 sends those of its first pass, and each rank then checks its passes by itself.

    It holds for the parameters that are trained now, until `hooks` is closed.
    """

    def __init__(
        self, model: nn.Module, needs_all: bool, group: Group, hooks: contextlib.ExitStack
    ) -> None:
        self._model = model
        self._needs_all = needs_all
        self._group = group
        self._trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._with_gradient: set[Tensor] = set()
        self._names_of_gathered: dict[Tensor, str] = {}
        self._always_unused: set[str] | None = None
        if needs_all:
            for parameter in self._trained.values():
                hook = parameter.register_post_accumulate_grad_hook(self._with_gradient.add)
                hooks.enter_context(hook)
        elif group.size > 1:
            self._prefixes = {module: name for name, module in model.named_modules()}
            for unit in units(model):
                assert isinstance(unit, nn.Module)
                hooks.enter_context(unit.register_forward_pre_hook(self._note_gathered_parameters))

    @contextlib.contextmanager
    def checking(self, loss: Tensor) -> Iterator[None]:
        """Put this around the backward pass of `loss`."""
        if not self._needs_all and self._group.size > 1:
            self._check_that_passes_agree(loss)
        self._with_gradient.clear()
        yield
        if self._needs_all and len(self._with_gradient) < len(self._trained):
            unused = [name for name, p in self._trained.items() if p not in self._with_gradient]
            raise InputError(unused_parameters_message(unused[0]))

    def _note_gathered_parameters(self, unit: nn.Module, _inputs: Any) -> None:
        """The autograd graph holds the gathered weights, which have names only during a forward."""
        for name, parameter in unit.named_parameters(self._prefixes[unit]):
            if not isinstance(parameter, DTensor):
                self._names_of_gathered[parameter] = name

    def _check_that_passes_agree(self, loss: Tensor) -> None:
        used = {self._names_of_gathered.get(leaf) for leaf in leaves_of(loss)}
        unused = [name for name in self._trained if name not in used]
        # This comes before the backward pass, whose first collective would already go wrong.
        if self._always_unused is None:
            self._always_unused = set(self._group.lead(lambda: unused))
        if disputed := self._always_unused.symmetric_difference(unused):
            raise InputError(
                f"the micro-batches disagree on whether {min(disputed)} has a gradient, so their "
                f"gradients cannot be added. {_USAGE_ADVICE}"
            )


def unused_parameters_message(example: str | None = None) -> str:
    named = f" ({example})" if example else ""
    return (
        f"this model leaves parameters out of some backward passes{named}, so its bits would "
        f"depend on the number of ranks. {_USAGE_ADVICE}"
    )


def leaves_of(loss: Tensor) -> Iterator[Tensor]:
    """The tensors that a backward pass from `loss` would give a gradient."""
    to_visit = [loss.grad_fn]
    seen = set(to_visit)
    while to_visit:
        node = to_visit.pop()
        if node is None:
            continue
        if hasattr(node, "variable"):
            yield node.variable
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                to_visit.append(child)


def check_trained_types(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.dtype != torch.float32:
            raise InputError(
                f"{name} is {parameter.dtype}, and trained weights must be fp32. Call "
                'model.float() first. ParallelConfig(precision="bf16") makes the passes bf16'
            )


def check_before_sharding(model: nn.Module, has_init: bool, group: Group) -> None:
    """Refuse a model that cannot be sharded, or whose first weights would not be well defined."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 0:
            raise InputError(f"FSDP cannot shard the scalar {name}; give it the shape (1,)")
    check_trained_types(model)
    tensors = dict(named_tensors(model))
    on_meta = [name for name, tensor in tensors.items() if tensor.is_meta]
    if on_meta and not has_init:
        raise InputError(f"{on_meta[0]} is on the meta device, so session.shard() needs `init`")
    if has_init and not on_meta:
        raise InputError(
            "`init` fills only tensors on the meta device, and this model has none. Build it under "
            'torch.device("meta"), or leave `init` out to keep its weights'
        )
    # Each rank keeps only its own rows of its own copy, so the copies must be equal.
    hashes = {name: _hash(tensor) for name, tensor in tensors.items() if not tensor.is_meta}
    first = group.broadcast(hashes)
    differing = [name for name in hashes | first if hashes.get(name) != first.get(name)]
    for rank, names in enumerate(group.gather(differing[:1])):
        if names:
            raise InputError(
                f"{names[0]} has other values on rank {rank} than on rank 0. Build the model "
                "inside the training function, and set no seed that depends on the rank"
            )


def _hash(tensor: Tensor) -> str:
    content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return xxhash.xxh3_64_hexdigest(content.numpy().data)

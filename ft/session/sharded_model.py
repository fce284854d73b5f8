"""The loop's model once it is sharded, and what keeps ordinary PyTorch code meaning the same."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ft.base.errors import InputError
from ft.checkpoint.waiting import lead_slowly
from ft.optim.companions import COPY_ADVICE
from ft.parallel import sharding
from ft.parallel.config import ParallelConfig
from ft.parallel.gradients import Gradients
from ft.parallel.group import Group

Export = Callable[[dict[str, Tensor]], object]  # takes a whole `state_dict`


class ShardedModel:
    """Every rank must make one, just after the sharding, and make the same calls.

    Attributes:
        module: The loop's model.
        parameters: All of its parameters, trained or not.
        gradients: Adds up a step's gradient.
        gathered_weights: Frees them after any pass that the loop makes by itself.
    """

    def __init__(
        self,
        module: nn.Module,
        config: ParallelConfig,
        group: Group,
        warn: Callable[[str], None],
    ) -> None:
        self.module = module
        self.parameters = list(module.parameters())
        self.gradients = Gradients(module, config, group, warn)
        self.gathered_weights = sharding.GatheredWeights(module)
        self._group = group
        self._storages = [(name, p, p.untyped_storage()) for name, p in module.named_parameters()]
        vars(module)["__deepcopy__"] = _refuse_to_copy

    def check_not_replaced(self) -> None:
        """Refuse `weight.data = ...`. A sharded weight ignores that, and keeps its old values."""
        for name, parameter, storage in self._storages:
            if parameter.untyped_storage() is not storage:
                raise InputError(
                    f"the loop has replaced {name} by assigning to its .data, which has no effect "
                    "on a sharded weight. Use weight.copy_(values), under torch.no_grad()"
                )

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """A context for forward passes that must not affect training."""
        self.check_not_replaced()
        with self.gathered_weights.kept(), sharding.inference(self.module):
            yield

    @torch.no_grad()
    def export(self, export: Export) -> None:
        """Call `export` on rank 0, with the unsharded weights on the CPU. Tied ones stay tied."""
        state = self.module.state_dict(keep_vars=True)
        copies = {}
        for tensor in dict.fromkeys(state.values()):
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if self._group.rank == 0:
                copies[tensor] = whole.detach().to("cpu", copy=True)

        def call_export() -> None:
            export({name: copies[tensor] for name, tensor in state.items()})

        lead_slowly(self._group, call_export)


def _refuse_to_copy(_memo: object) -> NoReturn:
    raise InputError(
        f"a sharded model cannot be copied, as copy.deepcopy and AveragedModel do. {COPY_ADVICE}"
    )

"""Summing a step's gradients in one order, whatever the number of ranks.

Floating-point addition is not associative, and a reduce-scatter adds in an order that depends on
the world size. Here each rank instead receives its shard of every micro-batch's gradient, by an
all-to-all, and adds them up itself: ((g0 + g1) + g2) + ..., just as one process would.

A step goes in *rounds*. In each round, every rank computes one micro-batch.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ft.errors import InputError
from ft.parallel import model_checks
from ft.parallel.group import Group
from ft.parallel.sharding import Collective, ParallelConfig, units


class _OrderedSum(Collective):
    """What FSDP calls in place of one unit's reduce-scatter. It returns the step's sum so far."""

    def __init__(self, group: Group, shard_numel: int) -> None:
        self._transport = group.shared_memory
        self._shard_numel = shard_numel
        self.total: Tensor | None = None  # the sum of the step's earlier rounds
        self.senders = 0  # how many ranks have a micro-batch in this round

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        if output_tensor.numel() != self._shard_numel:  # the ranks' messages could differ in size
            raise InputError(model_checks.unused_parameters_message())
        if self._transport:
            self._transport.all_to_all(input_tensor)
            received = input_tensor
        else:
            received = torch.empty_like(input_tensor)
            dist.all_to_all_single(received, input_tensor, group=group)

        # An idle rank's part is dropped, not multiplied by zero, because zero times NaN is NaN.
        parts = list(received.view(group.size(), -1)[: self.senders])
        if self.total is not None:
            parts.insert(0, self.total)
        if len(parts) == 1:
            output_tensor.copy_(parts[0])
        else:
            torch.add(parts[0], parts[1], out=output_tensor)
        for part in parts[2:]:
            output_tensor.add_(part)
        self.total = output_tensor


class Gradients:
    """Accumulates the gradient of a step's mean loss in the `.grad` of a sharded model.

    Args:
        model: A model that `shard` has sharded.
        config: The config that it was sharded with.
        group: The ranks.
        warn: Shows a warning to the user.
    """

    def __init__(
        self,
        model: nn.Module,
        config: ParallelConfig,
        group: Group,
        warn: Callable[[str], None] | None = None,
    ) -> None:
        self.losses: list[Tensor] = []  # of this rank's micro-batches in this step
        self._model = model
        self._config = config
        self._group = group
        self._units = units(model)
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._count = 0  # of the step's micro-batches
        self._is_idle = False  # whether this rank's micro-batch in this round is to be dropped
        self._ordered_sums: list[_OrderedSum] = []
        self._set_aside: dict[Tensor, Tensor | None] = {}  # each parameter's sum, until `add`

        is_ordered = config.reduce == "ordered"
        self._buffers = model_checks.BufferCheck(model, is_ordered, warn or warnings.warn)
        self._usage = model_checks.UsageCheck(model, is_ordered, group)
        # On one rank FSDP has nothing to reduce, and it adds micro-batches in their order anyway.
        if group.size == 1:
            return
        for unit in self._units:
            # Ask for plain sums. FSDP's mean would divide by the world size.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        if is_ordered:
            self._replace_reduce_scatters()

    def _replace_reduce_scatters(self) -> None:
        taken: set[Tensor] = set()
        # The blocks come first, because the root owns only the parameters that no block has.
        for unit in reversed(self._units):
            assert isinstance(unit, nn.Module)
            own = [p for p in unit.parameters() if p.requires_grad and p not in taken]
            taken.update(own)
            ordered_sum = _OrderedSum(self._group, sum(map(_padded_shard_numel, own)))
            unit.set_custom_reduce_scatter(ordered_sum)  # type: ignore[arg-type]
            self._ordered_sums.append(ordered_sum)

    def micro_batches(self, count: int) -> Iterator[int]:
        """Yield the numbers of this rank's micro-batches, of `count`. Call `add` once for each."""
        self.losses = []
        self._count = count
        share = self._group.share(count)
        with self._buffers.checking():
            for round_, number in enumerate(share):
                senders = min(self._group.size, count - round_ * self._group.size)
                self._is_idle = self._group.rank >= senders
                self._begin_round(senders, is_first=round_ == 0, is_last=round_ == len(share) - 1)
                yield number
        self._end_rounds()

    def repeat(self, numbers: Sequence[int], count: int) -> Iterator[int]:
        """Yield `numbers`, for an audit to compute again. Call `add` once for each.

        Each gets the gradient that it has in a step of `count` micro-batches. Their sum means
        nothing, and `micro_batches` clears it.
        """
        buffers = {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        self._count = count
        self._is_idle = False
        for round_, number in enumerate(numbers):
            self._begin_round(senders=1, is_first=round_ == 0, is_last=round_ == len(numbers) - 1)
            yield number
        self._end_rounds()
        for name, before in buffers.items():  # running statistics must not count these passes
            self._model.get_buffer(name).copy_(before)

    def _end_rounds(self) -> None:
        for ordered_sum in self._ordered_sums:
            ordered_sum.total = None

    def _begin_round(self, senders: int, is_first: bool, is_last: bool) -> None:
        # FSDP adds each round's result to `.grad`. An ordered sum already has the earlier rounds.
        # Any other sum is set aside, where a `zero_grad()` in the loop's body cannot clear it.
        if not is_first and not self._ordered_sums:
            self._set_aside = {parameter: parameter.grad for parameter in self._parameters}
        for parameter in self._parameters:
            parameter.grad = None
        for ordered_sum in self._ordered_sums:
            ordered_sum.senders = senders
        for unit in self._units:
            if self._config.zero == 2:  # the weights stay gathered until the step's last round
                unit.set_reshard_after_backward(is_last, recurse=False)
            if self._config.replicas > 1:  # the replicas add up their sums once a step
                unit.set_requires_all_reduce(is_last, recurse=False)

    def add(self, loss: Tensor, tokens: float | Tensor | None = None) -> None:
        """Run the backward pass of one micro-batch's mean loss.

        If `tokens` says how many tokens that is the mean of, the gradient of their sum is added.
        The caller must then divide the step's gradient by the step's count of tokens.
        """
        for parameter, gradient in self._set_aside.items():
            parameter.grad = gradient
        self._set_aside = {}
        weight = 1 / self._count if tokens is None else tokens
        if self._is_idle:
            weight = 0.0
        with self._usage.checking(loss), _zero_gradient_if_masked(loss, tokens):
            (loss * weight).backward()
        self.losses.append(loss.detach())


@contextlib.contextmanager
def _zero_gradient_if_masked(loss: Tensor, tokens: float | Tensor | None) -> Iterator[None]:
    """If `tokens` is 0, replace the gradient of `loss` with zeros, before it enters any sum.

    A weight of zero is not enough, as the gradient of a mean of nothing may be NaN. Nor can the
    backward pass be left out, as the other ranks need this one in its collectives.
    """
    with contextlib.ExitStack() as hooks:
        # To read a tensor would make the host wait for the GPU, so the GPU makes that choice.
        if isinstance(tokens, Tensor) or tokens == 0:
            is_masked = tokens == 0

            def replace(gradient: Tensor | None) -> Tensor | None:
                if gradient is None:
                    return None
                if isinstance(is_masked, Tensor):
                    return gradient.masked_fill(is_masked, 0.0)
                return torch.zeros_like(gradient)

            for leaf in model_checks.leaves_of(loss):  # the whole weights that FSDP has gathered
                hooks.enter_context(leaf.register_hook(replace))
        yield


def _padded_shard_numel(parameter: Tensor) -> int:
    """The length of a parameter's shard in FSDP's messages, which is the same on every rank."""
    assert isinstance(parameter, DTensor)
    rows = -(-parameter.size(0) // parameter.device_mesh.size())
    return rows * parameter.shape[1:].numel()

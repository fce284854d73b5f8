"""Accumulating a step's gradient over its micro-batches, on any number of ranks.

On several ranks, `ordered_reduce.py` does the adding. On one, FSDP adds each micro-batch to `.grad`
in their order, and only the sums of `parallel.sum_group` are left to add here.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ft.parallel import foreach, model_checks
from ft.parallel.config import NEW_RUNS_SUM_GROUP, ParallelConfig
from ft.parallel.group import Group
from ft.parallel.ordered_reduce import OrderedSum
from ft.parallel.sharding import follow_requires_grad, local_rows, units
from ft.parallel.sum_plan import Round, SumPlan, plan_sum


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
        warn: Callable[[str], None],
    ) -> None:
        self._model = model
        self._config = config
        self._group = group
        self._nodes = group.nodes or (0,) * group.size
        self._sum_group = config.sum_group or NEW_RUNS_SUM_GROUP
        self._units = units(model)
        self._all_parameters = list(model.parameters())
        self._hooks = contextlib.ExitStack()  # those that depend on which parameters are trained
        self._count = 0  # of the step's micro-batches
        self._is_idle = False  # whether this rank's micro-batch in this round is to be dropped
        self._ordered_sums: list[OrderedSum] = []
        self._set_aside: dict[Tensor, Tensor | None] = {}  # each parameter's sum, until `add`
        self._totals: dict[Tensor, Tensor] = {}  # on a single rank, of the finished sum groups

        is_ordered = config.reduce == "ordered"
        self._adds_groups_here = is_ordered and self._sum_group > 1 and group.size == 1
        self._buffers = model_checks.BufferCheck(model, is_ordered, warn)
        if group.size > 1:  # otherwise FSDP has nothing to reduce, and calls no collective
            for unit in self._units:
                # Ask for plain sums. FSDP's mean would divide by the world size.
                unit.set_gradient_divide_factor(1.0)
                unit.set_force_sum_reduction_for_comms(True)
        self._prepare_trained_parameters()

    def follow_freezing(self) -> None:
        """Before a step: adapt to any parameter that the loop has frozen or thawed."""
        if self._are_trained == [parameter.requires_grad for parameter in self._all_parameters]:
            return
        model_checks.check_trained_types(self._model)
        for parameter in self._parameters:
            parameter.grad = None
        follow_requires_grad(self._model)
        self._hooks.close()
        self._prepare_trained_parameters()

    def _prepare_trained_parameters(self) -> None:
        self._are_trained = [parameter.requires_grad for parameter in self._all_parameters]
        self._parameters = [p for p in self._all_parameters if p.requires_grad]
        is_ordered = self._config.reduce == "ordered"
        self._usage = model_checks.UsageCheck(self._model, is_ordered, self._group, self._hooks)
        if is_ordered and self._group.size > 1:
            self._replace_reduce_scatters()

    def _replace_reduce_scatters(self) -> None:
        self._ordered_sums = []
        taken: set[Tensor] = set()
        # The blocks come first, because the root owns only the parameters that no block has.
        for unit in reversed(self._units):
            assert isinstance(unit, nn.Module)
            own = {n: p for n, p in unit.named_parameters() if p.requires_grad and p not in taken}
            taken.update(own.values())
            ordered_sum = OrderedSum(self._group, sum(map(_padded_shard_numel, own.values())))
            if self._group.shards > 1:
                unit.set_custom_reduce_scatter(ordered_sum)  # type: ignore[arg-type]
            else:
                unit.set_all_reduce_hook(ordered_sum.in_place)
            if own:
                hook = functools.partial(_note_gradient_dtype, ordered_sum, next(iter(own)))
                self._hooks.enter_context(unit.register_forward_pre_hook(hook))
            self._ordered_sums.append(ordered_sum)

    def plan(self, count: int) -> SumPlan:
        """Return which rank computes which of a step's `count` micro-batches."""
        # The bits of FSDP's own sum depend on who has which, so its ranks always take turns.
        replicas = self._group.replicas if self._config.reduce == "ordered" else 1
        return plan_sum(self._nodes, count, self._sum_group, replicas)

    def micro_batches(self, count: int) -> Iterator[int]:
        """Yield the numbers of this rank's micro-batches, of `count`. Call `add` once for each."""
        self._count = count
        plan = self.plan(count)
        numbers = plan.numbers(self._group.rank)
        with self._buffers.checking():
            for index, number in enumerate(numbers):
                self._is_idle = number >= count
                is_last = index == len(numbers) - 1
                self._begin_round(plan.rounds[index], is_first=index == 0, is_last=is_last)
                yield 0 if self._is_idle else number
                if self._adds_groups_here and (is_last or (number + 1) % self._sum_group == 0):
                    self._finish_group()
        for parameter, gradient in self._totals.items():
            parameter.grad = gradient
        self._end_rounds()

    def repeat(self, numbers: Sequence[int], count: int) -> Iterator[int]:
        """Yield `numbers`, for an audit to compute again. Call `add` once for each.

        Each gets the gradient that it has in a step of `count` micro-batches. Their sum means
        nothing, and `micro_batches` clears it.
        """
        buffers = {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        self._count = count
        self._is_idle = False
        (round_,) = plan_sum(self._nodes, 1, 1).rounds  # one micro-batch has the least traffic
        for index, number in enumerate(numbers):
            self._begin_round(
                round_, is_first=index == 0, is_last=index == len(numbers) - 1, is_repeat=True
            )
            yield number
        self._end_rounds()
        for name, before in buffers.items():  # running statistics must not count these passes
            self._model.get_buffer(name).copy_(before)

    def _finish_group(self) -> None:
        """On a single rank, add the sum group's sum in `.grad` to the step's total."""
        totals = []
        sums = []
        for parameter in self._parameters:
            if parameter.grad is None:
                continue
            if parameter in self._totals:
                totals.append(local_rows(self._totals[parameter]))
                sums.append(local_rows(parameter.grad))
            else:
                self._totals[parameter] = parameter.grad
            parameter.grad = None
        foreach.add_(totals, sums)

    def _end_rounds(self) -> None:
        self._totals = {}
        for ordered_sum in self._ordered_sums:
            ordered_sum.forget()

    def _begin_round(
        self, round_: Round, is_first: bool, is_last: bool, is_repeat: bool = False
    ) -> None:
        # FSDP adds each round's result to `.grad`. An ordered sum already has the earlier rounds.
        # Any other sum is set aside, where a `zero_grad()` in the loop's body cannot clear it.
        if not is_first and not self._ordered_sums:
            self._set_aside = {parameter: parameter.grad for parameter in self._parameters}
        for parameter in self._parameters:
            parameter.grad = None
        for ordered_sum in self._ordered_sums:
            ordered_sum.round = round_
            ordered_sum.ends_step = is_last and not is_repeat
        for unit in self._units:
            if self._config.zero == 2:  # the weights stay gathered until the step's last round
                unit.set_reshard_after_backward(is_last, recurse=False)
            if self._config.reduce == "native":  # any replicas add up their sums once a step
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


def _note_gradient_dtype(ordered_sum: OrderedSum, name: str, unit: nn.Module, _: object) -> None:
    """Before a forward pass: a gradient will have the type of the weight that FSDP has gathered.

    The config would not do, since a user may have sharded this unit with a precision of its own.
    """
    ordered_sum.gradient_dtype = unit.get_parameter(name).dtype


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

"""Accumulating a step's gradient over its micro-batches, on any number of ranks.

On several ranks, `ordered_reduce.py` does the adding. On one, FSDP adds each micro-batch to `.grad`
in their order, and only the runs of `parallel.sum_group` are left to add here.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ft.parallel import foreach, model_checks
from ft.parallel.group import Group
from ft.parallel.ordered_reduce import OrderedSum
from ft.parallel.sharding import ParallelConfig, local_rows, units
from ft.parallel.sum_plan import RoundPlan, plan_round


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
        self._units = units(model)
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._count = 0  # of the step's micro-batches
        self._is_idle = False  # whether this rank's micro-batch in this round is to be dropped
        self._ordered_sums: list[OrderedSum] = []
        self._set_aside: dict[Tensor, Tensor | None] = {}  # each parameter's sum, until `add`
        self._finished_runs: dict[Tensor, Tensor] = {}  # on a single rank, the runs so far

        is_ordered = config.reduce == "ordered"
        self._adds_runs_here = is_ordered and config.sum_group > 1 and group.size == 1
        self._buffers = model_checks.BufferCheck(model, is_ordered, warn)
        self._usage = model_checks.UsageCheck(model, is_ordered, group)
        if group.size == 1:  # FSDP has nothing to reduce, and would not call our collective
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
            own = {n: p for n, p in unit.named_parameters() if p.requires_grad and p not in taken}
            taken.update(own.values())
            ordered_sum = OrderedSum(self._group, sum(map(_padded_shard_numel, own.values())))
            unit.set_custom_reduce_scatter(ordered_sum)  # type: ignore[arg-type]
            if own:
                hook = functools.partial(_note_gradient_dtype, ordered_sum, next(iter(own)))
                unit.register_forward_pre_hook(hook)
            self._ordered_sums.append(ordered_sum)

    def micro_batches(self, count: int) -> Iterator[int]:
        """Yield the numbers of this rank's micro-batches, of `count`. Call `add` once for each."""
        self._count = count
        group = self._group
        share = group.share(count)
        with self._buffers.checking():
            for round_, number in enumerate(share):
                first = round_ * group.size
                self._is_idle = first + group.rank >= count
                plan = plan_round(self._nodes, first, count, self._config.sum_group)
                self._begin_round(plan, is_first=round_ == 0, is_last=round_ == len(share) - 1)
                yield number
                if self._adds_runs_here and not plan.ends_inside_a_run:
                    self._finish_run()
        for parameter, gradient in self._finished_runs.items():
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
        plan = plan_round(self._nodes, first=0, count=1, sum_group=1)  # the least traffic
        for round_, number in enumerate(numbers):
            self._begin_round(plan, is_first=round_ == 0, is_last=round_ == len(numbers) - 1)
            yield number
        self._end_rounds()
        for name, before in buffers.items():  # running statistics must not count these passes
            self._model.get_buffer(name).copy_(before)

    def _finish_run(self) -> None:
        """On a single rank, move the run that `.grad` holds into the sum of the finished runs."""
        totals = []
        runs = []
        for parameter in self._parameters:
            if parameter.grad is None:
                continue
            if parameter in self._finished_runs:
                totals.append(local_rows(self._finished_runs[parameter]))
                runs.append(local_rows(parameter.grad))
            else:
                self._finished_runs[parameter] = parameter.grad
            parameter.grad = None
        foreach.add_(totals, runs)

    def _end_rounds(self) -> None:
        self._finished_runs = {}
        for ordered_sum in self._ordered_sums:
            ordered_sum.forget()

    def _begin_round(self, plan: RoundPlan, is_first: bool, is_last: bool) -> None:
        # FSDP adds each round's result to `.grad`. An ordered sum already has the earlier rounds.
        # Any other sum is set aside, where a `zero_grad()` in the loop's body cannot clear it.
        if not is_first and not self._ordered_sums:
            self._set_aside = {parameter: parameter.grad for parameter in self._parameters}
        for parameter in self._parameters:
            parameter.grad = None
        for ordered_sum in self._ordered_sums:
            ordered_sum.plan = plan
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

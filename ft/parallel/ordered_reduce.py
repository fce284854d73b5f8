"""Summing a step's gradients in one order, whatever the number of ranks.

Floating-point addition is not associative, and a reduce-scatter adds in an order that depends on
the world size. Here each rank instead receives its shard of every micro-batch's gradient, by an
all-to-all, and adds them up itself: ((g0 + g1) + g2) + ..., just as one process would.

A step goes in *rounds*. In each round, every rank computes one micro-batch. With
`parallel.sum_group`, the order has two levels, so that a node can add some gradients before it
sends them. `sum_plan.py` says which.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ft.base.errors import InputError
from ft.parallel import device, model_checks
from ft.parallel.fold import add_rows
from ft.parallel.group import Group
from ft.parallel.sharding import Collective
from ft.parallel.sum_plan import RoundPlan, sender_of


class OrderedSum(Collective):
    """What FSDP calls in place of one unit's reduce-scatter. After the last round, it has the sum.

    Attributes:
        plan: The plan of the present round. Set it before each backward pass.
        gradient_dtype: The type in which the backward pass computes gradients. FSDP hands them over
            in fp32, and they lose nothing if they travel in the type that they had before.
    """

    plan: RoundPlan

    def __init__(self, group: Group, shard_numel: int) -> None:
        self.gradient_dtype = torch.float32
        self._group = group
        self._shard_numel = shard_numel
        self._finished_runs: Tensor | None = None  # the sum of the runs of earlier rounds
        self._open_run: Tensor | None = None  # the sum so far of a run that goes on in this round

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        if output_tensor.numel() != self._shard_numel:  # the ranks' messages could differ in size
            raise InputError(model_checks.unused_parameters_message())
        terms = self._exchange(input_tensor.view(self._group.size, -1))
        self._add(terms, output_tensor)

    def forget(self) -> None:
        """Drop the sums, so that the next round is the first of a step."""
        self._finished_runs = None
        self._open_run = None

    def _add(self, terms: Tensor, output: Tensor) -> None:
        """Add this round's terms to the sums, and put the sum of the finished runs in `output`."""
        if self._open_run is not None:
            terms[0].add_(self._open_run)
            self._open_run = None
        runs = add_rows(terms, self.plan.terms_per_run)
        if self.plan.ends_inside_a_run:
            self._open_run = runs[-1].clone()  # a view would keep all the rows in memory
            runs = runs[:-1]
        if len(runs) == 0:
            return  # this is not the step's last round, so nobody reads `output`
        if self._finished_runs is not None:
            runs[0].add_(self._finished_runs)
        add_rows(runs, (len(runs),), out=output.unsqueeze(0))
        self._finished_runs = output

    def _exchange(self, shards: Tensor) -> Tensor:
        """Send row k of `shards` to rank k, and return this rank's shard of each term, in fp32.

        An idle rank's gradient is left out, not multiplied by zero, because zero times NaN is NaN.
        """
        group = self._group
        if group.shared_memory:  # all are on one node, so each term is the gradient of one rank
            group.shared_memory.all_to_all(shards)
            return shards[: len(self.plan.terms)]

        routes = _routes(self.plan, group.rank, group.size, group.device)
        received = []
        if routes.gradients:
            ours = shards[: routes.gradients.rows_sent]
            received.append(routes.gradients.all_to_all(ours.to(self.gradient_dtype)))
        if routes.sums:
            received.append(routes.sums.all_to_all(self._add_on_node(shards, routes)))
        if len(received) == 1:
            return received[0].float()
        return torch.cat([rows.float() for rows in received]).index_select(0, routes.term_order)

    def _add_on_node(self, shards: Tensor, routes: "_Routes") -> Tensor:
        """Add up this rank's term. Returns a row for each rank that gets the sum from this one."""
        ours = shards.to(self.gradient_dtype).index_select(0, routes.rows_by_sender)
        received = routes.on_node.all_to_all(ours).float()
        if len(received) == 0:
            return received
        by_rank = received.view(routes.ranks_in_term, -1)
        return add_rows(by_rank, (routes.ranks_in_term,)).view(-1, self._shard_numel)


class _Transfer:
    """An all-to-all, by the number of rows that this rank sends to each rank and gets from each."""

    def __init__(self, sent: Sequence[int], received: Sequence[int]) -> None:
        self._sent = list(sent)
        self._received = list(received)
        self.rows_sent = sum(sent)
        self._rows_received = sum(received)

    def all_to_all(self, rows: Tensor) -> Tensor:
        received = rows.new_empty(self._rows_received, rows.size(1))
        dist.all_to_all_single(received, rows, self._received, self._sent)
        return received


class _Routes:
    """One rank's part in the plan of a round. Every rank takes part in the same all-to-alls.

    Attributes:
        gradients: Delivers the terms that are one rank's gradient. None if the round has none.
        sums: Delivers the terms that are sums. None if the round has none.
        on_node: Comes before `sums`, and brings the rows of a sum to the rank that adds them.
        rows_by_sender: The order in which this rank's rows enter `on_node`.
        ranks_in_term: How many ranks' gradients are in this rank's term.
        term_order: Where each term is, among the rows from `gradients` followed by those of `sums`.
    """

    def __init__(self, plan: RoundPlan, rank: int, size: int, on: torch.device) -> None:
        singles = [term for term in plan.terms if len(term) == 1]
        sums = [term for term in plan.terms if len(term) > 1]
        self.gradients = _delivery(singles, rank, size) if singles else None
        self.sums = _delivery(sums, rank, size) if sums else None

        own_term = next((term for term in sums if rank in term), None)
        senders = [sender_of(own_term, receiver) for receiver in range(size)] if own_term else []
        self.on_node = _Transfer(
            sent=[senders.count(other) for other in range(size)],
            received=[senders.count(rank) if other in senders else 0 for other in range(size)],
        )
        self.rows_by_sender = _indices(sorted(range(len(senders)), key=senders.__getitem__), on)
        self.ranks_in_term = len(own_term or ())

        place = {term: index for index, term in enumerate(singles + sums)}
        self.term_order = _indices([place[term] for term in plan.terms], on)


_routes = functools.lru_cache(maxsize=64)(_Routes)


def _delivery(terms: Sequence[range], rank: int, size: int) -> _Transfer:
    """The all-to-all that gives every rank one row of each of `terms`."""
    own_term = next((term for term in terms if rank in term), None)
    sent = [0] * size
    if own_term:
        sent = [int(sender_of(own_term, receiver) == rank) for receiver in range(size)]
    senders = {sender_of(term, rank) for term in terms}
    return _Transfer(sent, received=[int(other in senders) for other in range(size)])


def _indices(values: Sequence[int], on: torch.device) -> Tensor:
    return device.to_device(torch.tensor(values, dtype=torch.int64), on)

"""Summing a step's gradients in one order, whatever the number of ranks.

Floating-point addition is not associative, and a reduce-scatter adds in an order that depends on
the world size. Here each rank instead receives its *slice* of every micro-batch's gradient, by an
all-to-all, and adds them up itself: ((g0 + g1) + g2) + ..., just as one process would.

Under FSDP a rank's slice is its shard. Under HSDP the replicas cut each shard into slices, add one
each, and gather them at the end of the step.

With `parallel.sum_group`, the order has two levels, so that a node can add some gradients before it
sends them. `sum_plan.py` says which.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ft.base.errors import InputError
from ft.parallel import device, model_checks
from ft.parallel.fold import add_rows
from ft.parallel.group import Group
from ft.parallel.sharding import Collective
from ft.parallel.sum_plan import ReplicaRound, Round, SharedRound, sender_of


class OrderedSum(Collective):
    """What FSDP calls in place of one unit's reduce-scatter. After the last round, it has the sum.

    Attributes:
        round: The plan of the present round. Set it before each backward pass.
        ends_step: Whether that round is the step's last.
        gradient_dtype: The type in which the backward pass computes gradients. FSDP hands them over
            in fp32, and they lose nothing if they travel in the type that they had before.
    """

    round: Round
    ends_step: bool

    def __init__(self, group: Group, shard_numel: int) -> None:
        self.gradient_dtype = torch.float32
        self._group = group
        self._shard_numel = shard_numel
        self._slice_numel = -(-shard_numel // group.replicas)
        self._total: Tensor | None = None  # this rank's slice of the finished sum groups' sum
        self._open_group: Tensor | None = None  # of the sum group that goes on in the next round

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        if output_tensor.numel() != self._shard_numel:  # the ranks' messages could differ in size
            raise InputError(model_checks.unused_parameters_message())
        shards = input_tensor.view(self._group.shards, -1)
        if isinstance(self.round, ReplicaRound):
            self._add_replica_round(self.round, shards, output_tensor)
        else:
            self._add_shared_round(self.round, shards, output_tensor)
        if self.ends_step and self._group.replicas > 1:
            self._gather_slices(output_tensor)

    def in_place(self, gradient: Tensor) -> None:
        """The same for a replica of one rank, where FSDP has no reduce-scatter but calls a hook."""
        # FSDP has allocated `gradient` on another stream, so it is not safe to keep.
        output = torch.empty_like(gradient)
        self(output, gradient)
        if self.ends_step:
            gradient.copy_(output)

    def forget(self) -> None:
        """Drop the sums, so that the next round is the first of a step."""
        self._total = None
        self._open_group = None

    def _add_to_total(self, sums: Tensor, output: Tensor) -> None:
        """Add the slices of some finished sum groups. Under FSDP, `output` then has the total."""
        if self._total is not None:
            sums[0].add_(self._total)
        self._total = output if self._group.replicas == 1 else output.new_empty(self._slice_numel)
        add_rows(sums, (len(sums),), out=self._total.unsqueeze(0))

    def _continue_open_group(self, terms: Tensor) -> None:
        if self._open_group is not None:
            terms[0].add_(self._open_group)
            self._open_group = None

    def _as_slices(self, shards: Tensor) -> Tensor:
        """Cut each row into a slice for each replica. The result's rows are in rank order."""
        replicas = self._group.replicas
        if replicas == 1:
            return shards
        padded = F.pad(shards, (0, replicas * self._slice_numel - self._shard_numel))
        return padded.view(len(shards), replicas, -1).transpose(0, 1).reshape(-1, self._slice_numel)

    def _gather_slices(self, output: Tensor) -> None:
        slices = output.new_empty(self._group.replicas, self._slice_numel)
        dist.all_gather(list(slices), self._total, self._group.across_replicas)
        output.copy_(slices.view(-1)[: self._shard_numel])

    # In both kinds of round, an idle rank's gradient is left out. It is not multiplied by zero,
    # because zero times NaN is NaN.

    def _add_replica_round(self, round_: ReplicaRound, shards: Tensor, output: Tensor) -> None:
        group = self._group
        if group.shards > 1:
            ours = shards.to(self.gradient_dtype)
            shards = torch.empty_like(ours)
            dist.all_to_all_single(shards, ours, group=group.within_replica)
        if busy := round_.busy_ranks[group.replica]:
            terms = shards[:busy].float()
            self._continue_open_group(terms)
            self._open_group = add_rows(terms, (busy,), out=output.unsqueeze(0))[0]
        if finished := round_.finished_groups:
            slices = output.new_empty(0, self._slice_numel)
            if self._open_group is not None:
                slices = self._as_slices(self._open_group.unsqueeze(0))
                self._open_group = None
            transfer = _Transfer(
                sent=[int(group.replica < finished)] * group.replicas,
                received=[int(replica < finished) for replica in range(group.replicas)],
            )
            self._add_to_total(transfer.all_to_all(slices, group.across_replicas), output)

    def _add_shared_round(self, round_: SharedRound, shards: Tensor, output: Tensor) -> None:
        terms = self._exchange(round_, self._as_slices(shards))
        self._continue_open_group(terms)
        sums = add_rows(terms, round_.terms_per_group)
        if round_.ends_inside_a_group:
            self._open_group = sums[-1].clone()  # a view would keep all the rows in memory
            sums = sums[:-1]
        if len(sums):
            self._add_to_total(sums, output)

    def _exchange(self, round_: SharedRound, slices: Tensor) -> Tensor:
        """Send row k of `slices` to rank k, and return this rank's slice of each term, in fp32."""
        group = self._group
        if group.shared_memory:  # all are on one node, so each term is the gradient of one rank
            group.shared_memory.all_to_all(slices)
            return slices[: len(round_.terms)]

        routes = _routes(round_, group.rank, group.size, group.device)
        received = []
        if routes.gradients:
            ours = slices[: routes.gradients.rows_sent]
            received.append(routes.gradients.all_to_all(ours.to(self.gradient_dtype)))
        if routes.sums:
            received.append(routes.sums.all_to_all(self._add_on_node(slices, routes)))
        if len(received) == 1:
            return received[0].float()
        return torch.cat([rows.float() for rows in received]).index_select(0, routes.term_order)

    def _add_on_node(self, slices: Tensor, routes: "_Routes") -> Tensor:
        """Add up this rank's term. Returns a row for each rank that gets the sum from this one."""
        ours = slices.to(self.gradient_dtype).index_select(0, routes.rows_by_sender)
        received = routes.on_node.all_to_all(ours).float()
        if len(received) == 0:
            return received
        by_rank = received.view(routes.ranks_in_term, -1)
        return add_rows(by_rank, (routes.ranks_in_term,)).view(-1, self._slice_numel)


class _Transfer:
    """An all-to-all, by the number of rows that this rank sends to each rank and gets from each."""

    def __init__(self, sent: Sequence[int], received: Sequence[int]) -> None:
        self._sent = list(sent)
        self._received = list(received)
        self.rows_sent = sum(sent)
        self._rows_received = sum(received)

    def all_to_all(self, rows: Tensor, among: dist.ProcessGroup | None = None) -> Tensor:
        received = rows.new_empty(self._rows_received, rows.size(1))
        dist.all_to_all_single(received, rows, self._received, self._sent, among)
        return received


class _Routes:
    """One rank's part in a shared round. Every rank takes part in the same all-to-alls.

    Attributes:
        gradients: Delivers the terms that are one rank's gradient. None if the round has none.
        sums: Delivers the terms that are sums. None if the round has none.
        on_node: Comes before `sums`, and brings the rows of a sum to the rank that adds them.
        rows_by_sender: The order in which this rank's rows enter `on_node`.
        ranks_in_term: How many ranks' gradients are in this rank's term.
        term_order: Where each term is, among the rows from `gradients` followed by those of `sums`.
    """

    def __init__(self, plan: SharedRound, rank: int, size: int, on: torch.device) -> None:
        singles = [term for term in plan.terms if len(term) == 1]
        sums = [term for term in plan.terms if len(term) > 1]
        self.gradients = _delivery(singles, rank, size) if singles else None
        self.sums = _delivery(sums, rank, size) if sums else None

        own_term = next((term for term in sums if rank in term), None)
        senders = [sender_of(own_term, receiver) for receiver in range(size)] if own_term else []
        rows_of_sender = collections.Counter(senders)
        self.on_node = _Transfer(
            sent=[rows_of_sender[other] for other in range(size)],
            received=[rows_of_sender[rank] * (other in rows_of_sender) for other in range(size)],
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

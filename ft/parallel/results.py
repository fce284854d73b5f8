"""Giving every rank the results of all the batches that the ranks have shared, in order.

A batch's results are named tensors, such as its loss. They travel in one all-reduce, as one row of
a table. The ranks must agree on the table's size before they can know one another's names, so the
rows are as wide as the widest so far, and each begins with a hash of its names and shapes.
"""

import json
from collections.abc import Mapping, Sequence

import torch
import xxhash
from torch import Tensor

from ft.base.errors import InputError
from ft.parallel.group import Group
from ft.parallel.sum_plan import SumPlan

Results = Mapping[str, Tensor]  # of one batch, all on one device

_HEADER = 2  # a row's first two values: the hash, and how many values the batch has
_HASH_BITS = 52  # so that a double holds the hash exactly


class ResultExchange:
    """Every rank must make one, and make the same calls.

    Args:
        group: The ranks.
        batch: What an error calls a batch, such as "micro-batch".
        advice: What an error says if two batches have other names or shapes.
    """

    def __init__(self, group: Group, batch: str, advice: str) -> None:
        self._group = group
        self._batch = batch
        self._advice = advice
        self._room = 2  # the values that a row can hold: at first, a loss and a count of tokens

    def exchange(
        self,
        computed: Mapping[int, Results],
        plan: SumPlan,
        *votes: bool,
        counts: Sequence[Tensor] = (),
    ) -> tuple[dict[str, Tensor], list[bool]]:
        """Return each result of all the batches, and the outcome of the votes.

        Each result comes back as an fp64 tensor on the CPU, whose first dimension is the batch.

        Args:
            computed: The results of the batches that this rank has computed, by their numbers.
                Those that are another rank's, as on an idle rank or in an audit, are left out.
            plan: Says which rank has which batch.
            votes: Each comes back true if it is true on any rank.
            counts: Further tensors for `Group.add_counts`, which travel in the same message.
        """
        group, count = self._group, plan.count
        numbers = [number for number in plan.numbers(group.rank) if number < count]
        own = {number: computed[number] for number in numbers}
        table, outcomes = group.exchange_rows(
            self._rows(own), numbers, count, *votes, counts=counts
        )
        hashes, lengths = table[:, :_HEADER].long().T.tolist()
        if len(set(hashes)) > 1:
            other = next(number for number in range(count) if hashes[number] != hashes[0])
            raise self._disagreement(own, other)
        if lengths[0] > self._room:  # this happens once, unless later batches have yet more values
            self._room = lengths[0]
            table, _ = group.exchange_rows(self._rows(own), numbers, count)

        # An idle rank has computed batch 0, so every rank knows the shapes.
        shapes = _shapes(computed[plan.share(group.rank)[0]])
        values = table[:, _HEADER : _HEADER + lengths[0]]
        columns = values.split([shape.numel() for shape in shapes.values()], dim=1)
        return {
            name: column.reshape(count, *shape)
            for (name, shape), column in zip(shapes.items(), columns, strict=True)
        }, outcomes

    def _rows(self, own: Mapping[int, Results]) -> Tensor:
        """A row for each of this rank's batches. Values that do not fit are left out."""
        rows = torch.zeros(len(own), _HEADER + self._room, dtype=torch.float64)
        for row, results, values in zip(rows, own.values(), _to_host(own), strict=True):
            row[0] = xxhash.xxh3_64_intdigest(_describe(results).encode()) % 2**_HASH_BITS
            row[1] = len(values)
            if len(values) <= self._room:
                row[_HEADER : _HEADER + len(values)] = values
        return rows

    def _disagreement(self, own: Mapping[int, Results], other: int) -> InputError:
        """The error for a batch that differs from batch 0. Every rank must call this."""
        ours = [(number, _describe(own[number])) for number in (0, other) if number in own]
        described = dict(pair for theirs in self._group.gather(ours) for pair in theirs)
        return InputError(
            f"{self._batch} 0 gives {described[0]}, but {self._batch} {other} gives "
            f"{described[other]}. {self._advice}"
        )


def _to_host(own: Mapping[int, Results]) -> list[Tensor]:
    """Each batch's values as one vector. The host reads the device once for all of them."""
    if not own:
        return []
    pieces = [results[name].flatten() for results in own.values() for name in sorted(results)]
    if len({piece.dtype for piece in pieces}) > 1:
        pieces = [piece.double() for piece in pieces]  # a common type could round a large count
    lengths = [sum(value.numel() for value in results.values()) for results in own.values()]
    return list(torch.cat(pieces).cpu().split(lengths))


def _shapes(results: Results) -> dict[str, torch.Size]:
    """The shapes, in the order of a row. The order in which a loop lists its names is ignored."""
    return {name: results[name].shape for name in sorted(results)}


def _describe(results: Results) -> str:
    parts = [
        f"{name} of shape {json.dumps(shape)}" if shape else name
        for name, shape in _shapes(results).items()
    ]
    return f"({', '.join(parts)})"

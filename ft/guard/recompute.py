"""Computing each micro-batch of a step twice, and comparing the two gradients.

A micro-batch has the same gradient on any rank, so the comparison is exact. The step makes up to
three passes over micro-batches:

1. Each rank computes those of another rank, and throws the result away. This pass comes first, so
   that it needs no memory for a second gradient.
2. Each rank computes its own, as in any step.
3. If a micro-batch got two different gradients, every rank computes it twice more. The majority
   names the culprit. If no rank even agrees with itself on the loss, the loop is the cause.
"""

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ft.guard import causes
from ft.parallel.gradients import Gradients
from ft.parallel.group import Group
from ft.parallel.model_checks import leaves_of
from ft.parallel.tensor_hash import TensorHash


class Mismatch(NamedTuple):
    """What an audit has found."""

    cause: str
    culprit: int | None  # the rank that miscalculated, if that can be told
    loops_fault: str | None = None  # for the user, if every rank has shown the same fault


def auditors(nodes: Sequence[int], stacks: Sequence[Hashable]) -> list[int]:
    """For each rank, choose the rank that repeats its micro-batches. Each is chosen once.

    Other software or another processor may rightly give other bits, so only ranks with the same
    stack are paired. As many as possible are paired across nodes.
    """
    chosen = list(range(len(nodes)))
    for stack in set(stacks):
        ranks = [rank for rank in range(len(nodes)) if stacks[rank] == stack]
        ranks.sort(key=lambda rank: nodes[rank])
        largest_node = max(collections.Counter(nodes[rank] for rank in ranks).values())
        shift = largest_node if largest_node < len(ranks) else 1
        for index, rank in enumerate(ranks):
            chosen[rank] = ranks[(index + shift) % len(ranks)]
    return chosen


def outvoted(disputants: dict[int, str], others: Sequence[str]) -> int | None:
    """Return the one of two ranks whose hash disagrees with the other's and with most `others`."""
    for rank, own_hash in disputants.items():
        if others.count(own_hash) > len(others) / 2:
            return next(other for other in disputants if other != rank)
    return None


def first_dispute(
    results: Iterable[tuple[int, int, str]], stacks: Sequence[Hashable]
) -> tuple[int, dict[int, str]] | None:
    """Find a micro-batch that got two hashes on one stack, and return it and the ranks' hashes.

    Each of the `results` is the number of a micro-batch, a rank, and the hash that it got there.
    """
    firsts: dict[tuple[int, Hashable], tuple[int, str]] = {}
    for number, rank, its_hash in sorted(results):
        first_rank, first_hash = firsts.setdefault((number, stacks[rank]), (rank, its_hash))
        if its_hash != first_hash:
            return number, {first_rank: first_hash, rank: its_hash}
    return None


class Recomputation:
    """The passes of one audited step. Every rank must make one, and use it in the same way.

    Attributes:
        mismatch: The result, once `micro_batches` has ended. It is the same on every rank.
        is_past_first_pass: Whether every micro-batch has been computed once.
    """

    def __init__(self, gradients: Gradients, group: Group, stacks: Sequence[Hashable]) -> None:
        self.mismatch: Mismatch | None = None
        self.is_past_first_pass = False
        self._gradients = gradients
        self._group = group
        self._stacks = stacks
        self._auditors = auditors(group.nodes, stacks)
        self._hashes: list[TensorHash] = []  # one for each backward pass, in order
        self._losses: list[Tensor] = []

    def micro_batches(self, count: int) -> Iterator[int]:
        """Yield the numbers of the micro-batches that this rank must compute, in all passes."""
        plan = self._gradients.plan(count)
        audited_rank = self._auditors.index(self._group.rank)
        yield from self._gradients.repeat(plan.share(audited_rank), count)
        repeated = self._gather_hashes()
        self.is_past_first_pass = True
        yield from self._gradients.micro_batches(count)
        own = self._gather_hashes()

        results = []
        for rank, auditor in enumerate(self._auditors):
            pairs = zip(plan.numbers(rank), own[rank], strict=True)
            results += [(number, rank, its_hash) for number, its_hash in pairs if number < count]
            # An idle rank repeats micro-batch 0 in the first pass. So that pass tests every rank.
            pairs = zip(plan.share(rank), repeated[auditor], strict=True)
            results += [(number, auditor, its_hash) for number, its_hash in pairs]
        if dispute := first_dispute(results, self._stacks):
            yield from self._settle(count, *dispute)

    @contextlib.contextmanager
    def hashing(self, loss: Tensor) -> Iterator[None]:
        """Put this around the backward pass of `loss`. It hashes the gradient before any sum."""
        gradient_hash = TensorHash()
        with contextlib.ExitStack() as hooks:
            for leaf in leaves_of(loss):  # these are the whole weights that FSDP has gathered
                hooks.enter_context(leaf.register_hook(_adding_to(gradient_hash)))
            yield
        self._hashes.append(gradient_hash)
        self._losses.append(loss.detach())

    def _gather_hashes(self) -> list[list[str]]:
        """Return each rank's hashes since the last call."""
        ours = [gradient_hash.hexdigest() for gradient_hash in self._hashes]
        self._hashes = []
        return self._group.gather(ours)

    def _settle(self, count: int, number: int, disputants: dict[int, str]) -> Iterator[int]:
        """Let all ranks compute a micro-batch that got two gradients, and set `mismatch`."""
        yield from self._gradients.repeat([number, number], count)
        hashes = self._gather_hashes()
        first_loss, second_loss = (TensorHash([loss]).hexdigest() for loss in self._losses[-2:])
        varies_everywhere = all(self._group.gather(first_loss != second_loss))

        stack = self._stacks[min(disputants)]
        same_stack = [rank for rank in range(self._group.size) if self._stacks[rank] == stack]
        votes = [hashes[rank][0] for rank in same_stack if rank not in disputants]
        self.mismatch = Mismatch(
            cause=f"micro-batch {number} got two different gradients, on {list_ranks(disputants)}",
            culprit=outvoted(disputants, votes) if len(disputants) > 1 else None,
            loops_fault=causes.other_loss_each_time(number) if varies_everywhere else None,
        )


def list_ranks(ranks: Iterable[int]) -> str:
    *others, last = map(str, sorted(ranks))
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def _adding_to(gradient_hash: TensorHash) -> Callable[[Tensor | None], None]:
    def hook(gradient: Tensor | None) -> None:
        if gradient is not None:
            gradient_hash.add(gradient)

    return hook

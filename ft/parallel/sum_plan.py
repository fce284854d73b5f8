"""Which gradients are added where, in one round of the ordered sum. This is arithmetic only.

`parallel.sum_group` cuts a step's micro-batches into *runs*. Each run is added up from left to
right, and then the runs are. With runs of three, the sum is ((g0 + g1) + g2) + ((g3 + g4) + g5).

The order never depends on the ranks, but the traffic does. Where a run begins with several
micro-batches on one node, that node adds them, and only their sum crosses the network.
"""

import functools
from dataclasses import dataclass


@dataclass(frozen=True)
class RoundPlan:
    """The plan of one round, in which rank r has the round's r-th micro-batch.

    Attributes:
        terms: What each rank receives its shard of, in order. A term is the gradient of one rank,
            or the sum of the gradients of adjacent ranks on one node. An idle rank is in no term.
        terms_per_run: How many of these terms belong to each run that this round has a part of.
        ends_inside_a_run: Whether the last of these runs goes on in the next round.
    """

    terms: tuple[range, ...]
    terms_per_run: tuple[int, ...]
    ends_inside_a_run: bool


@functools.lru_cache(maxsize=1024)  # every step has the same rounds
def plan_round(nodes: tuple[int, ...], first: int, count: int, sum_group: int) -> RoundPlan:
    """Plan the round that begins with micro-batch `first`, of a step's `count`.

    Args:
        nodes: For each rank, the number of its node.
        first: The number of rank 0's micro-batch.
        count: The number of micro-batches in the step.
        sum_group: The length of a run. The step's last run may be shorter.
    """
    # On a single node there is no traffic to save, and a second exchange would cost time.
    adds_on_nodes = len(set(nodes)) > 1
    end = min(first + len(nodes), count)
    terms: list[range] = []
    terms_per_run: list[int] = []
    for rank, number in enumerate(range(first, end)):
        place_in_run = number % sum_group
        if rank == 0 or place_in_run == 0:
            terms_per_run.append(0)
        # A node may add only a run's start: (g0 + g1) + g2 contains g0 + g1, but not g1 + g2.
        follows_start = bool(terms) and len(terms[-1]) == place_in_run
        if adds_on_nodes and follows_start and nodes[rank] == nodes[rank - 1]:
            terms[-1] = range(terms[-1].start, rank + 1)
        else:
            terms.append(range(rank, rank + 1))
            terms_per_run[-1] += 1
    return RoundPlan(tuple(terms), tuple(terms_per_run), end < count and end % sum_group != 0)


def sender_of(term: range, receiver: int) -> int:
    """The rank that sends `receiver` its shard of a term.

    A term's ranks take the receivers in turn. So all the node's network cards are used, and where
    a term fills a node, each GPU sends data only to the GPUs that have its own index.
    """
    return term[receiver % len(term)]


def bytes_between_nodes(
    nodes: tuple[int, ...], count: int, sum_group: int, itemsize: int = 4
) -> float:
    """The bytes that all nodes together send to other nodes in a step, for each parameter.

    `itemsize` is that of a micro-batch's gradient. A sum is always in fp32.
    """
    share_elsewhere = {node: 1 - nodes.count(node) / len(nodes) for node in set(nodes)}
    total = 0.0
    for first in range(0, count, len(nodes)):
        for term in plan_round(nodes, first, count, sum_group).terms:
            total += share_elsewhere[nodes[term.start]] * (itemsize if len(term) == 1 else 4)
    return total

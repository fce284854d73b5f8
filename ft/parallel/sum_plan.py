"""Which rank computes each micro-batch, and where its gradient is added. This is arithmetic only.

`parallel.sum_group` cuts a step's micro-batches into *sum groups*. Each is added up from left to
right, and then their sums are. With groups of three, that is ((g0 + g1) + g2) + ((g3 + g4) + g5).

The order never depends on the ranks, but the traffic does. A step goes in *rounds*, in each of
which every rank computes one micro-batch. There are two kinds:

- In a `SharedRound`, the ranks take the next micro-batches in rank order. Where a sum group begins
  with several on one node, that node adds them, and only their sum crosses the network.
- Under HSDP each replica takes a whole sum group, if its ranks divide that. The group then takes
  one `ReplicaRound` or several, and only after the last does anything leave the replica.
"""

import functools
from dataclasses import dataclass


@dataclass(frozen=True)
class SharedRound:
    """A round in which rank r has the round's r-th micro-batch.

    Attributes:
        terms: What each rank receives its slice of, in order. A term is the gradient of one rank,
            or the sum of the gradients of adjacent ranks on one node. An idle rank is in no term.
        terms_per_group: How many of these belong to each sum group that this round has a part of.
        ends_inside_a_group: Whether the last of these sum groups goes on in the next round.
    """

    terms: tuple[range, ...]
    terms_per_group: tuple[int, ...]
    ends_inside_a_group: bool


@dataclass(frozen=True)
class ReplicaRound:
    """A round in which each replica goes on with a sum group of its own.

    Attributes:
        busy_ranks: For each replica, how many of its ranks have a micro-batch.
        finished_groups: How many replicas have a whole sum to send after this round.
    """

    busy_ranks: tuple[int, ...]
    finished_groups: int


Round = SharedRound | ReplicaRound


@dataclass(frozen=True)
class SumPlan:
    """The plan of one step.

    Args:
        nodes: For each rank, the number of its node.
        count: The number of micro-batches in the step.
        sum_group: The length of a sum group. The step's last one may be shorter.
        replicas: The number of HSDP replicas. Each is a range of ranks.
    """

    nodes: tuple[int, ...]
    count: int
    sum_group: int
    replicas: int = 1

    def numbers(self, rank: int) -> list[int]:
        """The rank's micro-batch in each round. A number from `count` on leaves the rank idle."""
        return [self._number(index, rank) for index in range(self._round_count)]

    def share(self, rank: int) -> list[int]:
        """What the rank computes. FSDP needs an idle rank too, so that one gets micro-batch 0."""
        return [number if number < self.count else 0 for number in self.numbers(rank)]

    @functools.cached_property
    def rounds(self) -> list[Round]:
        return [
            self._replica_round(index) if index < self._replica_rounds else self._shared(index)
            for index in range(self._round_count)
        ]

    def bytes_between_nodes(self, itemsize: int = 4) -> float:
        """The bytes that all nodes together send to other nodes in a step, for each parameter.

        `itemsize` is that of a micro-batch's gradient. A sum is always in fp32. With several
        replicas, this takes each to be one node.
        """
        nodes = self.nodes
        share_elsewhere = {node: 1 - nodes.count(node) / len(nodes) for node in set(nodes)}
        total = 4.0 * (self.replicas - 1)  # at the end, each replica gathers the others' slices
        for round_ in self.rounds:
            if isinstance(round_, ReplicaRound):
                total += round_.finished_groups * 4 * (1 - 1 / self.replicas)
                continue
            for term in round_.terms:
                total += share_elsewhere[nodes[term.start]] * (itemsize if len(term) == 1 else 4)
        return total

    @property
    def _round_count(self) -> int:
        return -(-self.count // len(self.nodes))

    @property
    def _replica_size(self) -> int:
        return len(self.nodes) // self.replicas

    @property
    def _rounds_per_group(self) -> int:
        return self.sum_group // self._replica_size

    @property
    def _replica_rounds(self) -> int:
        """How many of the first rounds are of that kind. They never make the step longer."""
        if self.replicas == 1 or self.sum_group % self._replica_size:
            return 0
        return self._round_count - self._round_count % self._rounds_per_group

    def _number(self, index: int, rank: int) -> int:
        if index >= self._replica_rounds:
            return index * len(self.nodes) + rank
        replica, place = divmod(rank, self._replica_size)
        earlier_groups, round_in_group = divmod(index, self._rounds_per_group)
        first = (earlier_groups * self.replicas + replica) * self.sum_group
        return first + round_in_group * self._replica_size + place

    def _replica_round(self, index: int) -> ReplicaRound:
        size = self._replica_size
        firsts = [self._number(index, replica * size) for replica in range(self.replicas)]
        busy_ranks = tuple(min(max(self.count - first, 0), size) for first in firsts)
        if (index + 1) % self._rounds_per_group:
            return ReplicaRound(busy_ranks, finished_groups=0)
        starts = [first - first % self.sum_group for first in firsts]
        return ReplicaRound(busy_ranks, sum(start < self.count for start in starts))

    def _shared(self, index: int) -> SharedRound:
        nodes = self.nodes
        # On a single node there is no traffic to save, and a second exchange would cost time.
        adds_on_nodes = len(set(nodes)) > 1
        first = index * len(nodes)
        end = min(first + len(nodes), self.count)
        terms: list[range] = []
        terms_per_group: list[int] = []
        for rank, number in enumerate(range(first, end)):
            place_in_group = number % self.sum_group
            if rank == 0 or place_in_group == 0:
                terms_per_group.append(0)
            # A node may add only a group's start: (g0 + g1) + g2 contains g0 + g1, not g1 + g2.
            follows_start = bool(terms) and len(terms[-1]) == place_in_group
            if adds_on_nodes and follows_start and nodes[rank] == nodes[rank - 1]:
                terms[-1] = range(terms[-1].start, rank + 1)
            else:
                terms.append(range(rank, rank + 1))
                terms_per_group[-1] += 1
        goes_on = end < self.count and end % self.sum_group != 0
        return SharedRound(tuple(terms), tuple(terms_per_group), goes_on)


plan_sum = functools.lru_cache(maxsize=16)(SumPlan)  # nearly every step has the same plan


def sender_of(term: range, receiver: int) -> int:
    """The rank that sends `receiver` its slice of a term.

    A term's ranks take the receivers in turn. So all the node's network cards are used, and where
    a term fills a node, each GPU sends data only to the GPUs that have its own index.
    """
    return term[receiver % len(term)]

"""Which source of a mixture lies at each position, computed for one position at a time.

The sources are the leaves of a binary tree. Each node deals the positions that reach it to its two
halves, in proportion to their weights: of its first m positions, the left half gets m times its
share, rounded to the nearest whole number. So a lookup takes one step for each level of the tree,
and each level adds at most half a sequence to a source's distance from its exact share.

Nothing is drawn at random, and no share is rounded to a number of slots in a block. A source with
a tiny weight is therefore rare, but never absent.

When the weights change, a new *phase* begins. It carries over what each source is still owed, so
rounding errors do not add up, however many phases there are.

Stored runs resume by this order, so any change to it would change their data.
"""

import bisect
from collections.abc import Mapping, Sequence
from fractions import Fraction

Weights = Mapping[str, float]

# Shares and parts of a sequence are whole multiples of 1 / _ONE, so all arithmetic is exact.
_ONE = 1 << 96


class Interleaving:
    """The order of a mixture's sources, through all its phases."""

    def __init__(self) -> None:
        self._phases: list[_Phase] = []

    def add_phase(self, start: int, weights: Weights) -> None:
        """Use these weights from position `start` on. The first phase must start at 0."""
        counts: dict[str, int] = {}
        owed: dict[str, int] = {}
        if self._phases:
            counts = self._phases[-1].counts(start)
            owed = self._phases[-1].owed(start)
        self._phases.append(_Phase(start, weights, counts, owed))

    def locate(self, position: int) -> tuple[str, int]:
        """Return the source at a position, and how many earlier positions that source has."""
        return self._phase_at(position).locate(position)

    def counts(self, position: int) -> dict[str, int]:
        """Return how many of the positions before `position` each source has."""
        return self._phase_at(max(position - 1, 0)).counts(position)

    def _phase_at(self, position: int) -> "_Phase":
        index = bisect.bisect_right(self._phases, position, key=lambda phase: phase.start)
        return self._phases[index - 1]


class _Phase:
    """The positions from `start` on, given each source's count and what it is owed at `start`."""

    def __init__(
        self, start: int, weights: Weights, counts: Mapping[str, int], owed: Mapping[str, int]
    ) -> None:
        self.start = start
        self._shares = _shares_of(weights)
        self._first_counts = dict.fromkeys(self._shares, 0) | dict(counts)
        self._first_owed = dict.fromkeys(self._shares, 0) | dict(owed)
        self._root = _tree(sorted(self._shares), self._shares, self._first_owed)

    def locate(self, position: int) -> tuple[str, int]:
        node = self._root
        earlier = position - self.start  # how many earlier positions have reached this node
        while isinstance(node, _Node):
            to_left = node.dealt_left(earlier)
            if node.dealt_left(earlier + 1) > to_left:
                node = node.left
                earlier = to_left
            else:
                node = node.right
                earlier -= to_left
        return node, self._first_counts[node] + earlier

    def counts(self, position: int) -> dict[str, int]:
        counts = dict(self._first_counts)
        to_visit = [(self._root, position - self.start)]
        while to_visit:
            node, count = to_visit.pop()
            if isinstance(node, _Node):
                to_left = node.dealt_left(count)
                to_visit += [(node.left, to_left), (node.right, count - to_left)]
            else:
                counts[node] += count
        return counts

    def owed(self, position: int) -> dict[str, int]:
        """Return by how much each source's count is below its exact share, times `_ONE`."""
        counts = self.counts(position)
        owed = dict(self._first_owed)
        for name, share in self._shares.items():
            received = counts[name] - self._first_counts[name]
            owed[name] += (position - self.start) * share - received * _ONE
        return owed


class _Node:
    """Deals positions to two halves of some sources."""

    def __init__(
        self, names: Sequence[str], shares: Mapping[str, int], owed: Mapping[str, int]
    ) -> None:
        left_names = names[: len(names) // 2]
        self.left = _tree(left_names, shares, owed)
        self.right = _tree(names[len(left_names) :], shares, owed)

        self._share = sum(shares[name] for name in names)
        self._left_share = sum(shares[name] for name in left_names)
        # Earlier phases may owe sequences to both halves. That debt should be divided as the shares
        # are. If the left half has more of it than that, the excess is its head start.
        both_owed = sum(owed[name] for name in names)
        left_owed = sum(owed[name] for name in left_names)
        head_start = (left_owed * self._share - both_owed * self._left_share) // _ONE
        self._offset = head_start + self._share // 2  # the half makes `//` round to the nearest

    def dealt_left(self, count: int) -> int:
        """Return how many of this node's first `count` positions go to its left half."""
        rounded = (count * self._left_share + self._offset) // self._share
        if rounded < 0:
            return 0
        return count if rounded > count else rounded  # a head start cannot give more than there is


def _tree(names: Sequence[str], shares: Mapping[str, int], owed: Mapping[str, int]) -> _Node | str:
    return names[0] if len(names) == 1 else _Node(names, shares, owed)


def _shares_of(weights: Weights) -> dict[str, int]:
    """Scale the weights that are above 0, so that they add up to about `_ONE`."""
    exact = {name: Fraction(weight) for name, weight in weights.items() if weight > 0}
    total = sum(exact.values())
    return {name: max(round(weight * _ONE / total), 1) for name, weight in exact.items()}

"""How often this node may still fail before it is left out."""

from collections.abc import Callable

_WINDOW_S = 3600.0  # a failure counts against a node for this long


class FailureBudget:
    """Counts this node's recent failures. With none left, the node is unfit.

    An unfit node is taken into a group only if there would be too few nodes without it.
    """

    def __init__(self, max_failures: int, now: Callable[[], float]) -> None:
        self._now = now
        self._max_failures = max_failures
        self._failure_times: list[float] = []

    def left(self) -> int:
        recent = [when for when in self._failure_times if self._now() - when < _WINDOW_S]
        return self._max_failures - len(recent)

    def is_unfit(self) -> bool:
        return self.left() <= 0

    def spend(self) -> None:
        self._failure_times.append(self._now())

    def spend_all(self) -> None:
        for _ in range(self.left()):
            self.spend()

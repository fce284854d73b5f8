"""What the lower layers need from the group of ranks. `ft.parallel.group.Group` provides it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Ranks(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def node(self) -> str: ...

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, on every rank."""

    def lead(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone, and give every rank its result."""


@dataclass
class CollectiveCount:
    """A count of the collectives in shared memory, which torch's flight recorder misses."""

    entered: int = 0
    waiting: bool = False


in_shared_memory = CollectiveCount()  # one for the process, like the flight recorder

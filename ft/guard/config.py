"""The `spike.*` and `audit.*` keys."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class SpikeConfig:
    """What counts as a loss spike, and how much is rolled back and skipped after one.

    Args:
        enabled: If false, nothing is rolled back, and a value that is not finite is a failure.
        rewind: The steps before a spike that are undone. Their batches are skipped.
        skip_ahead: The steps after a spike whose batches are skipped too.
        max_attempts: How many rollbacks are tried at one place, before the run stops.
        sigmas: An outlier is more than this many standard deviations above the recent median.
        rise: An outlier's loss is also above the recent median by more than this fraction of it.
            A median below 1 counts as 1.
        patience: How many outliers in a row make a spike.
        skip: More stream positions to skip, as [start, end] pairs. `end` itself is not skipped.
    """

    enabled: bool = True
    rewind: int = 20
    skip_ahead: int = 50
    max_attempts: int = 5
    sigmas: float = 6.0
    rise: float = 0.5
    patience: int = 3
    skip: list[list[int]] = field(default_factory=list)

    def rule(self) -> dict[str, Any]:
        """Return the settings that decide what a triage skips."""
        return {name: value for name, value in asdict(self).items() if name != "skip"}


@dataclass
class AuditConfig:
    """How a run checks that its steps give the same bits on other ranks, and after a restore.

    Args:
        every: The steps between audits. The last step is audited too. 0 turns all checks off.
        strict: What happens if the run cannot repeat its bits. If true, it ends with an error. If
            false, it gets a warning, and goes on without the checks.
        rehearse: Whether a new run repeats two early steps from a snapshot, and compares them.
    """

    every: int = 100
    strict: bool = True
    rehearse: bool = True

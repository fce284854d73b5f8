"""The data position: one number, the same on every rank, which is all the state that data needs."""

from collections.abc import Sequence
from typing import Any


class Cursor:
    """A position in the training data, which jumps over the ranges that the run skips.

    A position always holds the same sample. A loop that reads its own data gets a plain cursor, and
    chooses its data by `step.position`. The streams of `data` are subclasses.

    Attributes:
        position: The position of the next sample to train on.
        tokens_per_sample: None if the samples are not tokens. The metrics then count `samples`.
    """

    tokens_per_sample: int | None = None

    def __init__(self) -> None:
        self.position = 0
        self._skipped: list[tuple[int, int]] = []  # sorted ranges that do not touch or overlap

    def after(self, position: int, count: int) -> int:
        """Return the position that comes next when `count` samples are read from `position` on.

        With no skipped ranges, that is `position + count`. The result is never a skipped position.
        """
        for start, end in self._skipped:
            if position + count < start:
                break  # we stop before this range, and so before all later ones
            if position < end:
                read_before_range = max(start - position, 0)
                count -= read_before_range
                position = end
        return position + count

    def leave_out(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Set the positions to skip, in place of any that were set before.

        Args:
            ranges: Pairs `(start, end)`, where `end` is excluded. They may overlap.
        """
        merged: list[tuple[int, int]] = []
        for start, end in sorted(ranges):
            if merged and start <= merged[-1][1]:
                previous_start, previous_end = merged[-1]
                merged[-1] = (previous_start, max(previous_end, end))
            else:
                merged.append((start, end))
        self._skipped = merged

    @property
    def taken(self) -> int:
        """The number of samples trained on: the positions so far, less the skipped ones."""
        skipped = sum(max(min(end, self.position) - start, 0) for start, end in self._skipped)
        return self.position - skipped

    def text(self, position: int, count: int) -> str:
        """Return `count` samples from `position` on, for a person who reads a spike's report."""
        return f"(step.position was {position})"  # only the loop can read its data

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = state["position"]

"""The files in `spikes/`. A run's spikes are numbered from 1.

`NNNN.json` is the spike record: what the run saw, so that the triage can go on after a restart.
`NNNN.txt` is a report for the user, written if data is skipped.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ft.base import checksums, durable
from ft.base.errors import LASTING
from ft.records.run_dir import RunDir


@dataclass
class SpikeRecord:
    """What a triage needs to know about one spike."""

    step: int
    reason: str
    # Under the spike's step, as a string: its fingerprint, the time, and the number of ranks.
    steps: dict[str, tuple[str, float, int]]
    start: int  # the stream position of the first batch that a rollback would undo
    end: int  # the stream position just after the spike's batch
    batch: int  # the samples in one step
    worst: list[tuple[int, int, str]]  # position, size and loss of the step's worst micro-batches
    setup: str | None = None  # what the step was computed with

    @property
    def fingerprint(self) -> str:
        return self.steps[str(self.step)][0]

    def save(self, run: RunDir, number: int) -> None:
        path = _path(run, number)
        path.parent.mkdir(exist_ok=True)
        checksums.write(path, asdict(self))

    @classmethod
    def load(cls, run: RunDir, number: int) -> "SpikeRecord | None":
        """Read a record. If it is lost or damaged, warn and return None."""
        path = _path(run, number)
        try:
            return cls(**checksums.read(path))
        except (*LASTING, ValueError, TypeError) as error:
            run.warn(f"giving the triage up, because {path} is unusable: {error}")
            return None

    def report(self, run: RunDir, number: int, end: int, text: Callable[[int, int], str]) -> Path:
        """Write the report: the range that is skipped, and the text of the worst micro-batches.

        Args:
            run: The run's folder.
            number: The spike's number.
            end: The stream position at which training takes data again.
            text: Returns the text of some samples, given their position and their count.
        """
        lines = [
            f"Step {self.step} spiked: {self.reason}.",
            f"Left out: stream positions {self.start} to {end - 1}.",
            f"To leave out the same in another run: spike.skip='[[{self.start},{end}]]'",
        ]
        for position, size, loss in self.worst:
            lines.append("")
            lines.append(f"== The micro-batch at position {position}, with loss {loss}")
            lines.append(_escape_unprintable(text(position, size)))
        path = _path(run, number).with_suffix(".txt")
        durable.write(path, ("\n".join(lines) + "\n").encode())
        return path


def worst_first(losses: Sequence[float | None]) -> list[int]:
    """Return the indices of `losses`, highest first. NaN counts as infinity. None is left out."""
    badness = {
        index: math.inf if math.isnan(loss) else loss
        for index, loss in enumerate(losses)
        if loss is not None
    }
    return sorted(badness, key=lambda index: badness[index], reverse=True)


def _escape_unprintable(text: str) -> str:
    """Make training data safe to show. It may hold anything, even a terminal's control codes."""
    return "".join(
        char if char.isprintable() or char in "\n\t" else char.encode("unicode_escape").decode()
        for char in text
    )


def _path(run: RunDir, number: int) -> Path:
    return run.path / "spikes" / f"{number:04d}.json"

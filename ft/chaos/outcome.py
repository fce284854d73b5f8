"""Reads from the logs how the job recovered from one fault, and formats that as a table row."""

import time
from dataclasses import dataclass, field
from typing import Self

from ft.chaos.local_cluster import LocalCluster

# Any of these events shows that the job has noticed a fault.
_NOTICES = (
    *("failure", "hang", "straggler", "spike", "corruption", "mismatch"),
    *("leaving", "waiting", "warning"),
)
_ROW = "{:>3}  {:16}{:27}{:>5}{:>9}{:>11}  {:8}{:>8}"
TABLE_HEADER = _ROW.format("", "fault", "where", "step", "noticed", "recovered", "from", "repeated")


@dataclass
class FiredFault:
    where: str  # in words, such as "rank 1" or "node b"
    expected_failures: int = 1  # the most `failure` and `hang` events that this fault explains
    fired_at: float = field(default_factory=time.time)


@dataclass
class Outcome:
    """What one fault cost."""

    kind: str
    where: str
    step: int  # the step that the job was about to make, or was making
    noticed_s: float | None  # from the fault to the first event about it
    recovered_s: float | None  # from the fault to the first step after the last restore
    source: str | None  # the tier that the last restore read from
    repeated: int  # how many steps were made again
    unexplained: list[str]  # all failures, if there were more than the fault explains

    @classmethod
    def measure(cls, cluster: LocalCluster, kind: str, fired: FiredFault) -> Self:
        """Read the outcome from the logs. The job must have made a step since it recovered."""
        steps = cluster.all_events("step")
        steps_before = [row["step"] for row in steps if row["time"] < fired.fired_at]
        steps_after = [row["step"] for row in steps[len(steps_before) :]]

        notices = [row for row in cluster.recent_events(*_NOTICES) if row["time"] >= fired.fired_at]
        noticed_s = notices[0]["time"] - fired.fired_at if notices else None

        recovered_s = None
        source = None
        if restores := cluster.recent_events("initialise", "restore"):
            first_step = next(row for row in steps if row["time"] > restores[-1]["time"])
            recovered_s = first_step["time"] - fired.fired_at
            source = restores[-1].get("source", "step 0")

        failures = [
            f"rank {row['rank']} {row['cause']}" for row in cluster.recent_events("failure", "hang")
        ]
        return cls(
            kind=kind,
            where=fired.where,
            step=steps_before[-1] + 1,
            noticed_s=noticed_s,
            recovered_s=recovered_s,
            source=source,
            repeated=_count_repeats(steps_after, furthest=max(steps_before)),
            unexplained=failures if len(failures) > fired.expected_failures else [],
        )

    def table_row(self, number: int) -> str:
        line = _ROW.format(
            number,
            self.kind,
            self.where,
            self.step,
            _seconds(self.noticed_s),
            _seconds(self.recovered_s),
            self.source or "-",
            self.repeated,
        )
        if self.unexplained:
            line += f"\n     more failures than it explains: {'; '.join(self.unexplained)}"
        return line


def _count_repeats(steps: list[int], furthest: int) -> int:
    """Count the steps that had been made before. The job had reached `furthest` at the start."""
    repeats = 0
    for step in steps:
        if step <= furthest:
            repeats += 1
        else:
            furthest = step
    return repeats


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f} s"

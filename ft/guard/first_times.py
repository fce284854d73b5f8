"""Which earlier steps can be compared with the present ones.

Only like is compared with like. A step's *conditions* are the code, the software, the processor and
the decisions. If any has changed, other bits are no fault, and the step counts as a new one.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from ft.base.checksums import checksum
from ft.checkpoint.restore import Checkpoint
from ft.parallel.group import Group
from ft.records import fingerprints
from ft.records.fingerprints import FirstTime
from ft.records.generations import Generation
from ft.records.history import History

_HASH_DIGITS = 16


class Setup(NamedTuple):
    """What a group of ranks computes with."""

    digest: str  # a hash of the code, and of the ranks' software and processors
    launch: str  # the id of rank 0's launcher. Within one launch, no argument can have changed.


def layout_of(group: Group) -> str:
    """Return a hash of the number of ranks, and of their spread over nodes and replicas."""
    return checksum([group.nodes, group.replicas])[:_HASH_DIGITS]


class Conditions:
    """A hash of each step's conditions, for as long as no further decision is made."""

    def __init__(self, setup: Setup, history: History) -> None:
        self._setup = setup
        self._breaks = history.breaks()
        self._hashes: dict[int, str] = {}  # by the number of decisions that they cover

    def of(self, step: int) -> str:
        decisions = [row for first_step, row in self._breaks if first_step <= step]
        if len(decisions) not in self._hashes:
            self._hashes[len(decisions)] = checksum([self._setup.digest, decisions])[:_HASH_DIGITS]
        return self._hashes[len(decisions)]

    def hold_for(self, row: FirstTime) -> bool:
        return row.conditions == self.of(row.step)


def comparable(
    newest_first: Iterable[FirstTime], conditions: Conditions, restored: int, saved_by: int
) -> list[FirstTime]:
    """Return the rows that the steps after a restore must repeat, oldest first.

    Args:
        newest_first: The run's rows.
        conditions: Those of the coming steps.
        restored: The step that was restored, or 0.
        saved_by: The generation that saved that step.
    """
    later = {}
    for row in newest_first:
        if row.step == restored and row.generation > saved_by:
            return []  # the run has gone another way since this checkpoint was saved
        if row.step <= restored:
            break
        later[row.step] = row
    rows = []
    for step in itertools.count(restored + 1):
        if step not in later or not conditions.hold_for(later[step]):
            break
        rows.append(later[step])
    return rows


class FirstTimes:
    """The fingerprints that one session's steps must repeat. Every rank has the same."""

    def __init__(
        self, setup: Setup, generation: Generation, group: Group, found: Checkpoint
    ) -> None:
        self._setup = setup
        self._generation = generation
        self._group = group
        self._conditions = Conditions(setup, generation.history)
        self._appender = fingerprints.Appender(generation.run)
        self._layout = layout_of(group)
        self._had_other_ranks = False  # for some step since the restore

        def read() -> list[FirstTime]:
            rows = fingerprints.newest_first(generation.run)
            saved_by = found.manifest.generation if found.manifest else 0
            return comparable(rows, self._conditions, found.step, saved_by)

        self._rows = {row.step: row for row in map(FirstTime._make, group.lead(read))}

    def of(self, step: int, depends_on_size: bool) -> FirstTime | None:
        """Return what `step` gave before, if it must give the same now. Ask for each step in turn.

        `depends_on_size` says whether the loop has done anything since the restore whose bits
        depend on the number of ranks.
        """
        if step in self._rows:
            self._had_other_ranks |= self._rows[step].layout != self._layout
        if self._had_other_ranks and depends_on_size:
            self._rows = {}
        return self._rows.get(step)

    def record(self, step: int, fingerprint: str) -> None:
        """Keep what `step` has given, unless it was only repeated."""
        if step in self._rows or self._group.rank != 0:
            return
        row = FirstTime(
            step=step,
            fingerprint=fingerprint,
            conditions=self._conditions.of(step),
            layout=self._layout,
            launch=self._setup.launch,
            generation=self._generation.number,
        )
        self._appender.append(row)

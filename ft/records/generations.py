"""Generations: the fencing tokens that let only the newest group of ranks write to a run.

A rank that seems dead may only be frozen, and may wake up after it has been replaced. So each time
the ranks form a group, they claim the next generation number. Two things then keep an older
generation from doing harm:

- Before it writes, it checks that no later claim exists, and stops if one does.
- It may freeze between that check and the write. So each claim records the length of the decision
  log, and readers ignore the rows that an older generation appended after that.
"""

import errno
import json
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ft.base import durable
from ft.base.ranks import Ranks
from ft.records import jsonl
from ft.records.claims import Claim, Progress
from ft.records.decisions import complete_lines, history_of, read_rows
from ft.records.history import History, Settings, Wish
from ft.records.run_dir import RunDir


class Superseded(Exception):
    """A later generation has taken over the run, so these ranks must not write to it."""


@dataclass
class Generation:
    """A fencing token, and the only way to append to the decision log. Get one from `begin`.

    Each restart takes the next number, and readers ignore later writes under an older one.
    Every rank must call the methods that take a `group`.

    Args:
        run: The run's folder.
        history: The run's decisions. `decide` keeps it up to date on every rank.
        number: This generation's number. A run's first is 1.
        token: The random token in its claim.
    """

    run: RunDir
    history: History
    number: int
    token: str

    def descends_from(self, number: int, token: str) -> bool:
        """Return whether generation `number` of this run folder is the one with `token`.

        A copy of a run folder has the same run id, and uses the same numbers. Only the tokens tell
        its later snapshots from ours.
        """
        return 1 <= number <= self.number and self.run.claims.read(number).token == token

    @classmethod
    def claim(cls, run: RunDir) -> "Generation":
        """Claim the next generation, in this process alone. A group of ranks calls `begin`."""
        number = run.claims.latest() + 1
        rows = read_rows(run)
        copies = {str(line): row for line, row in enumerate(rows, start=1)}
        progress = replace(run.progress(), finished_step=None, digest=None)
        ours = Claim(len(rows), uuid.uuid4().hex, copies, progress)
        run.claims.create(number, ours)
        _drop_incomplete_line(run.decisions_file)
        durable.sync(run.path)
        return cls(run, history_of(run, rows), number, ours.token)

    @classmethod
    def begin(cls, run: RunDir, group: Ranks) -> "Generation":
        """Claim the next generation for a group that has just formed, and log a `start` event."""
        # Rank 0 writes the event, which lists every worker.
        workers = group.gather({"rank": group.rank, "pid": os.getpid(), "node": group.node})

        def claim_and_log() -> dict[str, Any]:
            generation = cls.claim(run)
            run.update_index()
            run.log_event(
                "start", generation=generation.number, world_size=group.size, workers=workers
            )
            return {"id": [generation.number, generation.token], "log": asdict(generation.history)}

        # Only rank 0 reads the folder, so that all ranks start from the same decision log.
        claimed = group.lead(claim_and_log)
        number, token = claimed["id"]
        run.generation = number
        return cls(run, History(**claimed["log"]), number, token)

    def check(self) -> None:
        """Raise Superseded if a later generation has been claimed, or OSError if ours is gone."""
        if not self.run.claims.exists(self.number):
            # The folder is away. What we wrote now could land in its empty mount point.
            ours = str(self.run.claims.path(self.number))
            raise OSError(errno.ESTALE, "this group's claim is gone", ours)
        if self.run.claims.exists(self.number + 1):
            # This is not Fatal, because a restart may help: the later claim may come from an old
            # rank that froze just before it made the claim, and has now woken up.
            raise Superseded(f"another group has taken over {self.run.path}")

    def grant(self, group: Ranks, first: Settings, wish: Wish, restored: int) -> None:
        """Record the decisions that a launch's wish needs. `History.next_decision` has the rest."""
        while decision := self.history.next_decision(first, wish, restored):
            self.decide(group, **decision)

    def add_ranges(
        self, group: Ranks, kind: str, ranges: list[list[int]], step: int, position: int
    ) -> None:
        """Record each range of stream positions that the log does not have yet.

        Args:
            group: The ranks.
            kind: `skip` or `noise`.
            ranges: Each is [start, end], as the user listed it.
            step: The next step to be run.
            position: Where the stream is. The data before it has been trained on, so that part of
                a range is ignored, with a warning.
        """
        for listed in ranges:
            rows = self.history.decisions
            if any(row["kind"] == kind and row.get("listed") == listed for row in rows):
                continue
            start, end = listed
            if start < position and group.rank == 0:
                self.run.warn(
                    f"{kind} {listed} holds only from position {position}, where the run is"
                )
            start = min(max(start, position), end)
            self.decide(group, kind=kind, step=step, start=start, end=end, listed=listed)

    def decide(self, group: Ranks, **decision: Any) -> None:
        """Write a decision on rank 0, and add it to every rank's copy of the log."""
        # The other ranks wait here, so none acts on the decision before it is on disk.
        row = group.lead(lambda: self.record(**decision))
        self.history.decisions.append(row)

    def record(self, **decision: Any) -> jsonl.Row:
        """Append a decision to the file, sync it, and return its row. A group calls `decide`."""
        self.check()
        row = {"time": time.time(), "generation": self.number, **decision}
        jsonl.append(self.run.decisions_file, row)
        durable.sync(self.run.decisions_file)
        # Ours may not be the last line, if a superseded rank has just woken up and added one.
        line = json.dumps(jsonl.as_stored(row)).encode()
        number = complete_lines(self.run).index(line) + 1

        def add_copy(claim: Claim) -> None:
            assert claim.copies is not None and claim.progress
            claim.copies[str(number)] = json.loads(line)
            claim.progress.note_decision(row["step"])

        self.run.claims.change(self.number, add_copy)
        self.run.log_event("decision", **decision)
        return row

    def note(self, edit: Callable[[Progress], object]) -> None:
        """Record the run's progress, as `edit` leaves it. Only rank 0 calls this."""

        def edit_claim(claim: Claim) -> None:
            assert claim.progress
            edit(claim.progress)

        self.check()
        self.run.claims.change(self.number, edit_claim)


def _drop_incomplete_line(log: Path) -> None:
    """Remove a last line that a kill cut short. That decision never took effect."""
    with log.open("a+b") as file:
        file.seek(0)
        content = file.read()
        if not content.endswith(b"\n"):
            os.ftruncate(file.fileno(), content.rfind(b"\n") + 1)

"""The claims, `generations/NNNNNN.json`. Each new generation creates the next one.

A claim tells which rows of the decision log came too late to count, and whether any row is damaged
or lost. The newest also has the run's `Progress`. A generation changes only its own claim, so a
rank that has been replaced cannot change what its successor knows.
"""

import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from ft.base import checksums
from ft.base.errors import LASTING, InputError
from ft.records import jsonl

_changing = threading.Lock()  # rank 0 changes its claim from two threads


@dataclass
class Progress:
    """How far the run has got. The logs tell more, but no result may depend on them."""

    has_begun: bool = False  # a step was made, so the first launch's config is final
    stored_step: int = 0  # the last that was committed to storage
    storage: str | None = None  # the `checkpoint.dir` that it went to, if one was set
    oldest_step: int = 0  # the first that was stored, and that no decision has undone
    halted_step: int = 0  # the last at which training was stopped, regrouped or finished
    finished_step: int | None = None  # set if the newest generation has finished the run
    digest: str | None = None  # of that step

    def note_step(self) -> None:
        self.has_begun = True

    def note_halt(self, step: int) -> None:
        self.halted_step = step

    def note_finish(self, step: int, digest: str) -> None:
        self.halted_step = step
        self.finished_step = step
        self.digest = digest

    def note_commit(self, step: int, storage: str | None) -> None:
        self.has_begun = True
        self.stored_step = step
        self.storage = storage
        self.oldest_step = min(self.oldest_step or step, step)

    def note_decision(self, step: int) -> None:
        if step <= self.oldest_step:
            self.oldest_step = 0


@dataclass
class Claim:
    """The content of one claim file."""

    decisions: int  # how many rows the decision log had when this generation began
    token: str  # random, so that it differs between two copies of a run folder
    # A copy of each row of the decision log, by line number. None in a file of format 1.
    copies: dict[str, jsonl.Row] | None = None
    progress: Progress | None = None  # earlier releases did not record it


class Claims:
    """The claims in one folder, by their generations' numbers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, generation: int) -> Path:
        return self.folder / f"{generation:06d}.json"

    def exists(self, generation: int) -> bool:
        return self.path(generation).exists()

    def latest(self) -> int:
        """Return the number of the newest generation, or 0 if there is none yet."""
        numbers = [int(file.stem) for file in self.folder.glob("*.json") if file.stem.isdigit()]
        return max(numbers, default=0)

    def read(self, generation: int) -> Claim:
        file = self.path(generation)
        try:
            fields = checksums.read(file)
            progress = fields.pop("progress", None)
            claim = Claim(**fields, progress=progress and Progress(**progress))
            if not isinstance(claim.decisions, int):
                raise TypeError("its count of decisions is not a whole number")
        except (*LASTING, ValueError, TypeError) as error:
            raise InputError(
                f"{file} is missing or damaged ({error}); restore it from a backup"
            ) from error
        return claim

    def read_all(self) -> list[Claim]:
        """Return every generation's claim, oldest first."""
        return [self.read(number) for number in range(1, self.latest() + 1)]

    def with_copies(self) -> dict[int, Claim]:
        """Return the claims that have the copies of the decisions, by their generations.

        That is only the newest, unless an earlier release wrote it, and copied only some rows.
        """
        if not (latest := self.latest()):
            return {}
        newest = self.read(latest)
        lines = map(str, range(1, newest.decisions + 1))
        if newest.copies is not None and all(line in newest.copies for line in lines):
            return {latest: newest}
        return dict(enumerate(self.read_all(), start=1))

    def create(self, generation: int, claim: Claim) -> None:
        """Write a claim. Raises FileExistsError if another process has claimed the number first."""
        self.folder.mkdir(exist_ok=True)
        checksums.write(self.path(generation), asdict(claim), exclusive=True)

    def change(self, generation: int, edit: Callable[[Claim], None]) -> None:
        """Write a claim again, as `edit` leaves it. Only its own generation may call this."""
        with _changing:
            claim = self.read(generation)
            edit(claim)
            checksums.write(self.path(generation), asdict(claim))

"""The claim files, `generations/NNNNNN.json`. Each new generation creates the next one.

`generations.py` writes them. `decisions.py` reads them, to tell which rows of the decision log came
too late to count, and whether any row is damaged or lost.
"""

from dataclasses import asdict, dataclass
from pathlib import Path

from ft.base import checksums
from ft.base.errors import LASTING, InputError
from ft.records import jsonl
from ft.records.run_dir import RunDir


@dataclass
class Claim:
    """The content of one claim file."""

    decisions: int  # how many rows the decision log had when this generation began
    token: str  # random, so that it differs between two copies of a run folder
    # Copies of rows of the decision log, by line number: those that this generation wrote, and
    # those that had no copy when it began. None in a file of format 1, which has no checksum.
    copies: dict[str, jsonl.Row] | None = None


def folder(run: RunDir) -> Path:
    return run.generations_folder


def path(run: RunDir, generation: int) -> Path:
    return folder(run) / f"{generation:06d}.json"


def exists(run: RunDir, generation: int) -> bool:
    return path(run, generation).exists()


def latest(run: RunDir) -> int:
    """Return the number of the newest generation, or 0 if there is none yet."""
    numbers = [int(file.stem) for file in folder(run).glob("*.json") if file.stem.isdigit()]
    return max(numbers, default=0)


def read(run: RunDir, generation: int) -> Claim:
    file = path(run, generation)
    try:
        claim = Claim(**checksums.read(file))
        if not isinstance(claim.decisions, int):
            raise TypeError("its count of decisions is not a whole number")
    except (*LASTING, ValueError, TypeError) as error:
        raise InputError(
            f"{file} is missing or damaged ({error}); restore it from a backup"
        ) from error
    return claim


def read_all(run: RunDir) -> list[Claim]:
    """Return every generation's claim, oldest first."""
    return [read(run, number) for number in range(1, latest(run) + 1)]


def create(run: RunDir, generation: int, claim: Claim) -> None:
    """Write a claim. Raises FileExistsError if another process has claimed this number first."""
    checksums.write(path(run, generation), asdict(claim), exclusive=True)


def add_copy(run: RunDir, generation: int, line: int, row: jsonl.Row) -> None:
    """Add a row of the decision log to a claim. Only the claim's own generation may call this."""
    claim = read(run, generation)
    claim.copies = {**(claim.copies or {}), str(line): row}
    checksums.write(path(run, generation), asdict(claim))

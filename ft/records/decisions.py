"""Reads the decision log, `decisions.jsonl`, into a `History`. `generations.py` appends to it.

Each decision is synced to disk before it takes effect. The newest claim keeps a copy of each
row, so a row that is damaged or lost is noticed.
"""

import json

from ft.base.errors import InputError
from ft.records import jsonl
from ft.records.history import FIELDS_BY_KIND, History
from ft.records.run_dir import RunDir

_COMMON_FIELDS: dict[str, type] = {"generation": int, "step": int}


def read_history(run: RunDir) -> History:
    return history_of(run, read_rows(run))


def history_of(run: RunDir, rows: list[jsonl.Row]) -> History:
    """Sort the rows of the log into those that count and those that do not."""
    environment = run.environment() if run.environment_file.exists() else {}
    history = History(parent_reached=environment.get("parent", {}).get("reached"))
    for index, row in enumerate(rows):
        # The next generation's claim says how many rows the log had when it took over.
        successor = row["generation"] + 1
        is_late = run.claims.exists(successor) and index >= run.claims.read(successor).decisions
        is_void = row["generation"] < environment.get("first_generation", 1)
        (history.ignored if is_late or is_void else history.decisions).append(row)
    return history


def check_old_claims(run: RunDir, history: History, listed: list[jsonl.Row], where: object) -> None:
    """Raise InputError if a checkpoint, which has `listed` decisions, shows a claim to be wrong.

    A claim of format 1 has no checksum. If its count is too low, rows that did take effect seem to
    have come too late, and every checkpoint that was made under them seems to be abandoned.
    """
    for row in history.ignored:
        successor = row["generation"] + 1
        if row in listed and run.claims.read(successor).copies is None:
            raise InputError(
                f"{run.claims.path(successor)} is damaged: it counts too few decisions, and "
                f"leaves out one that {where} was made under. Restore it from a backup"
            )


def read_rows(run: RunDir) -> list[jsonl.Row]:
    """Read every complete line of the log, and raise InputError if one is damaged or lost.

    Readers of the other logs skip a damaged line. Here, that would change the run without a word.
    """
    claims = run.claims.with_copies()  # first, because a live run writes each row before its copy
    lines = complete_lines(run)
    for claim in claims.values():
        for line_number, copy in (claim.copies or {}).items():
            _check_against_copy(run, lines, int(line_number), copy)
    for generation, claim in claims.items():
        if len(lines) < claim.decisions:
            raise InputError(
                f"{run.decisions_file} has lost rows, or the count in "
                f"{run.claims.path(generation)} is damaged; restore it from a backup"
            )

    rows = []
    for number, line in enumerate(lines, start=1):
        try:
            row = json.loads(line)
            _check_fields(row)
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{run.decisions_file}, line {number}: {error!r}") from error
        if not run.claims.exists(row["generation"]):
            raise InputError(
                f"{run.claims.path(row['generation'])} is missing, but wrote line {number} of "
                f"{run.decisions_file}; restore it from a backup"
            )
        rows.append(row)
    return rows


def complete_lines(run: RunDir) -> list[bytes]:
    """Anything after the last newline was cut short by a kill, so it never took effect."""
    content = run.decisions_file.read_bytes() if run.decisions_file.exists() else b""
    return content.split(b"\n")[:-1]


def _check_against_copy(run: RunDir, lines: list[bytes], number: int, copy: jsonl.Row) -> None:
    try:
        is_intact = json.loads(lines[number - 1]) == copy
    except (IndexError, ValueError):
        is_intact = False
    if not is_intact:
        raise InputError(
            f"{run.decisions_file} has lost rows, or is damaged. "
            f"Put back line {number}, with a newline after it: {json.dumps(copy)}"
        )


def _check_fields(row: jsonl.Row) -> None:
    kind = row["kind"]
    if kind not in FIELDS_BY_KIND:
        raise TypeError(f"this ftgpt knows no such decision of kind {kind}")
    for name, expected in (_COMMON_FIELDS | FIELDS_BY_KIND[kind]).items():
        if not isinstance(row[name], expected):
            raise TypeError(f"its {name} must be of type {expected.__name__}")

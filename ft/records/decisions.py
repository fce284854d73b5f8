"""The decision log, `decisions.jsonl`.

The training state after a step depends on three things: the config, the data, and the run's
*decisions*. A decision is a deliberate change to the run, such as a new learning rate on resume,
or a range of data that is skipped after a loss spike.

Each decision names the step from which it applies, and is synced to disk before it takes effect.
When steps are run again after a failure, they follow the log. So the result is the same, whichever
checkpoint the restart finds.

Each checkpoint lists the decisions that were in force at its step, and can be restored only while
the log gives the same list. So a new decision for step 100 invalidates every checkpoint from step
100 on, in every tier, and nothing needs to be deleted. That is how a rollback works.

The generations' claim files keep a copy of each row, so a row that is damaged or lost is noticed.

This module reads the log. `generations.py` appends to it.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ft.base.errors import InputError
from ft.records import claims, jsonl
from ft.records.run_dir import RunDir

Settings = dict[str, Any]  # from a dotted key, such as "optim.lr", to its value

INHERITED = 1  # in a branch, this generation stands for all that the parent did

_COMMON_FIELDS: dict[str, type] = {"generation": int, "step": int}
_FIELDS_BY_KIND: dict[str, dict[str, type]] = {
    # The user resumed the run with other settings.
    "settings": {"settings": dict},
    # Under elastic.batch=per_rank, the batch now follows another number of ranks.
    "resize": {"world_size": int, "base": int},
    # The loss spiked. The steps before the spike are run again, to find the cause.
    "triage": {"spike": int, "number": int},
    # A triage has ended, and no data is skipped. Usually it found a hardware error.
    "discard": {"spike": int},
    # The audit of step `failed` found other bits, so the steps from `step` on are made again.
    "audit": {"failed": int, "culprit": object, "gave_up": bool},
    # The state was not finite after step `failed`, so the steps from `step` on are made again.
    "not_finite": {"failed": int},
    # The stream positions from `start` up to, but not including, `end` are left out.
    "skip": {"start": int, "end": int},
    # These stream positions give noise in place of data: the injected fault `bad_batch`.
    "noise": {"start": int, "end": int},
}
# A new row of one of these kinds replaces the older rows of its kind for the same or a later step.
_REPLACING_KINDS = ("settings", "resize")


@dataclass
class DecisionLog:
    """The rows of `decisions.jsonl`, and the questions that a run asks of them.

    Args:
        decisions: The rows that count, in the order in which they were written.
        ignored: The rows that a generation wrote after the next one had begun. A rank can do that
            if it freezes, is replaced, and then wakes up.
    """

    decisions: list[jsonl.Row]
    ignored: list[jsonl.Row]

    @classmethod
    def read(cls, run: RunDir) -> "DecisionLog":
        return cls.from_rows(run, read_rows(run, claims.read_all(run)))

    @classmethod
    def from_rows(cls, run: RunDir, rows: list[jsonl.Row]) -> "DecisionLog":
        """Sort the rows of the file into those that count and those that came too late."""
        log = cls(decisions=[], ignored=[])
        for index, row in enumerate(rows):
            # The next generation's claim says how many rows the log had when it took over.
            successor = row["generation"] + 1
            if claims.exists(run, successor) and index >= claims.read(run, successor).decisions:
                log.ignored.append(row)
            else:
                log.decisions.append(row)
        return log

    def in_force(self, step: float = math.inf) -> list[jsonl.Row]:
        """Return the decisions that apply to the steps up to and including `step`."""
        current: list[jsonl.Row] = []
        for new in self.decisions:
            if new["kind"] in _REPLACING_KINDS:
                current = [old for old in current if not _replaces(new, old)]
            current.append(new)
        return [row for row in current if row["step"] <= step]

    def is_valid_checkpoint(self, step: int, decisions: list[jsonl.Row], where: object) -> bool:
        """Return whether a checkpoint of `step`, which was made under `decisions`, may be restored.

        If the log has never held one of those decisions, it has lost rows. That is an InputError,
        whose message names the checkpoint by `where`.
        """
        known = self.decisions + self.ignored
        if any(row not in known for row in decisions):
            raise InputError(
                f"{where} depends on a decision that decisions.jsonl lacks. Put it back: "
                + " ".join(map(json.dumps, decisions))
            )
        return decisions == self.in_force(step)

    def check_ignored_rows(self, run: RunDir, decisions: list[jsonl.Row], where: object) -> None:
        """Raise InputError if a checkpoint shows that a claim of format 1 has a wrong count.

        Such a claim has no checksum. If its count is too low, rows that did take effect seem to
        have come too late, and every checkpoint that was made under them seems to be abandoned.
        """
        for row in self.ignored:
            successor = row["generation"] + 1
            if row in decisions and claims.read(run, successor).copies is None:
                raise InputError(
                    f"{claims.path(run, successor)} is damaged: it counts too few decisions, and "
                    f"leaves out one that {where} was made under. Restore it from a backup"
                )

    def settings(self, first: Settings, step: float = math.inf) -> Settings:
        """Return the settings for `step`: those of the `first` launch, with the changes since."""
        settings = dict(first)
        for row in self.in_force(step):
            if row["kind"] == "settings":
                settings.update(row["settings"])
        return settings

    def resizes(self, step: float = math.inf) -> list[jsonl.Row]:
        """Return the `resize` decisions that are in force at `step`, oldest first."""
        return [row for row in self.in_force(step) if row["kind"] == "resize"]

    def unchanged_until(self, step: int) -> int | None:
        """Return the last step with the same settings and batch size as `step`.

        Returns None if the log has no change after `step`.
        """
        changes = [row["step"] for row in self.in_force() if row["kind"] in _REPLACING_KINDS]
        return min((change - 1 for change in changes if change > step), default=None)

    def inherited_after(self, step: int) -> list[jsonl.Row]:
        """For a branch: the parent's changes of settings and batch size that come after `step`."""
        changes = [row for row in self.in_force() if row["kind"] in _REPLACING_KINDS]
        return [row for row in changes if row["generation"] == INHERITED and row["step"] > step]

    def ranges(self, kind: str) -> list[tuple[int, int]]:
        """Return the stream positions, as (start, end), of every `skip` or every `noise` decision.

        This takes no step, because a range applies whenever the stream reaches it.
        """
        return [(row["start"], row["end"]) for row in self.decisions if row["kind"] == kind]

    def open_triage(self) -> jsonl.Row | None:
        """Return the `triage` decision that has no outcome yet, if there is one.

        Nothing else is decided during a triage, so an open one is always the last row.
        """
        if self.decisions and self.decisions[-1]["kind"] == "triage":
            return self.decisions[-1]
        return None


def _replaces(new: jsonl.Row, old: jsonl.Row) -> bool:
    return old["kind"] == new["kind"] and old["step"] >= new["step"]


def read_rows(run: RunDir, all_claims: Sequence[claims.Claim]) -> list[jsonl.Row]:
    """Read every complete line of the log, and raise InputError if one is damaged or lost.

    Readers of the other logs skip a damaged line. Here, that would change the run without a word.
    Read `all_claims` first: a live run writes each row before its copy.
    """
    lines = complete_lines(run)
    for claim in all_claims:
        for line_number, copy in (claim.copies or {}).items():
            _check_against_copy(run, lines, int(line_number), copy)
    for generation, claim in enumerate(all_claims, start=1):
        if len(lines) < claim.decisions:
            raise InputError(
                f"{run.decisions_file} has lost rows, or the count in "
                f"{claims.path(run, generation)} is damaged; restore it from a backup"
            )

    rows = []
    for number, line in enumerate(lines, start=1):
        try:
            row = json.loads(line)
            _check_fields(row)
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{run.decisions_file}, line {number}: {error!r}") from error
        if not claims.exists(run, row["generation"]):
            raise InputError(
                f"{claims.path(run, row['generation'])} is missing, but wrote line {number} of "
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
    if kind not in _FIELDS_BY_KIND:
        raise TypeError(f"this ftgpt knows no such decision of kind {kind}")
    for name, expected in (_COMMON_FIELDS | _FIELDS_BY_KIND[kind]).items():
        if not isinstance(row[name], expected):
            raise TypeError(f"its {name} must be of type {expected.__name__}")

"""Compares what two runs have computed: the metrics of each step, and the state after the last.

Either may be missing, as a run may be live and a log may be lost. So the result says what was
compared, and claims no more.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from ft import harness
from ft.base.errors import InputError
from ft.checkpoint.format.manifest import Damaged, Manifest
from ft.checkpoint.tiers.storage import Storage
from ft.records.decisions import read_history
from ft.records.jsonl import Row
from ft.records.run_dir import RunDir
from ft.report.run_events import RESTORES, RunEvents

# If one of these differs, so does the training. Any other metric may also differ because it was
# measured in another way: on other held-out sequences, or on rank 0's share of the batch.
_TRAINING_METRICS = (*harness.ALWAYS_COMPARED, "samples")
_NAMES_LISTED = 8


class Verdict(IntEnum):
    """The command's exit status."""

    EQUAL = 0
    NOT_EQUAL = 1
    CANNOT_TELL = 2


class Run:
    """One of the two runs.

    Attributes:
        step: The step that it has reached.
        digest: The digest of its state, if it has finished there.
    """

    def __init__(self, folder: str) -> None:
        self.dir = RunDir(folder)
        self.history = RunEvents.read(self.dir)
        newest = self.history.steps.newest_kept()
        self.step = 0 if newest is None else int(self.history.steps.step[newest])
        self.digest: str | None = None
        self.is_finished = False

        # The events know better if the last rows of the metrics are lost.
        events = self.history.named("start", "stop", "finish", "branch", *RESTORES)
        last = events[-1] if events else {}
        if isinstance(last.get("step"), int) and last["step"] >= self.step:
            self.step = last["step"]
            self.is_finished = last["event"] == "finish"
            self.digest = last.get("digest")

    def checkpoint(self) -> tuple[Storage, Manifest] | None:
        """Return its stored checkpoint of the step that it has reached, if it has a valid one."""
        storage = Storage.last_used_by(self.dir)
        for entry in storage.survey(self.dir, read_history(self.dir), [self.step]):
            if entry.manifest:
                return storage, entry.manifest
        return None


class Difference(NamedTuple):
    step: int
    text: str


@dataclass
class Metrics:
    """What the two logs show, at the steps that both have."""

    steps: int = 0  # how many were compared
    last_step: int = 0
    names: set[str] = field(default_factory=set)
    first_gap: int | None = None  # the first step that could not be compared, before a later one
    training: Difference | None = None  # the first in a training metric; nothing after it is read
    other: Difference | None = None  # the first in any other metric


class States(NamedTuple):
    are_equal: bool | None  # None if they could not be compared
    text: str


@dataclass
class Result:
    verdict: Verdict
    lines: list[str]  # the first is the headline
    first_step: int | None  # that is known to differ
    agree_up_to: int | None  # the last step whose metrics were compared, if none differed


def compare(a: Run, b: Run, ignored_prefixes: tuple[str, ...] = ()) -> Result:
    """Compare two runs. Metrics whose names begin with an ignored prefix are left out."""
    metrics = _compare_metrics(a, b, ignored_prefixes)
    states = _compare_states(a, b, may_read_shards=metrics.training is None)
    verdict, headline, first = _conclude(a, b, metrics, states)
    lines = [headline, "", f"Metrics: {_describe(metrics)}", f"State: {states.text}"]
    if metrics.other and metrics.other is not first:
        lines.append(f"Also, at step {metrics.other.step:,}: {metrics.other.text}.")
    if metrics.training and states.are_equal:
        lines.append("As the states are equal, one of the logs may be damaged.")
    if first:
        return Result(verdict, lines, first_step=first.step, agree_up_to=None)
    return Result(verdict, lines, first_step=None, agree_up_to=metrics.last_step)


def _conclude(
    a: Run, b: Run, metrics: Metrics, states: States
) -> tuple[Verdict, str, Difference | None]:
    counted = [metrics.training] if states.are_equal else [metrics.training, metrics.other]
    if first := min(filter(None, counted), key=lambda found: found.step, default=None):
        has_gap = metrics.first_gap is not None and metrics.first_gap < first.step
        where = "at or before step" if has_gap else "first at step"
        return Verdict.NOT_EQUAL, f"The runs differ, {where} {first.step:,}: {first.text}.", first
    if states.are_equal:
        unfinished = "" if a.is_finished and b.is_finished else ", as far as they have come"
        return Verdict.EQUAL, f"The runs are equal at step {a.step:,}{unfinished}.", None
    if states.are_equal is False:
        return Verdict.NOT_EQUAL, f"The runs differ in their state after step {a.step:,}.", None
    if not metrics.steps:
        return Verdict.CANNOT_TELL, "Cannot tell: the runs have nothing that both recorded.", None
    agree = f"metrics agree up to step {metrics.last_step:,}"
    if a.step != b.step:
        return Verdict.NOT_EQUAL, f"The runs differ in length. Their {agree}.", None
    if metrics.last_step < a.step:
        return Verdict.CANNOT_TELL, f"Cannot tell: the {agree}, and the rest are lost.", None
    return (
        Verdict.EQUAL,
        f"The runs' {agree}, the last that each has made. Their states were not compared.",
        None,
    )


def _compare_metrics(a: Run, b: Run, ignored_prefixes: tuple[str, ...]) -> Metrics:
    found = Metrics()
    is_compared: dict[str, bool] = {"step": False}
    for row_a, row_b in _common_steps(a, b):
        for name in row_a.keys() - is_compared.keys():
            is_ignored = harness.is_measurement(name) or name.startswith(ignored_prefixes)
            is_compared[name] = not is_ignored
        names = [name for name in row_a if is_compared[name] and name in row_b]
        if not names:
            continue
        step = row_a["step"]
        if found.first_gap is None and step > found.last_step + 1:
            found.first_gap = found.last_step + 1
        found.steps += 1
        found.last_step = step
        found.names.update(names)

        shared_a = {name: row_a[name] for name in names}
        shared_b = {name: row_b[name] for name in names}
        if shared_a == shared_b:
            continue
        for name in _differing_metrics(shared_a, shared_b):
            difference = Difference(step, f"{name} is {row_a[name]} in A and {row_b[name]} in B")
            if name in _TRAINING_METRICS:
                found.training = difference
                return found
            found.other = found.other or difference
    return found


def _differing_metrics(row_a: Row, row_b: Row) -> Iterator[str]:
    remaining_a, remaining_b = dict(row_a), dict(row_b)
    while name := harness.differing_metric(remaining_a, remaining_b):
        yield name
        del remaining_a[name], remaining_b[name]


def _common_steps(a: Run, b: Run) -> Iterator[tuple[Row, Row]]:
    """Yield the two rows of each step that both runs have kept. The steps rise in both logs."""
    rows_b = b.history.steps.kept_rows(b.dir)
    row_b = next(rows_b, None)
    for row_a in a.history.steps.kept_rows(a.dir):
        while row_b and row_b["step"] < row_a["step"]:
            row_b = next(rows_b, None)
        if row_b is None:
            return
        if row_b["step"] == row_a["step"]:
            yield row_a, row_b


def _describe(metrics: Metrics) -> str:
    if not metrics.steps:
        return "not compared, because the logs have no step in common."
    names = sorted(metrics.names, key=lambda name: (name not in _TRAINING_METRICS, name))
    listed = ", ".join(names[:_NAMES_LISTED])
    if len(names) > _NAMES_LISTED:
        listed += f" and {len(names) - _NAMES_LISTED:,} more"
    what = f"{listed}, wherever both logged them"
    if metrics.first_gap is None:
        return f"compared every step up to {metrics.last_step:,} ({what})."
    return (
        f"compared {metrics.steps:,} of the steps up to {metrics.last_step:,} ({what}). "
        f"A log lacks the others, of which the first is step {metrics.first_gap:,}."
    )


def _compare_states(a: Run, b: Run, may_read_shards: bool) -> States:
    """Compare the saved tensors. Shards are read only if no digest or checksum gives the answer."""
    if a.step != b.step:
        return States(None, f"not compared, because A is at step {a.step:,} and B at {b.step:,}.")
    if a.digest and b.digest:
        return _by_digest(a.digest, b.digest)
    if not may_read_shards:
        return States(None, "not compared, because the metrics differ already.")
    try:
        return _by_checkpoints(a, b)
    except (Damaged, InputError, OSError) as error:
        return States(None, f"not compared: {error}")


def _by_checkpoints(a: Run, b: Run) -> States:
    saved_a, saved_b = a.checkpoint(), b.checkpoint()
    if saved_a and saved_b and _checksums(saved_a[1]) == _checksums(saved_b[1]):
        return States(True, "the checkpoints' manifests list the same checksums.")
    for label, run, saved in ("A", a, saved_a), ("B", b, saved_b):
        if not run.digest and not saved:
            return States(None, f"not compared, because {label} has not stored step {a.step:,}.")
    digest_a = a.digest or (saved_a and saved_a[0].digest(a.step))
    digest_b = b.digest or (saved_b and saved_b[0].digest(b.step))
    return _by_digest(str(digest_a), str(digest_b))


def _checksums(manifest: Manifest) -> list[str]:
    return [file.xxh3_128 for file in manifest.files]


def _by_digest(a: str, b: str) -> States:
    if a == b:
        return States(True, f"the digest of all saved tensors is {a} in both.")
    return States(False, f"the digest of all saved tensors is {a} in A and {b} in B.")

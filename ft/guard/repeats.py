"""Every restart proves itself: a step that is made again must give the same fingerprint.

A *mismatch* has one of two causes. Either a rank miscalculated, or the restore was incomplete,
because the loop has state that it does not save. A *rehearsal* tells which:

1. Take a snapshot, and make some more steps as a *dry run*, which logs and saves nothing.
2. Call the training function again, restore that snapshot, and make the same steps for real.

After a mismatch, new workers go back to the last clean audit, and rehearse the restore that gave
the mismatch. Both times are audited, so a rank that still miscalculates is named first. If the
rehearsal passes, the run goes on. If it fails, the restore is incomplete, and the run stops.

A new run rehearses once, without the audits. If that fails, it is a mismatch like any other.
"""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

from ft.checkpoint.catalog import STEPS_TO_REPEAT, Proof
from ft.checkpoint.restore import Checkpoint
from ft.guard import causes
from ft.guard.audit import Audit, AuditFailed, open_mismatch
from ft.guard.first_times import Conditions, FirstTimes, Setup, layout_of
from ft.guard.unsaved import UnsavedCopies
from ft.parallel.group import Group
from ft.records import fingerprints
from ft.records.audit_record import AuditRecord
from ft.records.fingerprints import FirstTime
from ft.records.generations import Generation

FIRST_REHEARSAL = 2  # the step of its snapshot. By then, state has changed more than once.


class Rehearsal(NamedTuple):
    """What a dry run leaves for the next call of the training function."""

    snapshot: Checkpoint
    fingerprints: dict[int, str]  # by step. There are none if a stop has cut the dry run short.
    unsaved: set[str]  # this rank's `UnsavedCopies.hashes`, at the snapshot


class CallAgain(Exception):
    """Raised on every rank, to call the training function again after a dry run."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self.rehearsal = rehearsal


def proof_for(generation: Generation, setup: Setup) -> Proof | None:
    """Return how a restart's restore can prove itself, or None if it need not. Rank 0 calls it."""
    run, history = generation.run, generation.history
    record = AuditRecord.read(run)
    if record is None:
        return None
    mismatch = open_mismatch(history, record)
    conditions = Conditions(setup, history)
    last = next(filter(conditions.hold_for, fingerprints.newest_first(run)), None)
    if last is None or last.step == run.progress().halted_step:
        return None
    audited = max(record.trusted_step, record.passed_step or 0)
    if mismatch and mismatch["launch"]:  # the step that has differed would be no new evidence
        return Proof(last.step, audited, must_reach=min(last.step, mismatch["failed"] - 1))
    return Proof(last.step, audited)


def steps_to_rehearse(snapshot: int, through: int, session: range) -> range:
    """Return the steps of a dry run within a session's steps, as near as can be to those wanted.

    Args:
        snapshot: The step whose restore is to be tested. The session must make that step itself.
        through: The dry run is to reach at least this step.
        session: The steps that the session will make.
    """
    if not session or snapshot > session[-1]:
        return range(0)
    if snapshot < session.start:
        snapshot = session.start + 1
    if snapshot >= session[-1]:
        snapshot = max(session[-1] - STEPS_TO_REPEAT, session.start)
    last = min(max(through, snapshot + STEPS_TO_REPEAT), session[-1])
    return range(snapshot + 1, last + 1)


class Repeats:
    """Compares the steps of one session with their first times. All ranks make the same calls.

    Args:
        audit: The session's audit, which keeps the record, and goes back or gives up for us.
        setup: What the ranks compute with.
        generation: Holds the run's history.
        group: The ranks.
        found: The checkpoint that was restored.
        rehearsal: If that is a rehearsal's snapshot, what the dry run gave.
    """

    _copies: UnsavedCopies  # set by `begin`, if it plans a dry run

    def __init__(
        self,
        audit: Audit,
        setup: Setup,
        generation: Generation,
        group: Group,
        found: Checkpoint,
        rehearsal: Rehearsal | None,
    ) -> None:
        self._audit = audit
        self._setup = setup
        self._generation = generation
        self._group = group
        self._restored = found.step
        self._first_times = FirstTimes(setup, generation, group, found) if audit.is_on else None
        self._rehearsal = rehearsal
        self._to_repeat = rehearsal.fingerprints if rehearsal else {}
        self._dry_steps = range(0)
        self._dry_run: Rehearsal | None = None  # set from its snapshot on

    @property
    def is_dry_run(self) -> bool:
        """Whether the present step must leave no trace, as it will be made again."""
        return self._dry_run is not None

    def begin(
        self, steps: range, not_before: int, find_copies: Callable[[], UnsavedCopies]
    ) -> None:
        """Plan a rehearsal within `steps`, if one is due. A new run's waits for `not_before`."""
        mismatch = self._audit.mismatch
        if self._rehearsal:
            is_lost = self._rehearsal.unsaved and self._rehearsal.unsaved - find_copies().hashes()
            if any(self._group.gather(bool(is_lost))):
                self._audit.rehearse_again()
                self._audit.give_up(self._restored, causes.unsaved_copy())
        if self._to_repeat:
            if mismatch:
                self._audit.require(self._to_repeat)
        elif mismatch:
            self._dry_steps = steps_to_rehearse(mismatch["restored"], mismatch["failed"], steps)
            self._audit.require([*steps[:STEPS_TO_REPEAT], *self._dry_steps])
        elif self._audit.is_unrehearsed and steps:
            snapshot = min(max(FIRST_REHEARSAL, not_before), steps[-1] - STEPS_TO_REPEAT)
            self._dry_steps = steps_to_rehearse(snapshot, 0, steps)
        if self._dry_steps:
            self._copies = find_copies()

    def compare(self, step: int, fingerprint: str, depends_on_size: bool) -> None:
        """Before the update: if `step` was made before and gave other bits, go back or stop."""
        if step in self._to_repeat:
            self._compare_with_dry_run(step, fingerprint)
        elif self._first_times:
            first = self._first_times.of(step, depends_on_size)
            if first and first.fingerprint != fingerprint:
                self._differs_from(first, fingerprint)
        if not self.is_dry_run:
            self._audit.record_pass(step)

    def accept(self, step: int, fingerprint: str, is_stopping: bool) -> None:
        """Record a step that is no spike. Raises CallAgain at the end of a dry run."""
        if self._first_times:
            self._first_times.record(step, fingerprint)
        if not self._dry_run:
            return
        self._dry_run.fingerprints[step] = fingerprint
        if step == self._dry_steps[-1]:
            self._audit.note_dry_run()
            raise CallAgain(self._dry_run)
        if is_stopping:
            raise CallAgain(self._dry_run._replace(fingerprints={}))

    def after_update(self, step: int, take_snapshot: Callable[[int], Checkpoint]) -> None:
        """Begin the dry run, if the next step is its first."""
        if self._dry_steps and step + 1 == self._dry_steps.start:
            self._dry_run = Rehearsal(take_snapshot(step), {}, self._copies.hashes())

    def _compare_with_dry_run(self, step: int, again: str) -> None:
        first = self._to_repeat[step]
        if first == again:
            if step == max(self._to_repeat):
                self._pass_rehearsal(step)
        elif self._audit.mismatch:
            self._stop(step)
        else:  # the run is new, and no audit has looked at these steps
            self._go_back(step, first, again, self._setup.launch, wanted=0)

    def _pass_rehearsal(self, last: int) -> None:
        mismatch = self._audit.mismatch
        self._log("rehearsal", step=self._restored, last=last)
        if not mismatch:
            return
        decisions = self._generation.history.decisions
        since = decisions[decisions.index(mismatch) :]
        if not any(row["kind"] == "audit" for row in since):  # or an audit has found the cause
            self._log("corruption", step=mismatch["failed"], alike=bool(mismatch["launch"]))
        self._audit.clear_mismatch()

    def _differs_from(self, first: FirstTime, again: str) -> NoReturn:
        mismatch = self._audit.mismatch
        launch = first.launch if first.layout == layout_of(self._group) else None
        if mismatch and first.step <= mismatch["sound_until"]:
            # State that was set once, before the restored step, is lost in both times of a
            # rehearsal alike. It shows here, where an audited step differs just after a restore.
            follows_restore = self._restored > 0 and first.step <= self._restored + STEPS_TO_REPEAT
            if follows_restore and launch and launch == mismatch["launch"]:
                self._stop(first.step)
            launch = None  # so the first time no longer holds, and cannot differ for ever
        if launch != self._setup.launch:
            launch = None
        self._go_back(first.step, first.fingerprint, again, launch, self._audit.trusted_step or 0)

    def _go_back(
        self, step: int, first: str, again: str, launch: str | None, wanted: int
    ) -> NoReturn:
        self._log("mismatch", step=step, restored=self._restored, first=first, again=again)
        self._audit.go_back(
            wanted,
            kind="mismatch",
            failed=step,
            restored=self._restored,
            launch=launch,
            sound_until=self._audit.furthest_trusted if launch and wanted else wanted,
        )
        raise AuditFailed  # these workers' global variables may hold what is to be undone

    def _stop(self, step: int) -> NoReturn:
        mismatch = self._audit.mismatch
        assert mismatch
        problem = causes.incomplete_restore(self._restored, step, not self._audit.trusted_step)
        self._audit.give_up(step, problem, sound_until=mismatch["sound_until"])

    def _log(self, event: str, **fields: object) -> None:
        if self._group.rank == 0:
            self._generation.run.log_event(event, **fields)

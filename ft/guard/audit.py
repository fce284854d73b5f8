"""The audit: catching a rank that miscalculates, even if the loss shows nothing.

Every `audit.every` steps, and at the last step before a stop or the end, two things are checked
before the update:

- Each micro-batch gets the same gradient on a second rank. That is in `recompute.py`.
- The sharded state, which is the weights and the moments, has not changed since the last update.
  Under HSDP it is also the same in every replica. That is in `state_watch.py`.

If both hold, the checkpoints of all earlier steps count as *trusted*. If not, a decision
invalidates every later checkpoint, and new workers go on from a trusted one. A fault that every
rank shows is the loop's own, and stops the run.

An audit does not catch a fault that comes and goes between two audits. Nor does it catch one in the
sum of the gradients, which is computed only once, or in the update, unless there are replicas.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any, NoReturn

from torch import Tensor

from ft.base.errors import Fatal, InputError
from ft.base.faults import FaultHook
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.format.state import Parts
from ft.checkpoint.rollback_target import rollback_target
from ft.guard import causes
from ft.guard.config import AuditConfig
from ft.guard.recompute import Mismatch, Recomputation, list_ranks
from ft.guard.state_watch import StateWatch, differing_replicas
from ft.parallel.gradients import Gradients
from ft.parallel.group import Group
from ft.records import fingerprints, jsonl
from ft.records.audit_record import AuditRecord
from ft.records.generations import Generation
from ft.records.history import Decision, History
from ft.watchdog import heartbeat

# The limits on how many audits may fail at one place, before the audit gives up.
_FEWEST_TRIES = 3
_MOST_TRIES = 10
_RETRY_S = 0.25
_TO_GO_ON = "To go on without these checks, set audit.every=0"


class AuditFailed(Exception):
    """Raised on every rank, once the decision to go back is recorded. `Session` catches it."""


def open_mismatch(history: History, record: AuditRecord) -> Decision | None:
    """Return the last `mismatch` decision, unless a rehearsal has passed since."""
    mismatches = history.of_kind("mismatch")
    return mismatches[-1] if len(mismatches) > record.cleared_mismatches else None


class Audit:
    """Audits the steps of one session. Every rank must make the same calls.

    Args:
        config: How often to audit.
        checkpoints: Where the checkpoints are that a failed audit goes back to.
        max_node_failures: How often a node may fail before a spare replaces it.
        patience_s: How long to wait for a run folder that cannot be written.
        discard_after: Deletes the checkpoints after a step, in every tier.
        parts: The training state.
        gradients: What computes the gradients.
        generation: Holds the run's history.
        group: The ranks.
        stacks: Each rank's software and processor. Ranks with equal ones give the same bits.
        faults: The fault injector.
        restored: The step that was restored, or 0.

    Attributes:
        is_on: Whether the run is checked at all.
        furthest_trusted: The highest that `trusted_step` has been, even just before the restore.
    """

    def __init__(
        self,
        config: AuditConfig,
        checkpoints: CheckpointConfig,
        max_node_failures: int,
        patience_s: float,
        discard_after: Callable[[int], None],
        parts: Parts,
        gradients: Gradients,
        generation: Generation,
        group: Group,
        stacks: list[str],
        faults: FaultHook,
        restored: int,
    ) -> None:
        self._config = config
        self._checkpoints = checkpoints
        self._patience_s = patience_s
        self._discard_after = discard_after
        self._state = StateWatch(parts)
        self._gradients = gradients
        self._stacks = stacks
        self._generation = generation
        self._group = group
        # Try often enough that a spare can replace a node that keeps failing.
        tries = max_node_failures + 1
        self._max_failures = min(max(tries, _FEWEST_TRIES), _MOST_TRIES)
        self._run = generation.run
        self._faults = faults
        self._last_step = 0
        self._required: set[int] = set()  # the steps to audit, besides the regular ones
        self._passed_step = 0  # the last that has passed in this session
        self._recomputation: Recomputation | None = None  # set during an audited step
        self._unsharded_hash = ""  # from just before an audited step's passes

        has_given_up = any(row["gave_up"] for row in self._failures())
        self.is_on = config.every > 0 and (config.strict or not has_given_up)
        # A triage compares every step with its first run anyway, and allows no other decision.
        self._is_active = self.is_on and not generation.history.open_triage()
        record, self.furthest_trusted = group.lead(lambda: self._resume_record(restored))
        self._record = AuditRecord(**record) if record else None
        if config.every > 0 and not self.is_on and group.rank == 0:
            self._run.warn(
                "this run could not pass its audits, so they are off, and its bits may not "
                "repeat. To try them again, set audit.strict=true"
            )

    @property
    def trusted_step(self) -> int | None:
        """The checkpoints up to this step are trusted, and retention must keep one of them.

        It is None if the run is not audited.
        """
        return self._record.trusted_step if self._record else None

    @property
    def mismatch(self) -> Decision | None:
        """The `mismatch` decision that awaits its rehearsal. No step becomes trusted until then."""
        if not self._is_active or not self._record:
            return None
        return open_mismatch(self._generation.history, self._record)

    @property
    def is_unrehearsed(self) -> bool:
        return self._is_active and self._record is not None and self._record.is_unrehearsed

    def note_dry_run(self) -> None:
        """Record that a new run has made its dry run. A restart from here on tests the restore."""
        self._update_record(is_unrehearsed=False)

    def rehearse_again(self) -> None:
        self._update_record(is_unrehearsed=True)

    def clear_mismatch(self) -> None:
        self._update_record(cleared_mismatches=len(self._generation.history.of_kind("mismatch")))

    # In the loop

    def require(self, steps: Iterable[int]) -> None:
        """Audit these steps too."""
        self._required.update(steps)

    def delays_stop(self, step: int) -> bool:
        """Return whether a stop must wait for the next step, which is then audited."""
        if not self._is_active or self._passed_step == step:
            return False
        self.require([step + 1])
        return True

    def begin(self, restored: int, last_step: int) -> None:
        """Call this before the first step.

        Raises AuditFailed if the last workers found a mismatch, and died before they could go back.
        """
        self._last_step = last_step
        record = self._record
        if record and self._awaits_decision(record):
            assert record.failed_step
            cause = f"the audit of step {record.failed_step} failed"
            self._decide_after_failure(record.failed_step, record.culprit, cause)
        self.watch_state(restored)

    def micro_batches(self, step: int, count: int) -> Iterator[int]:
        """Yield the numbers of the micro-batches that this rank must compute in `step`."""
        if not self._is_due(step):
            return self._gradients.micro_batches(count)
        if not self._config.strict:
            self._count_attempt(step)
        self._unsharded_hash = self._state.hash_unsharded()
        self._recomputation = Recomputation(self._gradients, self._group, self._stacks)
        return self._recomputation.micro_batches(count)

    def backward(self, loss: Tensor, tokens: float | Tensor | None) -> None:
        """Run a micro-batch's backward pass. On an audited step, hash its gradient too."""
        if self._recomputation is None:
            self._gradients.add(loss, tokens)
            return
        with self._recomputation.hashing(loss):
            self._gradients.add(loss, tokens)

    def check_step(self, step: int) -> None:
        """Before the update: if `step` is audited and fails, go back or give up."""
        if self._recomputation is None:
            return
        mismatch = self._recomputation.mismatch
        self._recomputation = None
        self._check_state(step)
        if any(self._group.gather(self._unsharded_hash != self._state.hash_unsharded())):
            self.give_up(step, causes.body_changes_state())
        if mismatch:
            self._fail(step, mismatch)
        self._passed_step = step
        if not self._config.strict:
            self._update_record(unfinished=0)

    def record_pass(self, step: int) -> None:
        """If `step` has passed an audit, trust the steps before it. Its update is not checked."""
        if self._passed_step != step or self.mismatch:
            return
        assert self._record
        self._record = replace(self._record, trusted_step=step - 1, passed_step=step)
        self.furthest_trusted = max(self.furthest_trusted, step - 1)
        if self._group.rank == 0:
            self._save(self._record)
            self._run.log_event("audit", step=step)
            fingerprints.trim(self._run)

    def explain(self, error: Exception) -> None:
        """Raise InputError if the loop has raised `error` because its body ran more than once."""
        is_used_up = isinstance(error, LookupError | StopIteration)
        is_second_time = self._recomputation and self._recomputation.is_past_first_pass
        if is_used_up and is_second_time and self._config.strict:
            problem = causes.body_fails_twice(f"the loop has raised {error!r} in an audit")
            raise InputError(f"{problem}. {_TO_GO_ON}") from error

    def check_end(self, step: int) -> None:
        """After the loop: raise AuditFailed if the state has changed since the last update."""
        if self._state.has_begun:
            self._check_state(step + 1)
        if self._is_active and step == self._last_step and self._group.rank == 0:
            assert self.trusted_step is not None
            if self.trusted_step < step - 1:
                self._run.warn(
                    f"the run's end was moved back to step {step}, so the steps after "
                    f"{self.trusted_step} have had no audit. `ftgpt replay` can check them"
                )

    # The state

    def watch_state(self, step: int) -> None:
        """Hash the state after `step`, if an audit is about to check that it has not changed."""
        if self._is_due(step + 1) or (self._is_active and step == self._last_step):
            self._state.begin()

    def watching_state(self) -> contextlib.AbstractContextManager[None]:
        """If the state changes during this block, the next audit fails."""
        return self._state.watching() if self._is_active else contextlib.nullcontext()

    def _check_state(self, next_step: int) -> None:
        step = min(next_step, self._last_step)
        reports, hashes = zip(*self._group.gather(self._state.end()), strict=True)
        ranks = [rank for rank in range(self._group.size) if reports[rank]]
        if ranks:
            where = list_ranks(ranks)
            cause = f"the weights or other sharded state changed outside an update, on {where}"
            culprit = ranks[0] if len(ranks) == 1 and self._group.size > 1 else None
            loops_fault = causes.state_changes_between_steps() if all(reports) else None
            self._fail(step, Mismatch(cause, culprit, loops_fault))
        if ranks := differing_replicas(hashes, self._group.shards):
            cause = f"the replicas' weights or other sharded state differ, on {list_ranks(ranks)}"
            self._fail(step, Mismatch(cause, ranks[0] if len(ranks) == 1 else None))

    def _is_due(self, step: int) -> bool:
        if not self._is_active:
            return False
        return step % self._config.every == 0 or step == self._last_step or step in self._required

    # After a failure

    def go_back(self, wanted: int, **decision: Any) -> None:
        """Record a decision that invalidates the checkpoints after step `wanted`, as corrupt."""
        heartbeat.enter("restore")
        back_to = rollback_target(self._checkpoints, self._generation, self._group, wanted)
        self._generation.decide(self._group, step=back_to + 1, corrupt=True, **decision)

    def give_up(
        self, step: int, problem: str, error: type[Fatal] = InputError, **fields: Any
    ) -> NoReturn:
        """Go back, and end the run with `problem`. If it is not strict, it goes on unchecked."""
        assert self.trusted_step is not None
        fields = {"culprit": None, **fields}
        self.go_back(self.trusted_step, kind="audit", failed=step, gave_up=True, **fields)
        if self._config.strict:
            raise error(f"{problem}. {_TO_GO_ON}")
        self._group.lead(lambda: self._run.warn(problem))
        raise AuditFailed

    def _fail(self, step: int, mismatch: Mismatch) -> NoReturn:
        """Record what the audit has found, and then decide what to do."""
        assert self._record
        group = self._group
        # A single rank may also be a faulty one, so it takes other evidence to blame the loop.
        if mismatch.loops_fault and (group.size > 1 or self.mismatch or self._failed_before(step)):
            self.give_up(step, mismatch.loops_fault)
        node_names = group.gather(group.node)
        named: jsonl.Row = {}
        culprit = None
        if mismatch.culprit is not None:
            named = {"rank": mismatch.culprit, "node": node_names[mismatch.culprit]}
            # Ranks are numbered anew at each restart, but a process keeps its place on its node.
            local_rank = mismatch.culprit - group.nodes.index(group.nodes[mismatch.culprit])
            culprit = f"local rank {local_rank} on {named['node']}"
        heartbeat.current.miscalculated = mismatch.culprit == group.rank
        record = replace(
            self._record,
            failed_step=step,
            culprit=culprit,
            earlier_failures=len(self._failures()),
            unfinished=0,
        )
        if not group.lead(lambda: self._try_to_save(record)):
            # These workers may die before the folder is back, and the finding with them.
            self._discard_after(record.trusted_step)
            self._save_patiently(record)
        group.lead(
            lambda: self._run.log_event("corruption", step=step, cause=mismatch.cause, **named)
        )
        self._faults.reach("audit", step)
        self._decide_after_failure(step, culprit, mismatch.cause)

    def _decide_after_failure(self, step: int, culprit: str | None, cause: str) -> NoReturn:
        """Go back, so that new workers try again, or give up if that has not helped."""
        assert self.trusted_step is not None
        culprits = [row["culprit"] for row in self._recent_failures()] + [culprit]
        if not culprit and self._failed_before(step):
            self.give_up(step, causes.no_rank_stands_out(step, cause))
        if len(culprits) >= self._max_failures:
            self.give_up(step, causes.audits_keep_failing(culprits, cause), Fatal, culprit=culprit)
        self.go_back(self.trusted_step, kind="audit", failed=step, culprit=culprit, gave_up=False)
        raise AuditFailed

    def _failed_before(self, step: int) -> bool:
        """Whether earlier workers have failed the audit of this step too, with no culprit."""
        return any(row["failed"] == step and not row["culprit"] for row in self._recent_failures())

    def _count_attempt(self, step: int) -> None:
        """Record that an audit begins, or give up if the last ones never ended.

        A loop may crash or hang when its body runs twice. A run that is not strict must go on.
        """
        record = self._record
        assert record
        if record.unfinished < _FEWEST_TRIES:
            record.unfinished += 1
            self._save_patiently(record)
            return
        how = f"{record.unfinished} audits in a row have ended in a failure"
        self.give_up(step, causes.body_fails_twice(how))

    def _awaits_decision(self, record: AuditRecord) -> bool:
        """Whether the record has a failed audit that no decision has followed."""
        return record.failed_step is not None and record.earlier_failures == len(self._failures())

    def _failures(self) -> list[jsonl.Row]:
        return self._generation.history.of_kind("audit")

    def _recent_failures(self) -> list[jsonl.Row]:
        """The audits that failed after the trusted step. Giving up starts the count again."""
        assert self.trusted_step is not None
        recent: list[jsonl.Row] = []
        for row in self._failures():
            if row["gave_up"]:
                recent = []
            elif row["failed"] > self.trusted_step:
                recent.append(row)
        return recent

    def _resume_record(self, restored: int) -> tuple[dict[str, Any] | None, int]:
        """On rank 0, return the record's fields from `restored` on, and the trusted step so far."""
        if not self.is_on:
            self._run.fingerprints_file.unlink(missing_ok=True)
            if not AuditRecord.exists(self._run):
                return None, 0
        # With no record, audits begin here, and can say nothing about the steps before.
        record = AuditRecord.load(self._run) or AuditRecord(
            trusted_step=restored,
            passed_step=0,
            is_unrehearsed=not self._run.has_begun(),
            cleared_mismatches=len(self._generation.history.of_kind("mismatch")),
        )
        if not self.is_on and not self._awaits_decision(record):  # a known corruption is undone
            AuditRecord.delete(self._run)
            return None, 0
        trusted_before = record.trusted_step
        # Any steps after `restored` will be computed again, so they must be audited again.
        record.trusted_step = min(trusted_before, restored)
        if restored <= trusted_before:
            record.passed_step = 0
        record.is_unrehearsed &= self._config.rehearse
        self._save(record)
        return asdict(record), trusted_before

    def _update_record(self, **fields: Any) -> None:
        """Change fields on which no bit depends, so that a failed write does no harm."""
        assert self._record
        self._record = replace(self._record, **fields)
        if self._group.rank == 0:
            self._try_to_save(self._record)

    def _save(self, record: AuditRecord) -> None:
        self._generation.check()
        record.save(self._run)

    def _try_to_save(self, record: AuditRecord) -> bool:
        try:
            self._save(record)
        except OSError:
            return False
        return True

    def _save_patiently(self, record: AuditRecord) -> None:
        """Wait for the run folder here. After a restart, a faulty rank may never show its fault."""
        deadline = time.monotonic() + self._patience_s

        def is_done() -> bool:
            if time.monotonic() < deadline:
                return self._try_to_save(record)
            self._save(record)
            return True

        while not self._group.lead(is_done):
            heartbeat.tick()
            time.sleep(_RETRY_S)

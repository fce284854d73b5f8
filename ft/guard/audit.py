"""The audit: catching a rank that miscalculates, even if the loss shows nothing.

Every `audit.every` steps, and at the last step, two things are checked before the update:

- Each micro-batch gets the same gradient on a second rank. That is in `recompute.py`.
- The sharded state, which is the weights and the moments, has not changed since the last update.

If both hold, the checkpoints of all earlier steps count as *trusted*. If not, a decision
invalidates every later checkpoint, and new workers go on from a trusted one.

An audit does not catch a fault that comes and goes between two audits. Nor does it catch one in the
sum of the gradients or in the update, because those are computed only once.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, NoReturn

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Module

from ft.base.checksums import checksum
from ft.base.errors import Fatal
from ft.base.faults import FaultHook
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.format.state import Parts, State
from ft.checkpoint.rollback_target import rollback_target
from ft.guard.audit_record import AuditRecord
from ft.guard.config import AuditConfig
from ft.guard.recompute import Mismatch, Recomputation, list_ranks
from ft.parallel.gradients import Gradients
from ft.parallel.group import Group
from ft.parallel.sharding import local_rows
from ft.parallel.tensor_hash import TensorHash
from ft.records import jsonl
from ft.records.generations import Generation
from ft.watchdog import heartbeat

# The limits on how many audits may fail at one place, before the audit gives up.
_FEWEST_TRIES = 3
_MOST_TRIES = 10
_RETRY_S = 0.25


class AuditFailed(Exception):
    """Raised on every rank, once the decision to go back is recorded. `Session` catches it."""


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
        self._parts = parts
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
        self._recomputation: Recomputation | None = None  # set during an audited step
        self._state_hash: str | None = None  # set while the state must not change
        self._state_has_changed = False
        self._unsharded_hash = ""  # from just before an audited step's passes

        has_given_up = any(row["gave_up"] for row in self._failures())
        is_on = config.every > 0 and (config.strict or not has_given_up)
        # A triage compares every step with its first run anyway, and allows no other decision.
        self._is_active = is_on and not generation.history.open_triage()
        record = group.lead(lambda: self._resume_record(is_on, restored))
        self._record = AuditRecord(**record) if record else None
        if config.every > 0 and not is_on and group.rank == 0:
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

    # In the loop

    def begin(self, restored: int, last_step: int) -> None:
        """Call this before the first step.

        Raises AuditFailed if the last workers found a mismatch, and died before they could go back.
        """
        self._last_step = last_step
        record = self._record
        if record and self._awaits_decision(record):
            assert record.failed_step
            cause = f"the audit of step {record.failed_step} failed"
            self._decide_to_go_back(record.failed_step, record.culprit, cause)
        self.watch_state(restored)

    def micro_batches(self, step: int, count: int) -> Iterator[int]:
        """Yield the numbers of the micro-batches that this rank must compute in `step`."""
        if not self._is_due(step):
            return self._gradients.micro_batches(count)
        if not self._config.strict:
            self._count_attempt(step)
        self._unsharded_hash = self._hash_unsharded_state()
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
        """Before the update: if `step` is audited, raise AuditFailed or record that it passed."""
        if self._recomputation is None:
            return
        mismatch = self._recomputation.mismatch
        self._recomputation = None
        self._check_state(step)
        if any(self._group.gather(self._unsharded_hash != self._hash_unsharded_state())):
            mismatch = Mismatch("the loop over micro-batches changed the saved state", None)
        if mismatch:
            self._go_back(step, mismatch)
        self._record = AuditRecord(step - 1)  # this step's own update is not checked yet
        if self._group.rank == 0:
            self._save(self._record)
            self._run.log_event("audit", step=step)

    def check_end(self, step: int) -> None:
        """After the loop: raise AuditFailed if the state has changed since the last update."""
        if self._state_hash is not None:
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
            self._state_hash = self._hash_state()

    @contextlib.contextmanager
    def watching_state(self) -> Iterator[None]:
        """If the state changes during this block, the next audit fails."""
        before = self._hash_state() if self._is_active else None
        yield
        if before is not None and before != self._hash_state():
            self._state_has_changed = True

    def _check_state(self, next_step: int) -> None:
        has_changed = self._state_has_changed or self._state_hash != self._hash_state()
        self._state_hash = None
        reports = self._group.gather(has_changed)
        ranks = [rank for rank in range(self._group.size) if reports[rank]]
        if ranks:
            where = list_ranks(ranks)
            cause = f"the weights or other sharded state changed outside an update, on {where}"
            # A change on every rank, or on the only one, may be the loop's own doing.
            stands_out = len(ranks) == 1 and self._group.size > 1
            step = min(next_step, self._last_step)
            self._go_back(step, Mismatch(cause, ranks[0] if stands_out else None))

    def _hash_state(self) -> str:
        tensors = State(self._parts).tensors.values()
        return TensorHash(local_rows(t) for t in tensors if isinstance(t, DTensor)).hexdigest()

    def _hash_unsharded_state(self) -> str:
        """Hash such state as a loop's own counters, which the extra passes must not change."""
        # A model's buffers are left out. `Gradients.repeat` puts them back.
        state = State({k: part for k, part in self._parts.items() if not isinstance(part, Module)})
        tensors = [t.cpu() for t in state.tensors.values() if not isinstance(t, DTensor)]
        return checksum([state.frozen_values(), TensorHash(tensors).hexdigest()])

    def _is_due(self, step: int) -> bool:
        return self._is_active and (step % self._config.every == 0 or step == self._last_step)

    # After a mismatch

    def _go_back(self, step: int, mismatch: Mismatch) -> NoReturn:
        """Record what the audit has found, and then decide to go back."""
        assert self.trusted_step is not None
        group = self._group
        node_names = group.gather(group.node)
        named: jsonl.Row = {}
        culprit = None
        if mismatch.culprit is not None:
            named = {"rank": mismatch.culprit, "node": node_names[mismatch.culprit]}
            # Ranks are numbered anew at each restart, but a process keeps its place on its node.
            local_rank = mismatch.culprit - group.nodes.index(group.nodes[mismatch.culprit])
            culprit = f"local rank {local_rank} on {named['node']}"
        heartbeat.current.miscalculated = mismatch.culprit == group.rank
        record = AuditRecord(self.trusted_step, step, culprit, len(self._failures()))
        if not group.lead(lambda: self._try_to_save(record)):
            # These workers may die before the folder is back, and the finding with them.
            self._discard_after(self.trusted_step)
            self._save_patiently(record)
        group.lead(
            lambda: self._run.log_event("corruption", step=step, cause=mismatch.cause, **named)
        )
        self._faults.reach("audit", step)
        self._decide_to_go_back(step, culprit, mismatch.cause)

    def _decide_to_go_back(self, step: int, culprit: str | None, cause: str) -> NoReturn:
        """Invalidate the checkpoints that are not trusted, and end this session or the run."""
        assert self.trusted_step is not None
        heartbeat.enter("restore")
        group = self._group
        culprits = [row["culprit"] for row in self._recent_failures()] + [culprit]
        gives_up = len(culprits) >= self._max_failures
        back_to = rollback_target(self._checkpoints, self._generation, group, self.trusted_step)
        self._generation.decide(
            group,
            kind="audit",
            step=back_to + 1,
            failed=step,
            culprit=culprit,
            gave_up=gives_up,
            corrupt=True,
        )
        if gives_up:
            problem = _describe_failures(culprits, cause)
            if self._config.strict:
                raise Fatal(f"{problem}. To go on without audits, set audit.every=0")
            group.lead(lambda: self._run.warn(problem))
        raise AuditFailed

    def _count_attempt(self, step: int) -> None:
        """Record that an audit begins, or give up if the last ones never ended.

        A loop may crash or hang when its body runs twice, and that must not end its run.
        """
        record = self._record
        assert record
        if record.unfinished < _FEWEST_TRIES:
            record.unfinished += 1
            self._save_patiently(record)
            return
        self._generation.decide(
            self._group, kind="audit", step=step, failed=step, culprit=None, gave_up=True
        )
        problem = (
            f"{record.unfinished} audits in a row have ended in a failure. An audit runs the body "
            "of the loop over step.micro_batches twice, so that body must have no side effects"
        )
        self._group.lead(lambda: self._run.warn(problem))
        raise AuditFailed

    def _awaits_decision(self, record: AuditRecord) -> bool:
        """Whether the record has a failed audit that no decision has followed."""
        return record.failed_step is not None and record.earlier_failures == len(self._failures())

    def _failures(self) -> list[jsonl.Row]:
        return [row for row in self._generation.history.decisions if row["kind"] == "audit"]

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

    def _resume_record(self, is_on: bool, restored: int) -> dict[str, Any] | None:
        """On rank 0, return the `AuditRecord`'s fields for a session that starts at `restored`."""
        if not is_on and not AuditRecord.exists(self._run):
            return None
        # With no record, audits begin here, and can say nothing about the steps before.
        record = AuditRecord.load(self._run) or AuditRecord(restored)
        if not is_on and not self._awaits_decision(record):  # a known corruption is always undone
            AuditRecord.delete(self._run)
            return None
        # Any steps after `restored` will be computed again, so they must be audited again.
        record.trusted_step = min(record.trusted_step, restored)
        self._save(record)
        return asdict(record)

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


def _describe_failures(culprits: Sequence[str | None], cause: str) -> str:
    summary = f"{len(culprits)} audits have failed, in spite of restarts. The last time, {cause}"
    if len(set(culprits)) == 1 and culprits[0]:
        return f"{summary}. The culprit was always {culprits[0]}: resume without that machine"
    return (
        f"{summary}. The cause is undecided: a machine is failing, the model is not deterministic, "
        "or the loop has side effects. If it happens on other machines too, the code is the cause"
    )

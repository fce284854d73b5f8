"""Recovering from a loss spike.

A spike comes either from the data or from a hardware error. Training is deterministic, so we can
tell which: run the same steps again, and see whether they give the same bits. That is the *triage*.
The guard writes each stage to the decision log:

    triage    The loss has spiked. Go back, and run the steps again, up to the spike.
    discard   The spike did not repeat, so the hardware made an error. Go on, and skip nothing.
    skip      The spike repeated exactly, so this data upsets this model. Go on without that data.

The steps before the spike are compared as any repeated step is, in `repeats.py`.

The guard never loads a checkpoint itself. A decision for an earlier step makes every later
checkpoint invalid, in every tier. So after each decision the training loop just restores, as it
would after a failure, and the newest valid checkpoint is from before the spike.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from ft.base.cursor import Cursor
from ft.base.errors import Fatal
from ft.base.faults import FaultHook
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.rollback_target import rollback_target
from ft.guard.config import SpikeConfig
from ft.guard.detector import HISTORY, Detector
from ft.guard.record import SpikeRecord, worst_first
from ft.parallel.group import Group
from ft.records import jsonl
from ft.records.fingerprints import fingerprint
from ft.records.generations import Generation
from ft.records.history import History
from ft.watchdog import heartbeat

REPORTED_MICRO_BATCHES = 3
_SAME_PLACE_STEPS = 2  # spikes from hardware errors count as one place if they are this close

Losses = Sequence[float | None]  # of a step's micro-batches; None for one that counts no token


def recent_rollbacks(decisions: History, step: int) -> list[jsonl.Row]:
    """Return the earlier attempts to get past a spike at `step`: `skip` decisions, newest first.

    Two spikes are at the same place if the later one came within `HISTORY` steps of the other.
    """
    rollbacks: list[jsonl.Row] = []
    for row in reversed(decisions.in_force()):
        if row["kind"] == "settings":
            break  # the user has changed something, so the count starts again
        if row["kind"] == "skip" and "spike" in row:  # a skip that the user listed has no spike
            if step > row["spike"] + HISTORY:
                break
            rollbacks.append(row)
            step = row["spike"]
    return rollbacks


class Guard:
    """Checks each step for a spike, and runs the triage after one.

    Every rank creates a new one after each restore. All see the same losses, so all decide alike.

    Args:
        config: What counts as a spike, and how much to skip.
        stream: The training data.
        generation: Holds the decision log, which says whether a triage is in progress.
        group: The ranks.
        faults: The fault injector.
        restored: The step that was restored, or 0.
        setup: Returns a text that changes with anything that may rightly change a step's bits.
        checkpoints: Where the checkpoints are. A rollback verifies its target first.
        trusted_step: Returns the last audited step, or None. A hardware error undoes all after it.

    Attributes:
        detector: The spike detector. Save it in the checkpoints, as one of the parts.
    """

    def __init__(
        self,
        config: SpikeConfig,
        stream: Cursor,
        generation: Generation,
        group: Group,
        faults: FaultHook,
        restored: int,
        setup: Callable[[], str],
        checkpoints: CheckpointConfig,
        trusted_step: Callable[[], int | None],
    ) -> None:
        self.detector = Detector(config)
        self._config = config
        self._stream = stream
        self._generation = generation
        self._group = group
        self._faults = faults
        self._restored = restored
        self._setup = setup
        self._checkpoints = checkpoints
        self._trusted_step = trusted_step
        self._decisions = generation.history
        self._run = generation.run

        # These two are None, unless the coming steps are a triage.
        self._triage = self._decisions.open_triage()
        self._record: SpikeRecord | None = None
        # Rank 0 reads the file for all, so that all ranks compare with the same record.
        if self._triage and (fields := group.lead(self._load_record)):
            self._record = SpikeRecord(**fields)

    def saving(self, config: CheckpointConfig) -> CheckpointConfig:
        """Return `config`, changed so that storage always keeps a checkpoint to roll back to."""
        if self._triage:
            # Save nothing to storage, or retention could delete the checkpoint that we came from.
            config = replace(config, every=0, milestone_every=0)
        rewind = self._config.rewind if self._config.enabled else 0
        return replace(config, rewind=max(config.rewind, rewind))

    def rejects(self, step: int, losses: Losses, loss: float, norm: float, size: int) -> bool:
        """Check a step before its update. Every rank must call this, with the same values.

        Args:
            step: The step.
            losses: The loss of each of its micro-batches, on all ranks.
            loss: Their mean.
            norm: The global gradient norm.
            size: The number of samples in a micro-batch.

        Returns:
            True if the loop must leave out this update, and restore from a checkpoint.
        """
        # A step that counts no token has a loss of 0, which would make the next ones look high.
        is_wholly_masked = all(each is None for each in losses)
        reason = None if is_wholly_masked else self.detector.observe(loss, norm)
        if self._record:
            return self._compare(self._record, step, fingerprint(loss, norm))
        if self._triage:
            # The spike's record is lost, so end the triage. A real spike will come again.
            self._end_triage("discard", self._triage["step"])
            return True
        if self._config.enabled and reason:
            # Verifying the checkpoint to go back to may take longer than a step's timeout allows.
            heartbeat.enter("restore")
            self._begin_triage(step, reason, losses, loss, norm, size)
            return True
        if not math.isfinite(loss + norm):
            raise FloatingPointError(
                f"step {step} has loss {loss:.3g} and gradient norm {norm:.3g}"
            )
        return False

    # At the spike

    def _begin_triage(
        self, step: int, reason: str, losses: Losses, loss: float, norm: float, size: int
    ) -> None:
        """Write the spike's record, and then the `triage` decision."""
        back_to = self._step_to_go_back_to(step)
        number = 1 + len(self._decisions.of_kind("triage"))

        def write_record() -> None:
            batch = len(losses) * size
            SpikeRecord(
                step=step,
                reason=reason,
                steps={str(step): (fingerprint(loss, norm), time.time(), self._group.size)},
                start=self._estimate_start(step - 1 - back_to, batch),
                end=self._stream.after(self._stream.position, batch),
                batch=batch,
                worst=self._worst_micro_batches(losses, size),
                setup=self._setup(),
            ).save(self._run, number)
            self._run.log_event("spike", step=step, loss=loss, grad_norm=norm, reason=reason)

        # The record must be on disk before the decision that refers to it.
        self._group.lead(write_record)
        self._generation.decide(
            self._group, kind="triage", step=back_to + 1, spike=step, number=number
        )

    def _step_to_go_back_to(self, spike_step: int) -> int:
        """Return the last step whose update is kept if the data is to blame."""
        back_to = max(spike_step - self._config.rewind, 0)
        rollbacks = recent_rollbacks(self._decisions, spike_step)
        if rollbacks and spike_step >= rollbacks[0]["step"]:
            # Go no further back than the last rollback did. The state was good there, and older
            # checkpoints may have been deleted.
            back_to = max(back_to, rollbacks[0]["step"] - 1)
        return rollback_target(self._checkpoints, self._generation, self._group, back_to)

    def _estimate_start(self, steps_back: int, batch: int) -> int:
        """Return the stream's position `steps_back` steps ago, if they all had this batch size."""
        return self._stream.after(0, max(self._stream.taken - steps_back * batch, 0))

    def _worst_micro_batches(self, losses: Losses, size: int) -> list[tuple[int, int, str]]:
        """Return the position, size and loss of the current step's worst micro-batches."""
        worst = []
        for index in worst_first(losses)[:REPORTED_MICRO_BATCHES]:
            position = self._stream.after(self._stream.position, index * size)
            worst.append((position, size, f"{losses[index]:.4g}"))
        return worst

    # During the triage

    def _load_record(self) -> dict[str, Any] | None:
        """Return the spike record's fields, or None if it is lost."""
        assert self._triage
        record = SpikeRecord.load(self._run, self._triage["number"])
        return asdict(record) if record else None

    def _compare(self, record: SpikeRecord, step: int, again: str) -> bool:
        """At the spike's step, decide on its cause. Returns whether to restore."""
        assert self._triage
        self._faults.reach("triage", step)
        if step == self._triage["step"]:
            self._correct_start(record, self._triage["number"])
        if step < record.step:
            return False
        if again == record.fingerprint:
            self._blame_data(record)
        else:
            self._discard(record, again)
        return True

    def _correct_start(self, record: SpikeRecord, number: int) -> None:
        """The triage is at the first step that a rollback would undo, so its position is known."""
        start = self._stream.after(0, self._stream.taken)
        if record.start != start:
            record.start = start
            # A restart may resume the triage from a later step, so this must be on disk.
            self._group.lead(lambda: record.save(self._run, number))

    # The outcome

    def _discard(self, record: SpikeRecord, again: str) -> None:
        """The spike has not repeated. Discard all that faulty hardware may have saved."""
        assert self._triage
        step = record.step
        if record.setup == self._setup():
            fields = {"step": step, "spike": step, "first": record.fingerprint, "again": again}
            self._group.lead(lambda: self._run.log_event("corruption", **fields))
        elif self._group.rank == 0:
            self._run.warn(
                f"no replay can test the spike at step {step}, because the code, the software or "
                "the ranks have changed. Going back, and skipping nothing unless it comes again"
            )
        # The triage saved no milestones, so the run must repeat all of its steps, even if a
        # restart in the middle of the triage restored a later one.
        discard_from = min(self._restored + 1, self._triage["step"])
        trusted = self._trusted_step()
        if trusted is not None and trusted + 1 < discard_from:
            # The fault may be older than the restored step, which no audit has passed.
            heartbeat.enter("restore")
            back_to = rollback_target(self._checkpoints, self._generation, self._group, trusted)
            discard_from = min(discard_from, back_to + 1)
        self._end_triage("discard", discard_from, differs=step, corrupt=True)

        # Without a limit, a model that is not deterministic would repeat this for ever.
        discards_here = [
            row
            for row in self._decisions.decisions
            if "differs" in row and abs(row["spike"] - record.step) <= _SAME_PLACE_STEPS
        ]
        if len(discards_here) > self._config.max_attempts:
            raise Fatal(
                f"the run has spiked {len(discards_here)} times near step {record.step}, and never "
                "with the same bits. A machine is failing, or the model is not deterministic. "
                "Resume on another machine: if this error comes again, the model is the cause"
            )

    def _blame_data(self, record: SpikeRecord) -> None:
        """Skip the data around the spike, or raise Fatal if that has been tried too often."""
        heartbeat.enter("restore")
        assert self._triage
        config = self._config
        first_step = self._triage["step"]  # the first step that gets other data
        number = self._triage["number"]
        failed_attempts = len(recent_rollbacks(self._decisions, record.step))
        if failed_attempts >= config.max_attempts:
            # End the triage first. While one is open, a resume cannot change any setting.
            self._end_triage("discard", first_step)
            raise Fatal(
                f"the run spikes at step {record.step} after {failed_attempts} rollbacks: "
                f"{record.reason}. "
                f"Read {self._run.path}/spikes/. If the text there is bad, list the stretch in "
                "spike.skip, or raise spike.max_attempts. If it is sound, lower the learning rate, "
                "or raise spike.rise. Skipped data comes back only in a new run folder"
            )

        # Each further attempt skips twice as many steps, so a long run of bad data takes few.
        window = config.rewind + config.skip_ahead
        steps_after_spike = window * 2**failed_attempts - config.rewind
        end = self._stream.after(record.end, steps_after_spike * record.batch)
        # The report is written before the decision, so that a kill cannot leave a skip without one.
        report = self._group.lead(
            lambda: str(record.report(self._run, number, end, self._stream.text))
        )
        self._end_triage("skip", first_step, start=record.start, end=end, rule=config.rule())
        fields = {"step": first_step - 1, "spike": record.step, "start": record.start, "end": end}
        self._group.lead(lambda: self._run.log_event("rollback", **fields, report=report))
        self._faults.reach("rollback", record.step)

    def _end_triage(self, kind: str, step: int, **fields: object) -> None:
        """Record the triage's outcome. That invalidates the checkpoints from `step` on."""
        assert self._triage
        spike = self._triage["spike"]
        self._generation.decide(self._group, kind=kind, step=step, spike=spike, **fields)

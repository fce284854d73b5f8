"""Saving checkpoints while training goes on.

Each tier has one background thread on each rank. After an optimizer update, they do this:

    memory    copies this rank's shard into a *slot*, a buffer in RAM. This is called staging.
    peer      waits for the staging, and sends the slot's bytes to the next node. Under HSDP it is
              off if every shard is on several nodes anyway.
    disk      waits for the staging, and writes the slot's bytes to storage.

Meanwhile the next forward and backward pass run. They only read the sharded tensors, so training
has to wait for the copy only just before the next update.

A save is complete only when every rank has done its part. The threads cannot find that out, since
a second thread that used the training process group would deadlock it. So each rank reports its
progress as a few booleans, its *votes*, which travel in the all-reduce that each step makes anyway.
All ranks get the same result, so they start and complete the same saves at the same step.

Two rules make this safe:

- Each tier has at most one save in progress. A save that comes due meanwhile is skipped, so slow
  storage never builds up a queue.
- A slot is reused only when no tier is reading it, and every rank has a newer snapshot. So a kill
  at any moment leaves a step that all ranks have.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

from ft.base.errors import Exit, Fatal, Stopped
from ft.base.faults import FaultHook, never_saving
from ft.checkpoint.config import CheckpointConfig
from ft.checkpoint.digest import digest_together
from ft.checkpoint.format.manifest import SnapshotManifest
from ft.checkpoint.format.state import Parts
from ft.checkpoint.interval import AutoInterval
from ft.checkpoint.restore import Checkpoint
from ft.checkpoint.slots import SlotPool
from ft.checkpoint.staging import Snapshot, Stager
from ft.checkpoint.storage_writer import StorageWriter
from ft.checkpoint.tier import Outcome, Tier, flatten_votes, unflatten_votes
from ft.checkpoint.tiers.memory import Slot
from ft.checkpoint.tiers.peer import Peers, are_needed
from ft.checkpoint.waiting import lead_slowly, wait_for_all
from ft.parallel import cpu
from ft.parallel.group import Group
from ft.records import key_events
from ft.records.generations import Generation
from ft.watchdog import heartbeat


class Checkpointer:
    """Saves one rank's share of the training state, in step with the other ranks.

    Every rank creates one after the state is restored, and then does this at each step:

        votes = checkpointer.fence(step)
        votes = ...  # true where any rank's vote is
        optimizer.step()
        checkpointer.save(step, votes)

    At the end, every rank calls one of `finish`, `halt` and `abandon`.

    Args:
        config: How often to save, and where.
        parts: The objects to save, by name. Each has `state_dict` and `load_state_dict`.
        resumed: What `find_checkpoint` returned, even if that was step 0.
        generation: The fencing token under which the checkpoints are written.
        group: The ranks.
        faults: The fault injector, which is told when a save reaches each of its phases.
        trusted_step: Returns the last audited step, or None. Storage keeps a checkpoint up to it.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        parts: Parts,
        resumed: Checkpoint,
        generation: Generation,
        group: Group,
        faults: FaultHook,
        trusted_step: Callable[[], int | None],
    ) -> None:
        self._config = config
        self._parts = parts
        self._resumed = resumed
        self._generation = generation
        self._group = group
        self._faults = faults
        self._run = generation.run
        self._cleanup = contextlib.ExitStack()
        self._snapshot_stall_s = 0.0  # how long training has waited for the newest snapshot
        self._unreported_stall_s = 0.0  # what `stalled` will return next

        self._has_idle_core = cpu.has_idle_core_for_each(group.ranks_on_node)

        self._memory = Tier("memory", config.memory_every)
        self._peer = Tier("peer", config.memory_every)
        self._disk = Tier("disk", config.every)
        self._tiers = (self._memory, self._peer, self._disk)
        self._writer = StorageWriter(
            config, self._disk, resumed.damaged, trusted_step, generation, group, faults
        )
        self._buffers = self._cleanup.enter_context(contextlib.ExitStack())
        self._lay_out(resumed.slots)

        faults.is_saving = self._is_saving
        # The injector outlives us. Through our method, it would keep the whole model in memory.
        self._cleanup.callback(setattr, faults, "is_saving", never_saving)

        # Only rank 0 times the `auto` intervals. Its vote then makes a save due on all ranks.
        events = key_events.read(self._run.events_file) if group.rank == 0 else []
        for tier in self._tiers:
            self._cleanup.callback(tier.thread.shutdown)
            if tier.every == "auto" and group.rank == 0:
                tier.auto_interval = AutoInterval(tier.name, config.mtbf, self._run, events)

        # We may have resumed from RAM, after a kill that came while this milestone was written.
        if resumed.step and self._is_milestone(resumed.step):
            self._store_milestone(resumed.step)

    def _lay_out(self, inherited_slots: set[str]) -> None:
        """Make the slots, which fit the tensors that the parts have now."""
        config, group = self._config, self._group
        self._stager = Stager(self._parts, self._generation, group, self._faults)
        self._buffers.callback(self._stager.close)

        # A node needs RAM for the shards of its own ranks and for those that it receives.
        sizes = group.gather(self._stager.shard_size)
        self._slots = SlotPool(config, self._run, group, sizes, inherited_slots, self._buffers)
        self._peers: Peers | None = None
        if self._slots.in_shared_memory and are_needed(group):
            self._peers = Peers(group, self._slots.memory, sizes)
            self._buffers.callback(self._peers.close)

        self._memory.every = config.memory_every if self._slots.in_shared_memory else 0
        self._peer.every = config.memory_every if self._peers else 0
        self._memory.last_complete = self._peer.last_complete = None
        self._prepare_next_slot()

    def lay_out_again(self) -> None:
        """Make new slots, because the parts have gained or lost tensors. All ranks call this."""
        self._wait_for_saves()
        self._memory.thread.submit(lambda: None).result()  # it may be preparing a slot
        inherited_slots = self._newest_slots()
        self._buffers.close()
        self._lay_out(inherited_slots)

    # At each step

    def fence(self, step: int) -> list[bool]:
        """Wait until the state may be updated, and return this rank's votes.

        Call it just before the optimizer's update. Combine the ranks' votes with a logical or, and
        pass the result to `save`.
        """
        began = time.monotonic()
        due = [tier.is_due(step) for tier in self._tiers]
        if self._memory.job and self._memory.pending:
            self._memory.pending.copied.wait()
            if any(due):
                # A new snapshot can start only once the last one has its checksum. That takes
                # little time, so wait for it, or the new one would be skipped.
                wait([self._memory.job])
        waited_s = time.monotonic() - began
        self._snapshot_stall_s += waited_s
        self._unreported_stall_s += waited_s

        self._writer.raise_if_commit_crashed()
        return flatten_votes(
            [tier.vote(is_due) for tier, is_due in zip(self._tiers, due, strict=True)]
        )

    def save(self, step: int, votes: Sequence[bool]) -> None:
        """Complete the saves that all ranks have finished, and start those that are due.

        It does not wait for them, except at a milestone or with `checkpoint.blocking`.

        Args:
            step: The step whose update has just been made.
            votes: The votes from `fence`, combined across all ranks.
        """
        began = time.monotonic()
        due = []
        for tier, vote in zip(self._tiers, unflatten_votes(votes), strict=True):
            if not vote.busy:
                self._complete(tier, vote.failed)
            if vote.due:
                due.append(tier)

        is_milestone = self._is_milestone(step)
        if is_milestone:  # it must not be skipped, so wait until the disk tier is free
            self._wait_for_saves()
            due.append(self._disk)

        started = self._start_or_skip(step, due)

        # A milestone must reach storage before training goes on. Otherwise a restart could resume
        # from a later snapshot in RAM, and would never come back to write it.
        if is_milestone:
            self._store_milestone(step)
        elif started and self._config.blocking:
            self._wait_for_saves()
        self._unreported_stall_s += time.monotonic() - began

    def stalled(self) -> float:
        """Return the seconds that `fence` and `save` have taken since the last call."""
        seconds = self._unreported_stall_s
        self._unreported_stall_s = 0.0
        return seconds

    # Saving now, and closing. Every rank must make the same call.

    def store(self, step: int) -> None:
        """Put the present state, that after `step`, in storage, and wait. Training may go on.

        A step that is already stored is not written again. Raises Fatal if it cannot be saved.
        """
        with heartbeat.during("save"):
            problem = self._ensure_stored(step)
        if problem:
            raise self._save_error(step, problem)

    def hold(self, step: int) -> Checkpoint:
        """Return a snapshot of the present state, that after `step`, for a rehearsal to restore.

        It needs no tier, and stays in this process. Start no save after this, or it may be lost.
        """
        group = self._group
        self._wait_for_saves()
        snapshot = self._memory.last_complete
        if not snapshot or snapshot.step != step:
            slot = self._take_slot()
            assert slot, "with no save in progress, a slot is always free"
            snapshot, copy_to_slot = self._stager.stage(step, slot)
            with heartbeat.during("save"):
                self._memory.thread.submit(copy_to_slot).result()
        assert snapshot.manifest and snapshot.content
        return Checkpoint(
            # As in any restore, all ranks get the values that rank 0 has saved.
            manifest=SnapshotManifest.from_json(group.broadcast(snapshot.manifest.to_json())),
            source="memory",
            holders=[list(range(first, group.size, group.shards)) for first in range(group.shards)],
            held={group.shard: snapshot.content},
            slots=self._newest_slots() | set(group.gather(snapshot.slot.name)),
            damaged=self._resumed.damaged,
        )

    def finish(self, step: int) -> None:
        """Store `step` as `store` does. Then close, and delete the snapshots in RAM."""
        heartbeat.enter("save")
        self.store(step)
        self._close(free_ram=True)

    def halt(self, step: int, leaving: bool, reason: str | None = None) -> Exit:
        """Stop before the run's end: save `step` where the next group of ranks can find it.

        If every node stays, as when the group only forms again to let a new node in, a snapshot
        in RAM is enough. If any node leaves, the step goes to storage.

        Args:
            step: The last step that was made.
            leaving: Whether this rank's node is shutting down, and takes its RAM with it.
            reason: Why it does, if this rank knows.

        Returns:
            The exit status for this rank: `STOPPED` if a node leaves and the step is in storage,
            and otherwise `REGROUP`.
        """
        heartbeat.enter("save")
        leaving_nodes = self._gather_leaving_nodes(leaving)
        reasons = [each for each in self._group.gather(reason) if each]
        all_are_leaving = len(leaving_nodes) == len(set(self._group.nodes))

        self._wait_for_saves()
        if step and self._slots.in_shared_memory and not all_are_leaving:
            self._start(step, [self._peer] if self._peers else [])
            self._wait_for_saves()
        in_ram = self._is_complete_in_ram(step)

        problem = None
        if step and (leaving_nodes or not in_ram):
            problem = self._ensure_stored(step)
        # If some nodes stay, a failed save is not the end: they go on, and can try again.
        if problem and all_are_leaving:
            raise self._save_error(step, problem)

        stopped = bool(leaving_nodes) and not problem
        if self._group.rank == 0:
            event = "stop" if stopped else "regroup"
            why = {"reason": reasons[0]} if reasons else {}
            self._run.log_event(event, step=step, nodes=list(leaving_nodes.values()), **why)
        our_node = self._group.nodes[self._group.rank]
        self._close(free_ram=stopped and our_node in leaving_nodes)
        return Exit.STOPPED if stopped else Exit.REGROUP

    def abandon(self) -> None:
        """Close without saving the present state, as before a rollback.

        The snapshots in RAM stay, so that the next restore can use them.
        """
        self._wait_for_saves()
        self._close(free_ram=False)

    def discard_after(self, step: int) -> None:
        """Delete all snapshots, and the checkpoints after `step`, as far as storage allows.

        This is for a corrupt state, if the decision that would invalidate them cannot be written.
        """
        self._wait_for_saves()
        if self._group.leads_node:
            self._slots.memory.remove()
        lead_slowly(self._group, lambda: self._writer.delete_after(step))

    def digest_together(self, step: int) -> str:
        """Return a stored step's digest, which is the same for any number of ranks."""
        return digest_together(self._writer.storage, step, self._group)

    def _save_error(self, step: int, problem: str) -> Fatal:
        """Return the error for a save that the run needs. After an outage, its status is 75."""
        met_outage = any(self._group.gather(self._writer.met_outage))
        error_type = Stopped if met_outage else Fatal
        return error_type(
            f"cannot save step {step}: {problem}. Mend that, and repeat the command on these nodes"
        )

    def _gather_leaving_nodes(self, leaving: bool) -> dict[int, str]:
        """Return the number and name of each node that is leaving, the same on every rank."""
        ours = (self._group.nodes[self._group.rank], self._group.node)
        # A stop signal reaches only some nodes, but all ranks must save in the same way.
        reports = self._group.gather(ours if leaving else None)
        return dict(report for report in reports if report)

    def _newest_in_ram(self) -> Snapshot | None:
        """Return our newest snapshot that all ranks have, with any peers' copies of it."""
        return (self._peer if self._peers else self._memory).last_complete

    def _newest_slots(self) -> set[str]:
        """Return the names of that snapshot's slots on all nodes, or else the inherited ones."""
        names = list(self._slots.inherited)
        if snapshot := self._newest_in_ram():
            copies = self._peers.newest_copies() if self._peers else []
            names = [slot.name for slot in (snapshot.slot, *copies)]
        return {name for of_one_rank in self._group.gather(names) for name in of_one_rank}

    def _is_complete_in_ram(self, step: int) -> bool:
        snapshot = self._newest_in_ram()
        we_have_it = snapshot is not None and snapshot.step == step
        # The answer decides whether to write to storage, which all ranks must do together.
        return all(self._group.gather(we_have_it))

    def _ensure_stored(self, step: int) -> str | None:
        """Write the present state to storage unless it is there. Returns the problem, if any."""
        problem = self._wait_for_saves()
        if self._writer.last_step == step and not problem:
            return None
        # Rank 0 looks for all, since ranks that each looked could see different files.
        is_stored = functools.partial(self._writer.is_stored, step)
        if step == self._resumed.step and lead_slowly(self._group, is_stored):
            return None
        has_started = self._start(step, [self._disk])
        assert has_started, "with no save in progress, a slot is always free"
        return self._wait_for_saves()

    def _store_milestone(self, step: int) -> None:
        """Training cannot go on without it, so try once more, and then end the launch."""
        with heartbeat.during("save"):
            has_failed = self._ensure_stored(step)
        if has_failed:
            self.store(step)

    def _close(self, free_ram: bool) -> None:
        self._cleanup.close()
        # A barrier. A rank that is still preparing a slot would make the folder again.
        self._group.gather(None)
        if free_ram and self._group.leads_node:
            self._slots.memory.remove()
        # A barrier. Once rank 0 exits, the other nodes may be shut down, so they clean up first.
        self._group.gather(None)

    # Starting a save

    def _start_or_skip(self, step: int, due: Sequence[Tier]) -> list[Tier]:
        """Start a save in each due tier that is free, and return those. Log the others' skips."""
        started = []
        if not self._memory.pending:  # every save begins with staging, on the memory tier's thread
            free = [tier for tier in due if not tier.pending]
            if free and self._start(step, free):
                started = free
        for tier in due:
            # Under `auto` nothing is skipped: the save stays due, and starts at a later step.
            if tier not in started and tier.every != "auto" and self._group.rank == 0:
                self._run.log_event("skip", step=step, tier=tier.name)
        return started

    def _start(self, step: int, tiers: Sequence[Tier]) -> bool:
        """Stage a snapshot, and pass it on to `tiers`. Returns False if no slot is free.

        Which slots are in use depends only on the combined votes, so all ranks get one answer.
        """
        began = time.monotonic()
        slot = self._take_slot()
        if slot is None:
            return False
        if self._newest_in_ram():
            self._slots.drop_inherited()  # as late as we can: its room is needed for the next slot
        snapshot, copy_to_slot = self._stager.stage(step, slot)
        heartbeat.current.copying = True
        staging = self._memory.start(snapshot, copy_to_slot)
        if self._peer in tiers:
            self._peer.start(snapshot, functools.partial(self._send, snapshot, staging))
        if self._disk in tiers:
            self._disk.start(snapshot, functools.partial(self._flush, snapshot, staging))
        self._prepare_next_slot()
        self._snapshot_stall_s = time.monotonic() - began
        return True

    def _take_slot(self) -> Slot | None:
        return self._slots.take({slot for tier in self._tiers for slot in tier.slots_in_use()})

    def _prepare_next_slot(self) -> None:
        """Allocate and pin one more slot in the background, so that no snapshot waits for that.

        To prepare all slots at once would delay the first snapshot. They might also not fit beside
        the snapshot that we resumed from.
        """
        if slot := self._slots.next_to_prepare():
            self._memory.thread.submit(self._stager.prepare, slot)

    def _send(self, snapshot: Snapshot, staging: Future[Outcome]) -> str | None:
        """On the peer tier's thread: send the shard to its peer. Returns the problem, if any."""
        staging.result()
        assert self._peers and snapshot.content and snapshot.manifest
        self._faults.reach("send", snapshot.step)
        # If the exchange hangs, this lets the watchdog blame the rank that never got this far.
        heartbeat.tick("send")
        problem = self._peers.swap(snapshot.content, snapshot.manifest.to_json())
        return problem or snapshot.slot.problem

    def _flush(self, snapshot: Snapshot, staging: Future[Outcome]) -> str | None:
        """On the disk tier's thread: write the shard to storage. Returns the problem, if any."""
        staging.result()
        return self._writer.write_shard(snapshot)

    # Completing a save

    def _complete(self, tier: Tier, failed: bool) -> None:
        """Complete the tier's save, if it has one. Every rank's thread must have finished.

        `failed` says whether the save failed on any rank.
        """
        finished = tier.take_finished()
        if finished is None:
            return
        snapshot, outcome = finished
        heartbeat.current.copying = bool(self._memory.pending)
        # A snapshot takes nothing from training if its thread has a core to itself. The other tiers
        # also share the network and storage, and their threads' time stands in for that.
        is_free = tier is self._memory and self._has_idle_core
        costs = {
            "cost_s": self._snapshot_stall_s + (0.0 if is_free else outcome.cpu_s),
            "flush_s": time.monotonic() - tier.started_at,
        }
        if tier.auto_interval:
            if failed:
                tier.auto_interval.failed()
            else:
                tier.auto_interval.measured(**costs)

        if tier is self._disk:
            self._writer.commit(snapshot, outcome.problem, self._is_milestone(snapshot.step), costs)
        elif outcome.problem and outcome.problem != tier.last_problem:
            self._run.warn(f"step {snapshot.step} missed the {tier.name} tier: {outcome.problem}")
            tier.last_problem = outcome.problem
        elif self._slots.in_shared_memory and not failed:
            self._complete_in_ram(tier, snapshot, costs)

    def _complete_in_ram(self, tier: Tier, snapshot: Snapshot, costs: dict[str, float]) -> None:
        """Every rank has `snapshot` in this RAM tier, so release the older copies."""
        tier.last_complete = snapshot
        if self._peers and tier is self._peer:
            self._peers.rotate()
        if self._group.rank == 0:
            self._run.log_event("checkpoint", step=snapshot.step, tier=tier.name, **costs)

    def _wait_for_saves(self) -> str | None:
        """Wait for every save in progress. Returns the problem of the last save to storage."""
        with heartbeat.during("save"):
            for tier in self._tiers:
                if tier.job:
                    if tier is self._disk:
                        wait_for_all(self._group, tier.job, is_watched=True)
                    # There is no step here to carry the votes, so gather the outcomes directly.
                    problems = self._group.gather(tier.job.result().problem)
                    self._complete(tier, failed=any(problems))
            return self._writer.wait_for_commit()

    def _is_saving(self) -> bool:
        return self._writer.is_committing() or any(tier.is_busy() for tier in self._tiers)

    def _is_milestone(self, step: int) -> bool:
        return self._config.milestone_every > 0 and step % self._config.milestone_every == 0

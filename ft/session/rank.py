"""What a worker keeps from one call of the training function to the next."""

import dataclasses

from ft.base.checksums import checksum
from ft.base.errors import InputError
from ft.checkpoint.catalog import Proof
from ft.checkpoint.restore import Checkpoint, find_checkpoint
from ft.guard import not_finite, repeats
from ft.guard.first_times import Setup
from ft.launcher.local.worker import torchrun_rank
from ft.launcher.stop import StopRequest
from ft.parallel.config import ParallelConfig
from ft.parallel.group import Group
from ft.records.generations import Generation
from ft.records.history import Settings
from ft.records.run_dir import RunDir
from ft.session import elastic, provenance
from ft.session.injector import Injector
from ft.session.options import Options
from ft.watchdog import heartbeat

_UNEQUAL_NODES = (
    "parallel.replicas=per_node needs the same launch.nproc on every node. Until they have that, "
    "one copy of the model is sharded over all ranks"
)


class Rank:
    """A worker that has joined the other ranks, and has the right to write to the run."""

    def __init__(self, spec: Options, code: provenance.Code | None, deadline: float) -> None:
        self.spec = spec
        self.stop_request = StopRequest(deadline)
        group = Group.join(spec.device_type, spec.launch.node, spec.parallel.transport)
        self.group = dataclasses.replace(group, replicas=spec.parallel.replicas_on(group.nodes))
        self._layouts = {self.group.replicas: self.group}
        self.run = RunDir(spec.run_dir)
        self._check_same_folder()
        self.generation = Generation.begin(self.run, self.group)
        if spec.parallel.replicas == "per_node" and self.group.replicas < len(set(group.nodes)):
            self.group.lead(lambda: self.run.warn(_UNEQUAL_NODES))
        self.stacks = provenance.check_ranks(self.run, self.group, spec.libraries)
        if code:
            code.check(self.run, self.group)
        self.faults = Injector(spec.inject, self.run, self.group)
        # The first launch's settings, which the run's decisions amend.
        self.first_settings = spec.decision_settings(self.group.lead(self.run.first_config))
        self.has_begun = self.group.lead(self.run.has_begun)
        self._wish = spec.wish(self.group.size)
        # If the ranks' processors differ, it matters which rank has which.
        stacks = self.stacks if len(set(self.stacks)) > 1 else self.stacks[0]
        hashes = code and [code.named_hashes(), code.hashes_now()]
        ours = Setup(checksum([stacks, hashes]), spec.launch_id)
        self.setup = Setup(*self.group.broadcast(ours))
        self.rehearsal: repeats.Rehearsal | None = None  # from a dry run, for the next session
        # False if the next session follows no failure, as at a stage. If that session went back to
        # repeat steps, the run would never get past the stage.
        self.is_restarting = True

    @property
    def wanted_settings(self) -> Settings:
        """The settings with which this launch is to end the run."""
        return self.generation.history.wanted(self.first_settings, self._wish)

    def group_for(self, parallel: ParallelConfig) -> Group:
        """Return the ranks as a session's replicas. Each layout is kept, with its meshes."""
        replicas = parallel.replicas_on(self.group.nodes)
        return self._layouts.setdefault(
            replicas, dataclasses.replace(self.group, replicas=replicas)
        )

    def _check_same_folder(self) -> None:
        """Under torchrun each rank reads the settings itself, so a time stamp may differ."""
        if torchrun_rank() is None:
            return
        self.group.gather(None)  # a barrier: rank 0 has made the run by now
        is_run = self.run.environment_file.exists()
        places = self.group.gather((is_run and self.run.environment()["run_id"], self.spec.run_dir))
        for run_id, folder in places:
            if run_id != places[0][0] and folder != places[0][1]:
                raise InputError(
                    f"run.dir is {places[0][1]} on rank 0, and {folder} on another rank. "
                    "Give all ranks one folder, with no time stamp that they make themselves"
                )

    def find_checkpoint(self) -> Checkpoint:
        """Agree with the other ranks on the checkpoint to go on from, in any tier."""
        heartbeat.enter("restore")
        if self.rehearsal:
            return self.rehearsal.snapshot
        not_finite.go_back_if_marked(self.spec.checkpoint, self.generation, self.group)
        fields = self.group.lead(self._proof) if self.is_restarting else None
        self.is_restarting = False
        proof = Proof(*fields) if fields else None
        return find_checkpoint(self.spec.checkpoint, self.generation, self.group, proof=proof)

    def _proof(self) -> Proof | None:
        """Steps are worth repeating only if this launch will make them as they were made before."""
        history = self.generation.history
        proof = repeats.proof_for(self.generation, self.setup)
        if not proof or not self.spec.audit.every:
            return None
        is_changing = history.next_decision(self.first_settings, self._wish, proof.last_step)
        return None if is_changing else proof

    def resume_from(self, found: Checkpoint) -> bool:
        """Record what this launch changes about the run. Returns whether the ranks only stop."""
        if self.rehearsal:  # a rehearsal is no restart, and changes nothing
            return False
        self.faults.reach("restore", found.step)
        # A signal may have reached only some ranks, and all must take the same branch below.
        is_stopping = any(self.group.gather(bool(self.stop_request)))
        # Do not record new settings if we restarted only to save, or are replaying a spike: the
        # replay needs the original ones.
        if not is_stopping and not self.generation.history.open_triage():
            self._record_decisions(found)
        return is_stopping

    def _record_decisions(self, found: Checkpoint) -> None:
        """Record new settings, a new number of ranks and new data ranges, from the next step on."""
        first, history = self.first_settings, self.generation.history
        next_step = found.step + 1
        if self.group.rank == 0:
            elastic.log_if_resized(self.run, self.group.size, found.step)
        self.generation.grant(self.group, first, self._wish, found.step)

        position = found.value("stream.position", 0)
        self.generation.add_ranges(self.group, "skip", self.spec.spike.skip, next_step, position)
        if batch := first.get("train.global_batch"):  # only `ftgpt train` can inject a bad batch
            noise = self.faults.bad_positions(batch)
            self.generation.add_ranges(self.group, "noise", noise, next_step, position)

        wanted = self.wanted_settings
        in_force = history.settings(first, next_step)
        earlier = [f"{key}={value}" for key, value in in_force.items() if value != wanted[key]]
        if earlier and not history.may_follow_parent() and self.group.rank == 0:
            until = history.unchanged_until(next_step)
            self.run.warn(f"steps up to {until} keep their first settings: {', '.join(earlier)}")

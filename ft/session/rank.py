"""What a worker keeps from one call of the training function to the next."""

from ft.base.errors import InputError
from ft.checkpoint.restore import Checkpoint, find_checkpoint
from ft.guard import not_finite
from ft.launcher.local.worker import torchrun_rank
from ft.launcher.stop import StopRequest
from ft.parallel.group import Group
from ft.records.generations import Generation
from ft.records.history import Settings
from ft.records.run_dir import RunDir
from ft.session import elastic, provenance
from ft.session.injector import Injector
from ft.session.options import Options
from ft.watchdog import heartbeat


class Rank:
    """A worker that has joined the other ranks, and has the right to write to the run."""

    def __init__(self, spec: Options, code: provenance.Code | None, deadline: float) -> None:
        self.spec = spec
        self.stop_request = StopRequest(deadline)
        self.group = Group.join(spec.device_type, spec.launch.node, spec.parallel.transport)
        self.run = RunDir(spec.run_dir)
        self._check_same_folder()
        self.generation = Generation.begin(self.run, self.group)
        self.stacks = provenance.check_ranks(self.run, self.group)
        if code:
            code.check(self.run, self.group)
        self.faults = Injector(spec.inject, self.run, self.group)
        # The first launch's settings, which the run's decisions amend.
        self.first_settings = spec.decision_settings(self.group.lead(self.run.first_config))
        self.has_begun = self.group.lead(self.run.has_begun)
        self._wish = spec.wish(self.group.size)

    @property
    def wanted_settings(self) -> Settings:
        """The settings with which this launch is to end the run."""
        return self.generation.history.wanted(self.first_settings, self._wish)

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
        """Agree with the other ranks on the newest valid checkpoint in any tier."""
        heartbeat.enter("restore")
        not_finite.go_back_if_marked(self.spec.checkpoint, self.generation, self.group)
        return find_checkpoint(self.spec.checkpoint, self.generation, self.group)

    def resume_from(self, found: Checkpoint) -> bool:
        """Record what this launch changes about the run. Returns whether the ranks only stop."""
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

        position = found.manifest.values.get("stream.position", 0) if found.manifest else 0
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

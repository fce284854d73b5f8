"""Runs a chaos trial: injects the scheduled faults one by one, compares the runs, and reports."""

import contextlib
import dataclasses
import itertools
import random
import re
import shlex
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ft import harness
from ft.base import credentials
from ft.base.errors import Exit, Fatal, InputError
from ft.chaos.faults import KINDS, train_until_audited
from ft.chaos.local_cluster import LocalCluster, StartLauncher
from ft.chaos.outcome import TABLE_HEADER, Outcome
from ft.chaos.schedule import WARM_UP_STEPS, Schedule, ScheduledFault
from ft.chaos.settings import TrialSettings
from ft.records.run_dir import RunDir

DEFAULT_FAULTS = 14
DEFAULT_PARENT_FOLDER = Path("runs/chaos")
# Both runs of a trial get these overrides. They keep the job inside the trial's own folder and on
# this machine, and they turn off whatever could end it early or leave a node out.
ISOLATION = {
    "checkpoint.dir": None,
    "launch.endpoint": None,
    "launch.time_limit": None,
    "launch.on_event": None,
    "launch.health_check": None,
    "launch.addr": "127.0.0.1",
    "launch.last_call": 1,
    "launch.max_node_failures": 1_000_000,
    "watchdog.evict": False,
    "wandb.mode": "disabled",
}
_BUILT_IN_METRICS = (*harness.ALWAYS_COMPARED, "samples", "val_loss")
_SHOWN_OUTPUT_CHARACTERS = 4000


@dataclass
class Trial:
    """A planned trial. It makes two runs in its folder: `reference`, and `hurt` under faults.

    Args:
        start_launcher: Starts one launcher of the program under test.
        folder: The trial's own folder; see `new_folder`.
        settings: How the job runs under faults.
        schedule: The faults to inject.
        repeat_command: The command line that repeats this trial.
        replay: Needed if the batch is not fixed. It replays a run on a given number of ranks, and
            raises `Fatal` at a difference. It returns a non-zero status if it was interrupted.
        notes: Lines to print before the first fault, such as the kinds that are left out.
    """

    start_launcher: StartLauncher
    folder: Path
    settings: TrialSettings
    schedule: Schedule
    repeat_command: str
    replay: Callable[[RunDir, int], int] | None = None
    notes: Sequence[str] = ()
    outcomes: list[Outcome] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.reference = reference_in(self.folder)
        self.hurt = hurt_in(self.folder)

    def run(self) -> Exit:
        """Run the trial. Print a row for each fault after the job has recovered, then a verdict."""
        self._print_plan()
        try:
            # The trial of a user's loop was planned from its reference run, so it has one already.
            if self.settings.fixed_batch and not self.settings.own_loop:
                self._make_reference()
            self._train_under_faults()
            self._compare()
        except KeyboardInterrupt:
            print("Interrupted, so there is no verdict")
            raise
        except InputError:
            raise  # bad input is no verdict on the job
        except Fatal as error:
            print(f"FAILED: {error}")
            return Exit.GAVE_UP
        else:
            self._print_success()
            return Exit.FINISHED
        finally:
            if self.hurt.environment_file.exists():
                print(
                    f"To see what the faults cost: ftgpt report {shlex.quote(str(self.hurt.path))}"
                )
            print(f"To repeat this schedule: {self.repeat_command}", flush=True)

    def _print_plan(self) -> None:
        if self.settings.own_loop:
            against = "the undisturbed run"
        elif self.settings.fixed_batch:
            against = "an undisturbed run, which comes first"
        else:
            against = "its replay"
        size = f"{len(self.schedule.faults)} faults in {self.schedule.steps} steps"
        print(f"{self.folder}: {size}, against {against}")
        if self.settings.replicas != 1:
            nproc, replicas = self.settings.nproc, self.settings.replicas
            print(f"The layout is HSDP: launch.nproc={nproc} parallel.replicas={replicas}")
        for note in self.notes:
            print(note)
        print(TABLE_HEADER, flush=True)

    def _print_success(self) -> None:
        finish = self.hurt.events("finish")[-1]
        kinds = {outcome.kind for outcome in self.outcomes}
        print(
            f"PASSED: after {len(self.outcomes)} faults of {len(kinds)} kinds, "
            f"all {finish['step']} steps and the last checkpoint are byte-equal "
            f"(digest {finish['digest'][:16]})"
        )
        if not self.hurt.events("restore"):
            print(
                "But the job never restored a checkpoint, so this does not show that it saves all "
                "of its state. For that, use more --faults or other --kinds"
            )

    def _make_reference(self) -> None:
        overrides = reference_overrides(self.settings.min_ranks)
        if self.settings.replicas == "per_node":  # this run has all those ranks on one node
            overrides["parallel.replicas"] = self.settings.min_nodes
        with self.start_launcher(self.reference, overrides, {}) as job:
            status = job.wait()
            if status != Exit.FINISHED:
                error = InputError if status == Exit.BAD_INPUT else Fatal
                raise error(f"the undisturbed run failed with status {status}:\n{last_output(job)}")

    def _faults_to_inject(self) -> list[ScheduledFault]:
        """Return the scheduled faults, without a kill in a rollback that will not happen."""
        faults = list(self.schedule.faults)
        for index, fault in enumerate(faults):
            if fault.kind == "kill-rollback" and not self.reference.events("rollback"):
                print("The bad data causes no rollback, so kill-rollback is bad-batch")
                faults[index] = dataclasses.replace(fault, kind="bad-batch")
        return faults

    def _train_under_faults(self) -> None:
        """Make the `hurt` run. Raise `Fatal` if a fault does not fire or the job cannot recover."""
        faults = self._faults_to_inject()
        memory_dir = Path(self.settings.memory_dir).expanduser()
        memory_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="chaos-", dir=memory_dir) as ram:
            cluster = LocalCluster(self.start_launcher, self.hurt, Path(ram), self.settings)
            with contextlib.closing(cluster):
                cluster.grow_to(self.settings.first_nodes)
                cluster.wait_until_held()
                cluster.run_to(self.settings.first_step + WARM_UP_STEPS)
                for number, fault in enumerate(faults, start=1):
                    outcome = _inject(cluster, fault)
                    self.outcomes.append(outcome)
                    print(outcome.table_row(number), flush=True)
                cluster.finish()

    def _compare(self) -> None:
        """Raise `Fatal` if the faults have changed the run."""
        if self.settings.fixed_batch:
            runs = self.reference.path, self.hurt.path
            # Both runs had the same command, so each step must also log the same names.
            difference = harness.first_difference(*runs) or harness.first_missing_metric(*runs)
            problem = f"the runs differ at {difference}" if difference else None
        else:
            # The batch size followed the lost and added nodes, so no undisturbed run is equal.
            problem = self._difference_from_replay()
        if problem:
            raise Fatal("\n".join([problem, *self._advice(problem)]))

    def _difference_from_replay(self) -> str | None:
        assert self.replay
        with (self.folder / "replay.log").open("w") as log, contextlib.redirect_stdout(log):
            try:
                status = self.replay(self.hurt, self.settings.min_ranks)
            except InputError:
                raise
            except Fatal as error:
                return str(error)
        if status:
            raise KeyboardInterrupt  # the replay's launcher has caught the signal in our place
        return None

    def _advice(self, problem: str) -> list[str]:
        """Return the likely causes of a difference between the runs, and what to do about them."""
        advice = []
        metric = re.search(r"step \d+(?: differs)?: (.+?) is ", problem)
        step = re.search(r"step (\d+)", problem)
        last_calm_step = self.settings.first_step + WARM_UP_STEPS
        is_before_any_fault = step is not None and int(step[1]) <= last_calm_step
        if is_before_any_fault:
            advice.append(
                "That is before the first fault. So the result depends on the number of ranks, or "
                "is not the same from one run to the next."
            )
        elif metric and metric[1] not in _BUILT_IN_METRICS:
            advice.append(
                f"{metric[1]} probably depends on state that a restart loses: that state must be "
                "saved with the model."
            )
        elif self.settings.own_loop:
            advice.append(
                "Everything that the loop carries from one step to the next must be saved: pass it "
                "to session.restore. Change it only before session.checkpoint(), as with "
                "scheduler.step(). The other rules are in docs/own-loop.md."
            )
        if metric and metric[1] not in _BUILT_IN_METRICS:
            advice.append(
                f"If {metric[1]} measures time or memory, end its name with one of "
                f"{', '.join(harness.UNIT_SUFFIXES)}, and it will not be compared."
            )
        warnings = [row["message"] for row in self.reference.events("warning")]
        if self.settings.own_loop and any(
            "depend on the number of ranks" in text for text in warnings
        ):
            advice.append(
                "The run has warned that its bits may depend on the number of ranks. To keep that "
                "number the same through the trial, put launch.nnodes=2 before `--`."
            )
        for outcome in self.outcomes:
            if outcome.kind == "bitflip" and outcome.noticed_s is None:
                advice.append(
                    f"The flipped bit at step {outcome.step} caused no loss spike in this model, "
                    "so nothing undid it. To test the rest, choose --kinds without bitflip."
                )
        return advice


def _inject(cluster: LocalCluster, fault: ScheduledFault) -> Outcome:
    """Inject one fault, and wait until the job has recovered and has made one more step."""
    cluster.begin_fault()
    try:
        cluster.run_to(fault.step - 1)
        fired = KINDS[fault.kind].inject(cluster, random.Random(fault.seed))
        if not fault.meets_next:
            if fault.kind == "sdc":
                train_until_audited(cluster, fired)
            cluster.grow_to(cluster.settings.min_nodes)
            cluster.wait_until_held()
            cluster.run_to(cluster.next_step())
    except Fatal as error:
        raise Fatal(f"{fault.kind} at step {fault.step}: {error}") from error
    return Outcome.measure(cluster, fault.kind, fired)


def new_folder(parent: Path, seed: int) -> Path:
    """Create a trial's folder: `seed-7`, or if that exists `seed-7.2`, `seed-7.3` and so on."""
    for number in itertools.count(1):
        folder = parent / (f"seed-{seed}" if number == 1 else f"seed-{seed}.{number}")
        try:
            folder.mkdir(parents=True)
            break
        except OSError as error:
            if not folder.exists():
                raise InputError(f"cannot write to run.dir={parent}: {error}") from error
    return folder


def reference_in(folder: Path) -> RunDir:
    """Return the undisturbed run of the trial that has this folder."""
    return RunDir(folder / "reference")


def hurt_in(folder: Path) -> RunDir:
    """Return the run under faults of the trial that has this folder."""
    return RunDir(folder / "hurt")


def reference_overrides(ranks: int) -> dict[str, Any]:
    """Return the overrides of the undisturbed run: one node, and no save before the last step."""
    return {
        "launch.nnodes": "1",
        "launch.nproc": ranks,
        "checkpoint.every": 0,
        "checkpoint.memory_every": 0,
    }


def last_output(job: harness.Job) -> str:
    return job.output()[-_SHOWN_OUTPUT_CHARACTERS:].rstrip() or "(it printed nothing)"


def repeat_command(seed: int, count: int, kinds: Sequence[str], arguments: Sequence[str]) -> str:
    """Return the `ftgpt chaos` command line that draws the same schedule again."""
    flags = [f"--seed={seed}", f"--faults={count}"]
    if kinds:
        flags.append(f"--kinds={','.join(kinds)}")
    return shlex.join(["ftgpt", "chaos", *flags, *map(credentials.hide, arguments)])
